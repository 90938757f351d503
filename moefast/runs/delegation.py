"""The seeds of one run in workers' hands. Its own process keeps the folder's lock and records."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from moefast.runs.checkpoints import SeedFolder
from moefast.runs.config import RunConfig
from moefast.runs.extensions import Modules, modules_of
from moefast.runs.folder import read_config
from moefast.runs.runner import Runner, Work
from moefast.runs.watch import Watch
from moefast.runs.workers.errand import Errand, Relay
from moefast.runs.workers.pool import Pool, Ticket


class Delegation:
    def __init__(
        self, folder: Path, config: RunConfig, metric: str, runner: Runner, pool: Pool
    ) -> None:
        self.folder, self.metric, self.runner, self.pool = folder, metric, runner, pool
        self.names = _needed_names(config)
        self.sent: dict[int, tuple[Ticket, Watch]] = {}

    def send(self, seed: int, train: Callable[[torch.device], Any]) -> None:
        files, label = SeedFolder(self.folder, seed), Path(*self.folder.absolute().parts[-2:])
        relay = Relay(self.folder / f".{files.path.name}.messages", str(label))
        relay.path.unlink(missing_ok=True)  # of a command that was killed
        errand = Errand(train, self.names, relay)
        ticket = Ticket(errand, str(files.path), self.folder, files.count_epochs)
        self.sent[seed] = ticket, Watch(self.folder, seed, self.metric, self.runner)
        self.pool.submit(ticket)

    def result(self, seed: int) -> Work[Any]:
        ticket = self.sent[seed][0]
        while True:
            for _, watch in self.sent.values():
                watch.update()
            if ticket.is_done:
                return ticket.result()
            yield

    def close(self) -> None:
        for ticket, watch in self.sent.values():
            self.pool.withdraw(ticket)
            watch.close()


def _needed_names(config: RunConfig) -> Modules:
    """Also those of the run that it starts from. A dataset is read from the run's copy."""
    names = modules_of(config.options() | {"data": None})
    if config.training.init and (stored := read_config(Path(config.training.init))):
        for kind, modules in modules_of(stored["options"] | {"data": None}).items():
            names[kind] = modules | names.get(kind, {})
    return names
