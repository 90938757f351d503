"""A seed's checkpoints and history. A checkpoint is tensors and a JSON header in one file."""

import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from moefast.common.checks import check_choice
from moefast.common.registry import load_installed
from moefast.common.storage import JsonFormat, read_tensors, staged_tensors
from moefast.models import METHODS, Method
from moefast.training import metrics
from moefast.training.loop import Trainer

KIND, VERSION = "checkpoint", 1
HISTORY = JsonFormat("history", 1)


class Blueprint(NamedTuple):
    """How to build a model again."""

    method: str
    arguments: dict[str, Any]

    def build(self) -> Method:
        load_installed()
        check_choice("method", self.method, METHODS)
        arguments = dict(self.arguments)
        graph_channels = arguments.pop("graph_channels", 0)
        molecule_features = arguments.pop("molecule_features", "none")
        model = METHODS[self.method](**arguments)
        if graph_channels:
            model.accept_graph_inputs(graph_channels)
            model.molecule_features = molecule_features
        return model


class Checkpoint(NamedTuple):
    path: Path
    blueprint: Blueprint
    tensors: dict[str, Tensor]
    history: metrics.History

    def load_weights(self, model: Method) -> None:
        try:
            model.load_state_dict(self._section("model/"))
        except RuntimeError as error:
            cause = " ".join(str(error).split())
            raise ValueError(f"{self.path} does not fit the model: {cause}") from error

    def restore(self, trainer: Trainer) -> None:
        self.load_weights(trainer.model)
        names = {parameter: name for name, parameter in trainer.model.named_parameters()}
        parameters = (p for group in trainer.optimizer.param_groups for p in group["params"])
        sections = (self._section(f"optimizer/{names[parameter]}/") for parameter in parameters)
        state = {index: values for index, values in enumerate(sections) if values}
        trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": state})
        for name, value in trainer.own_tensors().items():
            value.copy_(self.tensors[name])
        trainer.history = self.history

    def _section(self, prefix: str) -> dict[str, Tensor]:
        # Copies, so that nothing keeps the file mapped while it is replaced.
        names = (name for name in self.tensors if name.startswith(prefix))
        return {name.removeprefix(prefix): self.tensors[name].clone() for name in names}


class SeedFolder:
    def __init__(self, run_folder: Path, seed: int) -> None:
        self.path = run_folder / f"seed-{seed}"
        self.history_path = self.path / "history.json"

    def checkpoint(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    @contextmanager
    def held(self) -> Iterator[None]:
        """A cluster's job outlives a command that is killed, and may still be writing here."""
        lock = FileLock(self.path.with_name(f".{self.path.name}.lock"))
        try:
            claim = lock.acquire(timeout=0)
        except Timeout:
            warnings.warn(f"waiting for an earlier worker to finish {self.path}", stacklevel=1)
            claim = lock.acquire()
        with claim:
            yield

    def has_only_its_result(self) -> bool:
        """Whether `latest`, which only resuming needs, has been deleted to save space."""
        return self.checkpoint("best_val").exists() and not self.checkpoint("latest").exists()

    def require_checkpoint(self, name: str) -> None:
        if not (path := self.checkpoint(name)).exists():
            raise FileNotFoundError(
                f"{path} is missing: restore it, or delete {self.path} and train it again with "
                "--resume"
            )

    def train(
        self, trainer: Trainer, blueprint: Blueprint, saved: Callable[[], None] | None = None
    ) -> None:
        """Go on from the latest checkpoint. The team's leader reads it, saves each epoch, and then
        calls `saved`."""
        team, latest = trainer.team, self.checkpoint("latest")
        if team.from_leader(latest.exists):
            team.from_leader(lambda: read_checkpoint(latest)).restore(trainer)
        if not team.is_leader:
            return trainer.run(after_epoch=lambda: None)
        if metrics.eligible(trainer.history):
            self.require_checkpoint("best_val")
            read_checkpoint(self.checkpoint("best_val"))  # so that damage shows before more work
        with ThreadPoolExecutor(1) as pool:  # it waits for the disk while the next epoch trains
            flushing = pool.submit(lambda: None)

            def save() -> None:
                nonlocal flushing
                flushing.result()
                flushing = pool.submit(self._staged_epoch(blueprint, trainer).close)
                if saved:
                    flushing.result()
                    saved()

            trainer.run(after_epoch=save)
            flushing.result()
        self._write_history(trainer.history)  # a kill may have come just after the last checkpoint

    def _staged_epoch(self, blueprint: Blueprint, trainer: Trainer) -> ExitStack:
        """Closing it puts the files in place, in the reverse of the order here.

        `latest` then follows the best models, so that resuming never skips their epoch.
        """
        history = list(trainer.history)
        optimizer = trainer.own_tensors()
        model = {f"model/{name}": value for name, value in trainer.model.state_dict().items()}
        for name, parameter in trainer.model.named_parameters():
            state = trainer.optimizer.state.get(parameter, {})
            optimizer |= {f"optimizer/{name}/{key}": value for key, value in state.items()}
        best = metrics.splits_at_their_best(history, trainer.scorer.metric)
        files = {"latest": model | optimizer} | {f"best_{split}": model for split in best}
        with ExitStack() as staged:
            staged.push(lambda error, *_: None if error else self._write_history(history))
            for name, tensors in files.items():
                about = self.checkpoint(name), tensors, KIND, VERSION
                staged.enter_context(staged_tensors(*about, history=history, **blueprint._asdict()))
            return staged.pop_all()

    def _write_history(self, history: metrics.History) -> None:
        HISTORY.write(self.history_path, epochs=history)

    def read_history(self) -> metrics.History:
        return HISTORY.read(self.history_path)["epochs"]

    def count_epochs(self) -> int:
        return len(self.read_history()) if self.history_path.exists() else 0


def is_any_seed_held(run_folder: Path) -> bool:
    """It waits a moment, since a local worker needs one to follow its command's death."""
    try:
        for path in run_folder.glob(".seed-*.lock"):
            with FileLock(path, timeout=2):
                pass
    except Timeout:
        return True
    return False


def read_checkpoint(path: Path) -> Checkpoint:
    tensors, header = read_tensors(path, KIND, VERSION)
    blueprint = Blueprint(header["method"], header["arguments"])
    return Checkpoint(path, blueprint, tensors, header["history"])


def load_model(checkpoint: str | os.PathLike[str]) -> Method:
    """The model in a checkpoint file, on the CPU and in evaluation mode.

    Example:
        >>> from moefast import train, training
        >>> flags = "--dataset motif --preset small --num-graphs 60 --epochs 1 --out b-run"
        >>> status = train.main(flags.split())
        data: motif ...
        >>> training.load_model("b-run/seed-0/best_val.safetensors").config.num_experts
        8
    """
    if not (path := Path(checkpoint)).is_file():
        raise FileNotFoundError(f"{path} is no file; pass one like RUN/seed-0/best_val.safetensors")
    stored = read_checkpoint(path)
    with torch.random.fork_rng(devices=[]):  # building draws weights
        model = stored.blueprint.build()
    stored.load_weights(model)
    return model.eval()
