"""Telling TensorBoard and the caller's function of a seed's epochs, once they are saved."""

from pathlib import Path
from typing import Any

from moefast.runs.checkpoints import SeedFolder
from moefast.runs.runner import Runner

_SUFFIX = ".moefast"


class Watch:
    """It reads history.json, so that it does not matter which process trains."""

    def __init__(self, folder: Path, seed: int, metric: str, runner: Runner) -> None:
        self.folder, self.seed, self.metric, self.runner = folder, seed, metric, runner
        self.files = SeedFolder(folder, seed)
        is_asked = runner.tensorboard or runner.on_epoch is not None
        self.is_wanted = is_asked and runner.team.is_leader
        self.told = self.files.count_epochs() if self.is_wanted else 0
        self.drawn, self.state = 0, (0, 0)
        self.writer: Any = None

    def update(self) -> None:
        if not self.is_wanted or not self.files.history_path.exists():
            return
        status = self.files.history_path.stat()
        if self.state == (state := (status.st_mtime_ns, status.st_size)):
            return
        self.state, history = state, self.files.read_history()
        if self.runner.tensorboard:
            self._draw(history)
        new, self.told = history[self.told :], len(history)
        if on_epoch := self.runner.on_epoch:
            for record in new:
                on_epoch({"folder": self.folder, "seed": self.seed} | record)

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()

    def _draw(self, history: list[dict[str, Any]]) -> None:
        """From the first epoch, so that a resumed run has each once, however it was started."""
        from torch.utils.tensorboard import SummaryWriter

        if self.writer is None:
            place = self.folder / "tensorboard" / self.files.path.name
            for earlier in place.glob(f"events.*{_SUFFIX}"):
                earlier.unlink()
            self.writer = SummaryWriter(str(place), purge_step=0, filename_suffix=_SUFFIX)
        for record in history[self.drawn :]:
            scalars = {"lr": record["lr"]}
            scalars |= {f"loss/{name}": x for name, x in record["loss"].items()}
            scalars |= {f"{self.metric}/{split}": x for split, x in record["scores"].items()}
            for tag, value in scalars.items():
                self.writer.add_scalar(tag, value, record["epoch"])
        self.drawn = len(history)
        self.writer.flush()
