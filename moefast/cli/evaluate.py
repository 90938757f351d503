"""Score a run on a labelled file, or on one of its splits: every metric, by target, and a plot."""

import math
from collections.abc import Sequence
from typing import Any

from moefast.analysis.evaluation_figure import evaluation_figure
from moefast.analysis.figures import require_matplotlib
from moefast.cli.command import Parser, chosen_device, command
from moefast.cli.reports import write_report
from moefast.common.storage import JsonFormat
from moefast.runs.evaluation import Evaluation
from moefast.runs.inference import EVALUATION_OPTIONS, evaluate
from moefast.runs.trained import TrainedRun
from moefast.training.bootstrap import Score

EVALUATION = JsonFormat("evaluation", 1)


@command(on_interrupt="some files may not have been written")
def main(arguments: Sequence[str] | None) -> None:
    parser = Parser(prog="moefast evaluate", description=__doc__)
    parser.add_path("run", "RUN", "a run folder")
    parser.add_path("file", "FILE", "labelled graphs (default: a split)", nargs="?", default=None)
    add = parser.add_argument
    add("--split", help="the run's split to score (default: test)")
    add("--target", nargs="+", metavar="NAME", help="FILE's labels (default: named as the run's)")
    add(
        "--missing",
        nargs="+",
        metavar="MARK",
        help="labels that mean 'missing' (default: the run's)",
    )
    parser.add_path("--out", "DIR", "the folder to write to (default: RUN/evaluate)")
    parser.add_reading_options()
    parser.add_relocation_options()
    parser.add_device_options()
    given = vars(parser.parse_args(arguments))
    require_matplotlib()
    with chosen_device(given) as device:
        run, file = TrainedRun(given["run"], device), given["file"]
        run.relocate(given.get("data"))
        options = {name: given.get(name) for name in EVALUATION_OPTIONS}
        found = evaluate(run, file, None, given.get("split"), options)
    print(found)
    name = file.resolve().name if file else found.subject
    picture = evaluation_figure(found, run.schema.targets)
    write_report(
        given.get("out"), run.folder / "evaluate", name, EVALUATION, _numbers(found), picture
    )


def _numbers(found: Evaluation) -> dict[str, Any]:
    def listed(scores: dict[str, Score]) -> dict[str, Any]:
        return {  # JSON has no NaN
            metric: {end: None if math.isnan(x) else x for end, x in score._asdict().items()}
            for metric, score in scores.items()
        }

    by_target = {name: listed(scores) for name, scores in found.by_target.items()}
    return {"scores": listed(found.scores), "by_target": by_target, "rows": found.rows}
