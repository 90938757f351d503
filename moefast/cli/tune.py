"""Search a method's weights, learning rate and batch size on OOD val. A flag fixes its setting.

The same command resumes a study, or joins one that is running.
"""

from collections.abc import Sequence

from moefast.cli.command import command
from moefast.cli.config_file import with_config
from moefast.cli.flags import import_extensions, training_parser
from moefast.cli.running import chosen_runner
from moefast.common.checks import check_at_least
from moefast.runs.names import last_folder
from moefast.runs.search import Search


@command(on_interrupt="run the same command to go on")
def main(arguments: Sequence[str] | None) -> None:
    import_extensions(arguments)
    parser = training_parser("tune", __doc__, out="the study's folder (default: runs/NAME-study-1)")
    parser.add_number("--trials", "trials of the study, over all its processes (default: 10)")
    given = with_config(parser, vars(parser.parse_args(arguments)))
    trials, out, _ = given.pop("trials", 10), given.pop("out", None), given.pop("resume", None)
    check_at_least(1, trials=trials)
    with chosen_runner(given) as runner:
        search = Search(out or last_folder(given, "-study"), given, runner)
        runner.finish(search.work(trials))
    print("\n" + search.summary())
