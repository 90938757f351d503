"""Fused mixtures of experts for out-of-distribution graph learning."""

import sys
from collections.abc import Sequence
from importlib import import_module

from moefast.cli.command import Parser, command
from moefast.common import VERSION

COMMANDS = {
    "train": "train a method on a dataset, or on your own graphs",
    "predict": "write a run's predictions for a file",
    "evaluate": "score a run on a labelled file, or on one of its splits",
    "export": "write a run as a program that needs only PyTorch",
    "tune": "search for a method's best settings",
    "compare": "train several methods on several datasets, and write a table",
    "explain": "draw the subgraphs that a run's experts keep",
    "shifts": "show how a file differs from a run's data, and how runs behave under shifts",
    "parse": "parse the texts of Twitter or SST2 into trees",
    "doctor": "check the kernels on this machine, and time them",
}


@command(on_interrupt="nothing was done")
def _overview(arguments: Sequence[str] | None) -> None:
    parser = Parser(prog="moefast", description=__doc__)
    parser.add_argument("--version", action="version", version=f"moefast {VERSION}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, purpose in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    parser.parse_args(arguments or ["--help"])


def main(arguments: Sequence[str] | None = None) -> int:
    """Imports only the command that runs."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in COMMANDS:
        return import_module(f"moefast.cli.{arguments[0]}").main(arguments[1:])
    return _overview(arguments)
