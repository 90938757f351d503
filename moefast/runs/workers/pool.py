"""Handing errands to free workers, and again if a worker dies."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from moefast.runs.workers.errand import Errand

MOST_DEATHS = 3  # in a row, without a new epoch


class WorkerDied(RuntimeError):
    pass


class Worker(Protocol):
    def start(self, errand: Errand, folder: Path) -> None: ...
    def is_done(self) -> bool: ...
    def result(self) -> Any: ...
    def stop(self) -> None: ...


@dataclass(eq=False)
class Ticket:
    errand: Errand
    name: str
    folder: Path  # of its run
    count_epochs: Callable[[], int]  # those that are saved
    epochs: int = -1  # at the last death
    deaths: int = 0
    is_done: bool = False
    value: Any = None
    error: Exception | None = None

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class Pool:
    def __init__(self, workers: list[Worker]) -> None:
        self.size, self.idle = len(workers), workers
        self.waiting: list[Ticket] = []
        self.running: dict[Ticket, Worker] = {}

    def has_room(self) -> bool:
        return len(self.waiting) < len(self.idle)

    def submit(self, ticket: Ticket) -> None:
        self.waiting.append(ticket)

    def advance(self) -> None:
        """Collect what has ended, and start what can. It does not wait."""
        for ticket, worker in list(self.running.items()):
            is_done = worker.is_done()
            ticket.errand.relay.show_news()
            if is_done:
                self.idle.insert(0, self.running.pop(ticket))  # it has its imports behind it
                self._collect(ticket, worker)
        while self.waiting and self.idle:
            ticket, worker = self.waiting.pop(0), self.idle.pop(0)
            self.running[ticket] = worker
            worker.start(ticket.errand, ticket.folder)

    def withdraw(self, ticket: Ticket) -> None:
        if ticket in self.waiting:
            self.waiting.remove(ticket)
        if worker := self.running.pop(ticket, None):
            self.idle.append(worker)
            worker.stop()
        ticket.errand.relay.path.unlink(missing_ok=True)

    def close(self) -> None:
        for worker in (*self.running.values(), *self.idle):
            worker.stop()

    def _collect(self, ticket: Ticket, worker: Worker) -> None:
        try:
            ticket.value = worker.result()
        except WorkerDied as error:
            epochs = ticket.count_epochs()
            ticket.deaths = 1 if epochs > ticket.epochs else ticket.deaths + 1
            ticket.epochs, death = epochs, f"the worker of {ticket.name} died"
            if ticket.deaths < MOST_DEATHS:
                warnings.warn(f"{death}, and another goes on after epoch {epochs}", stacklevel=1)
                return self.waiting.insert(0, ticket)
            ticket.error = WorkerDied(f"{death} {MOST_DEATHS} times in epoch {epochs + 1}; {error}")
        except Exception as error:
            ticket.error = error
        ticket.is_done = True
