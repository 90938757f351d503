"""Show how new graphs differ from a run's training data, and how runs behave under shifts."""

import sys
from collections.abc import Sequence
from typing import Any

from moefast.analysis import shift_reports
from moefast.analysis.difference_figure import difference_figure
from moefast.analysis.differences import differences
from moefast.analysis.figures import require_matplotlib
from moefast.cli.command import Parser, chosen_device, command, reading_options
from moefast.cli.reports import write_report
from moefast.common.storage import JsonFormat
from moefast.data.formats.records import Records
from moefast.runs.inference import read_inputs
from moefast.runs.trained import TrainedRun, chosen_split

ANALYSES = ("data", "accuracy", "invariance", "discover")
DIFFERENCES = JsonFormat("data differences", 1)
CHECKPOINTS = ("best_val", "best_id_val", "latest")


def _parser() -> Parser:
    parser = Parser(prog="moefast shifts", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True, parser_class=Parser)

    def analysis(name: str, purpose: str, runs: str | int) -> Parser:
        sub = commands.add_parser(name, help=purpose, description=purpose)
        sub.add_path("runs", "RUN", "a run folder", nargs=runs)
        sub.add_path("--out", "DIR", "the folder to write to (default: RUN/shifts)")
        if name != "data":
            about = "the model (default: best_val)"
            sub.add_argument("--checkpoint", choices=CHECKPOINTS, help=about)
        sub.add_relocation_options()
        sub.add_device_options()
        return sub

    def takes_new_graphs(sub: Parser) -> None:
        sub.add_path("file", "FILE", "the new graphs (default: a split)", nargs="?", default=None)
        sub.add_argument("--split", help="the split that stands in for FILE (default: test)")
        sub.add_reading_options()

    takes_new_graphs(analysis("data", "how FILE differs from any run's data (the default)", 1))
    sub = analysis("accuracy", "score runs of any method in 14 shifted environments", "+")
    add = sub.add_argument
    add("--split", help="the split to shift and score (default: test)")
    add("--strength", type=float, metavar="X", help="the transforms' strength (default: 0.5)")
    sub.add_number("--samples", "random draws of each environment (default: 3, or 20 for nodes)")
    analysis("invariance", "how well each GraphMETRO expert undoes each transform", 1)
    sub = analysis("discover", "name the shifts between a GraphMETRO run's data and a new set", 1)
    takes_new_graphs(sub)
    sub.add_argument("--apply", metavar="TRANSFORM", help="shift the set first, to check the gate")
    return parser


def _report(name: str, runs: list[TrainedRun], given: dict[str, Any]) -> shift_reports.Report:
    run, split = runs[0], given.get("split")
    if name == "accuracy":
        return shift_reports.accuracy(runs, split, given.get("strength", 0.5), given.get("samples"))
    if run.config.method != "graphmetro":
        raise ValueError(f"{name} needs a run of graphmetro, and this is of {run.config.method}")
    if name == "invariance":
        return shift_reports.invariance(run)
    return shift_reports.discover(run, _records(run, given), split, given.get("apply"))


def _records(run: TrainedRun, given: dict[str, Any]) -> Records | None:
    file, edges = given["file"], given.get("edges")
    if edges and not file:
        raise ValueError("--edges goes with FILE, a table of nodes")
    if given.get("split") and file:
        raise ValueError("--split is of the run's own data, and cannot go with FILE")
    return read_inputs(run, file, **reading_options(given)) if file else None


def _show_differences(run: TrainedRun, given: dict[str, Any]) -> None:
    records, dataset, split = _records(run, given), run.kept_dataset(), given.get("split")
    found = differences(dataset, run.schema, *shift_reports.new_rows(run, dataset, records, split))
    print(found)
    name = given["file"].resolve().name if given["file"] else chosen_split(dataset, split)
    report = DIFFERENCES, found.numbers(), difference_figure(found)
    write_report(given.get("out"), run.folder / "shifts", f"data-{name}", *report)


@command(on_interrupt="some files may not have been written")
def main(arguments: Sequence[str] | None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments and arguments[0] not in (*ANALYSES, "-h", "--help"):
        arguments.insert(0, "data")
    given = vars(_parser().parse_args(arguments))
    name, out = given["command"], given.get("out", given["runs"][0] / "shifts")
    require_matplotlib()
    with chosen_device(given) as device:
        checkpoint = given.get("checkpoint", "best_val")
        runs = [TrainedRun(folder, device, checkpoint) for folder in given["runs"]]
        runs[0].relocate(given.get("data"))
        if name == "data":
            return _show_differences(runs[0], given)
        report = _report(name, runs, given)
    print(*report.lines, sep="\n")
    report.write(out, name)
    print(f"wrote {out / name}.json and {name}.png")
