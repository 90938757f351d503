"""Training a run for longer than it was started for."""

from pathlib import Path
from typing import Any

from moefast.models import METHODS
from moefast.runs import folder as run_folder
from moefast.runs.checkpoints import SeedFolder
from moefast.runs.config import LENGTH, RunConfig


def lengthened(folder: Path, before: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """The run's options `before`, with the length that is `asked`. Other changes are left out."""
    chosen = run_folder.require_config(folder).get("given", before)
    epochs, patience = asked.get("epochs", before["epochs"]), asked.get("stop_after")
    # Where a default stopped early, asking for its number of epochs asks for all of them.
    has_new_epochs = epochs != before["epochs"] or (
        "epochs" in asked and "epochs" not in chosen and "stop_after" in before
    )
    is_more_patient = patience is not None and patience > before.get("stop_after", patience)
    if not (has_new_epochs or is_more_patient):
        return before
    after = {name: value for name, value in before.items() if name not in LENGTH}
    after |= {"epochs": epochs} | ({} if patience is None else {"stop_after": patience})
    if patience is None and RunConfig.from_options(after).training.stop_after:
        after["stop_after"] = epochs  # or the preset's would apply again
    if after != before:
        _require_room(folder, before, epochs)
    return after


def _require_room(folder: Path, before: dict[str, Any], epochs: int) -> None:
    if not METHODS[method := before["method"]].descends:
        raise ValueError(f"{method} does not train in epochs, so {folder} cannot train for longer")
    for seed in before["seeds"]:
        files = SeedFolder(folder, seed)
        if files.has_only_its_result():
            raise FileNotFoundError(
                f"training for longer needs {files.checkpoint('latest')}, which is gone: start "
                f"from the best model with --init {folder} and another --out"
            )
        done = files.count_epochs()
        if epochs < before["epochs"] and epochs <= done:
            raise ValueError(
                f"cannot resume {folder} with epochs = {epochs}: seed {seed} has trained {done}, "
                "and --epochs counts those too"
            )
