"""Train methods x datasets x seeds, or gather finished runs, and write the table.

The same command resumes, and several processes may run it at once. A flag of `train` applies to
every method that has it.
"""

from collections.abc import Sequence
from pathlib import Path

from moefast.analysis.comparison import Comparison, holds_runs, runs_under
from moefast.analysis.figures import require_matplotlib
from moefast.analysis.markup import TEXT
from moefast.cli.command import command
from moefast.cli.config_file import read_config_file
from moefast.cli.flags import import_extensions, training_parser
from moefast.cli.running import chosen_runner
from moefast.common.checks import check_at_least
from moefast.runs.cells import planned_cells
from moefast.runs.grid import train_grid
from moefast.runs.runner import OPTIONS

OF_THE_COMMAND = {"out", "trials", "resume", "device", "backend", "in_distribution", *OPTIONS}


@command(on_interrupt="run the same command to go on")
def main(arguments: Sequence[str] | None) -> None:
    import_extensions(arguments)
    about_out = "the folder for the runs and the tables (default: runs/comparison)"
    parser = training_parser("compare", __doc__, about_out, own_flag="data")
    parser.usage = (
        "%(prog)s (RUN... | --config FILE | --methods NAME... --datasets NAME... --data PATH...)"
    )
    parser.add_path("runs", "RUN", "finished runs, or folders of them", nargs="*", default=[])
    parser.add_path("--data", "PATH", "files of your own graphs", nargs="+", action="extend")
    add = parser.add_argument
    add("--methods", nargs="+", metavar="NAME", help="the methods to train, or all")
    add("--datasets", nargs="+", metavar="NAME", help="such as twitter, motif:size, cfp-motif:FIIF")
    parser.add_number("--trials", "first tune each method in this many trials, on the first seed")
    add("--in-distribution", action="store_true", help="add a column of id_test for each dataset")
    given = vars(parser.parse_args(arguments))
    config = read_config_file(parser, given)
    for name in config.keys() & OF_THE_COMMAND:
        given.setdefault(name, config.pop(name))
    out, trials = given.pop("out", Path("runs/comparison")), given.pop("trials", 0)
    paths, data = given.pop("runs"), given.get("data", [])
    for path in data[1:]:
        if holds_runs(path):  # a RUN that follows --data
            paths = [*paths, path]
            data.remove(path)
    folders = [folder for path in paths for folder in runs_under(path)]
    in_distribution, _ = given.pop("in_distribution", False), given.pop("resume", None)
    check_at_least(0, trials=trials)
    require_matplotlib()
    with chosen_runner(given) as runner:
        if config or {"methods", "method"} & given.keys():
            folders += runner.finish(train_grid(planned_cells(config, given, out), trials, runner))
        elif given or not folders:
            raise ValueError("pass --methods and the data to train, or only run folders to gather")
    table = Comparison(folders, in_distribution)
    print("\n" + table.table(TEXT))
    table.write(out)
    print(f"wrote table.md, table.tex, table.csv and table.png in {out}")
