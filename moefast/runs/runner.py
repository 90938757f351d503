"""Where seeds train, and who is told of their epochs. Nothing here changes a result.

Runs, folds, trials and cells are written once, as `Work`: a generator that yields while it waits
for a worker. Without workers it trains by itself, and has nothing to wait for.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from moefast.common.checks import named_device, usable_device
from moefast.common.log import logger
from moefast.common.optional import optional_import
from moefast.runs.workers.cluster import cluster_workers
from moefast.runs.workers.local import local_workers
from moefast.runs.workers.pool import Pool
from moefast.training.team import Team

T = TypeVar("T")
Work = Generator[None, None, T]
OnEpoch = Callable[[dict[str, Any]], object]
OPTIONS = ("jobs", "executor", "tensorboard", "quiet")  # of `opened_runner`, and flags too
MOST_JOBS = 10_000
PAUSE = 0.1  # seconds between two looks at the workers


@dataclass(frozen=True)
class Runner:
    device: torch.device | None  # None if only the workers use it, and so can check it
    team: Team = Team()
    pool: Pool | None = None
    tensorboard: bool = False
    on_epoch: OnEpoch | None = None
    is_worker: bool = False  # which saves an epoch before the next, so that a kill loses only one

    def finish(self, work: Work[T]) -> T:
        with closing(work):
            while True:
                try:
                    next(work)
                except StopIteration as end:
                    return end.value
                time.sleep(PAUSE)
                if self.pool:
                    self.pool.advance()

    def together(self, works: Iterable[Work[Any]]) -> Work[None]:
        """Each is begun only when a worker would be idle, since it holds its data and its lock."""
        unbegun, active = iter(works), list[Work[Any]]()
        try:
            while True:
                active = [work for work in active if _goes_on(work)]
                while self._has_room(len(active)):
                    if (work := next(unbegun, None)) is None:
                        break
                    active += [work] if _goes_on(work) else []
                if not active:
                    return
                yield
        finally:
            for each in active:
                each.close()

    def _has_room(self, active: int) -> bool:
        return not active or bool(self.pool and active < self.pool.size and self.pool.has_room())


def _goes_on(work: Work[Any]) -> bool:
    return next(work, False) is None


@contextmanager
def opened_runner(
    device: str | torch.device,
    team: Team = Team(),
    jobs: int | None = None,
    executor: str | None = None,
    tensorboard: bool = False,
    quiet: bool = False,
    on_epoch: OnEpoch | None = None,
) -> Iterator[Runner]:
    for name, value in {"tensorboard": tensorboard, "quiet": quiet}.items():
        if type(value) is not bool:
            raise TypeError(f"{name} must be True or False, got {value!r}")
    if on_epoch is not None and not callable(on_epoch):
        raise TypeError(f"on_epoch must be a function, got {type(on_epoch).__name__}")
    if jobs is not None and not (type(jobs) is int and 1 <= jobs <= MOST_JOBS):
        raise ValueError(f"jobs must be a whole number from 1 to {MOST_JOBS}, got {jobs!r}")
    if (executor is not None or (jobs or 1) > 1) and team.size > 1:
        raise ValueError("--jobs and --executor start their own processes: leave out torchrun")
    if tensorboard:
        optional_import("tensorboard", "tensorboard")
    with ExitStack() as stack:
        if quiet:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel("WARNING")
        here, pool = None, None
        if executor is not None:
            pool = Pool(cluster_workers(executor, jobs, named_device(device)))
        else:
            here = usable_device(device)
            if jobs and jobs > 1:
                pool = Pool(local_workers(jobs, named_device(device)))
                here = here if here.type == "cpu" else None
        if pool:
            stack.callback(pool.close)
        yield Runner(here, team, pool, tensorboard, on_epoch)


def runner_options(given: dict[str, Any]) -> dict[str, Any]:
    """Take them out of `given`, which then holds only what a run stores."""
    taken = {name: given.pop(name, None) for name in OPTIONS}
    return {name: value for name, value in taken.items() if value is not None}
