"""Train a method on a dataset. Flags override the dataset's preset, which overrides defaults."""

from collections.abc import Sequence

from moefast.cli.command import command
from moefast.cli.config_file import with_config
from moefast.cli.flags import import_extensions, training_parser
from moefast.cli.running import chosen_runner
from moefast.runs.folds import asks_for_folds, train_folds
from moefast.runs.run import start_run


@command(on_interrupt="pass --resume to go on from the last epoch")
def main(arguments: Sequence[str] | None) -> None:
    import_extensions(arguments)
    parser = training_parser("train", __doc__, out="the run folder (default: runs/NAME-N)")
    given = with_config(parser, vars(parser.parse_args(arguments)))
    resume, out = given.pop("resume", False), given.pop("out", None)
    start = train_folds if asks_for_folds(given, out, resume) else start_run
    with chosen_runner(given, in_team=True) as runner:
        print("\n" + runner.finish(start(given, out, runner, resume)).table)
