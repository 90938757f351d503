"""Which options may differ when a run or a study goes on."""

import warnings
from dataclasses import fields
from pathlib import Path
from typing import Any

from moefast.common.checks import check_choice
from moefast.data.config import IN_MEMORY, DataConfig
from moefast.data.schema import Schema
from moefast.models import METHODS
from moefast.runs.config import LENGTH, LOCATIONS, NEUTRAL, RunConfig, normalised, option_names
from moefast.runs.extensions import require_registered
from moefast.runs.folder import PROGRAM_FILE, has_trained, read_config, read_folds
from moefast.runs.lengthening import lengthened
from moefast.runs.presets import preset_of


def resumed_options(
    folder: Path, given: dict[str, Any], may_lengthen: bool = True
) -> dict[str, Any]:
    """The folder's options. `given` may add seeds or epochs; before an epoch, anything."""
    if (stored := read_config(folder)) is None:
        if read_folds(folder) and has_trained(folder):
            raise ValueError(
                f"{folder} holds a run for each fold: pass another --out, or one of them"
            )
        return given
    require_registered(stored, folder)
    before = normalised(RunConfig.from_options(stored["options"]).options())
    asked = normalised(given)
    seeds = [*before["seeds"], *asked.pop("seeds", [])]
    if not has_trained(folder):
        return amended(stored.get("given", before), asked) | {"seeds": seeds}
    if "preset" in asked:
        level = Schema.from_json(stored["schema"]).level if "schema" in stored else "graph"
        preset, known = preset_of(before | asked, level), option_names(before["method"])
        asked = {name: value for name, value in preset.items() if name in known} | asked
        del asked["preset"]
    length = {name: before.get(name) for name in LENGTH}
    if may_lengthen:
        before = lengthened(folder, before, asked)
    require_agreement(f"resume {folder}", asked, before)
    resumed = before | asked | {"seeds": seeds}
    grows = set(seeds) != set(before["seeds"]) or any(resumed.get(n) != length[n] for n in LENGTH)
    if grows and (program := folder / PROGRAM_FILE).exists():
        warnings.warn(f"{program} keeps the models as they are now: export again", stacklevel=2)
    return resumed


def amended(earlier: dict[str, Any], asked: dict[str, Any]) -> dict[str, Any]:
    """The options of a failed attempt, without those of a method or data that is replaced."""
    check_choice("method", method := asked.get("method", earlier["method"]), METHODS)
    kept = set(option_names(method))
    if {"data", "dataset"} & _conflicts(asked, earlier).keys():
        kept -= {field.name for field in fields(DataConfig)}
    return {name: value for name, value in earlier.items() if name in kept} | asked


def require_agreement(action: str, asked: dict[str, Any], stored: dict[str, Any]) -> None:
    for name, value in _conflicts(asked, stored).items():
        cause = f"cannot {action} with {name} = {value}: it has {stored.get(name)}"
        raise ValueError(f"{cause}; pass another --out to start anew")


def _conflicts(asked: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """A file may have moved, so another path is no conflict: its content is compared later."""
    moved = {n for n in LOCATIONS if not {asked.get(n), stored.get(n)} & {None, IN_MEMORY}}
    free = {*moved, *NEUTRAL}
    return {n: value for n, value in asked.items() if value != stored.get(n) and n not in free}
