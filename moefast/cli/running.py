"""The flags that say where training runs and what it shows."""

from argparse import BooleanOptionalAction
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from moefast.cli.command import Parser, chosen_device
from moefast.runs.runner import Runner, opened_runner, runner_options
from moefast.training.team import Team, launched_team


def add_running_options(parser: Parser) -> None:
    add = parser.add_argument_group("running, which changes no result").add_argument
    board = "write each epoch's losses and scores under RUN/tensorboard"
    add("--tensorboard", action=BooleanOptionalAction, help=board)
    add("--quiet", action=BooleanOptionalAction, help="print only the result and warnings")


@contextmanager
def chosen_runner(given: dict[str, Any], in_team: bool = False) -> Iterator[Runner]:
    """Take these flags and the device's out of `given`. A team is the processes of torchrun."""
    options = runner_options(given)
    with (
        chosen_device(given) as device,
        launched_team(device) if in_team else nullcontext((Team(), device)) as (team, device),
        opened_runner(device, team, **options) as runner,
    ):
        yield runner
