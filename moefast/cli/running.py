"""The flags that say where training runs and what it shows."""

from argparse import BooleanOptionalAction
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from moefast.cli.command import Parser
from moefast.common.checks import named_device
from moefast.ops.backend import use_backend
from moefast.runs.runner import Runner, opened_runner, runner_options
from moefast.training.team import Team, launched_team


def add_running_options(parser: Parser) -> None:
    add = parser.add_argument_group("running, which changes no result").add_argument
    jobs = "train this many seeds, folds, trials or cells at once; --device cuda uses all GPUs"
    add("--jobs", type=int, metavar="N", help=jobs)
    executor = 'send them to a cluster, as in "slurm partition=gpu mem_gb=16"; local tries it out'
    add("--executor", metavar="ENGINE", help=executor)
    board = "write each epoch's losses and scores under RUN/tensorboard"
    add("--tensorboard", action=BooleanOptionalAction, help=board)
    add("--quiet", action=BooleanOptionalAction, help="print only the result and warnings")


@contextmanager
def chosen_runner(given: dict[str, Any], in_team: bool = False) -> Iterator[Runner]:
    """Take these flags and the device's out of `given`. A team is the processes of torchrun."""
    options, backend = runner_options(given), given.pop("backend", None)
    device = named_device(given.pop("device", "cpu"))
    with (
        use_backend(backend) if backend else nullcontext(),
        launched_team(device) if in_team else nullcontext((Team(), device)) as (team, device),
        opened_runner(device, team, **options) as runner,
    ):
        yield runner
