"""Where seeds train, and who is told of their epochs. Nothing here changes a result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from moefast.common.checks import usable_device
from moefast.common.log import logger
from moefast.common.optional import optional_import
from moefast.training.team import Team

OnEpoch = Callable[[dict[str, Any]], object]
OPTIONS = ("tensorboard", "quiet")  # of `opened_runner`, and flags too


@dataclass(frozen=True)
class Runner:
    device: torch.device
    team: Team = Team()
    tensorboard: bool = False
    on_epoch: OnEpoch | None = None


@contextmanager
def opened_runner(
    device: str | torch.device,
    team: Team = Team(),
    tensorboard: bool = False,
    quiet: bool = False,
    on_epoch: OnEpoch | None = None,
) -> Iterator[Runner]:
    for name, value in {"tensorboard": tensorboard, "quiet": quiet}.items():
        if type(value) is not bool:
            raise TypeError(f"{name} must be True or False, got {value!r}")
    if on_epoch is not None and not callable(on_epoch):
        raise TypeError(f"on_epoch must be a function, got {type(on_epoch).__name__}")
    if tensorboard:
        optional_import("tensorboard", "tensorboard")
    with ExitStack() as stack:
        if quiet:
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel("WARNING")
        yield Runner(usable_device(device), team, tensorboard, on_epoch)


def runner_options(given: dict[str, Any]) -> dict[str, Any]:
    """Take them out of `given`, which then holds only what a run stores."""
    taken = {name: given.pop(name, None) for name in OPTIONS}
    return {name: value for name, value in taken.items() if value is not None}
