"""A run's scores on labelled graphs: every metric that fits, by target, with intervals."""

import math
import warnings
from dataclasses import dataclass

from torch import Tensor

from moefast.data.config import DataConfig
from moefast.data.formats.records import Records
from moefast.data.user.labels import warn_of_qualifiers
from moefast.data.user.new_labels import read_new_labels, with_numbered_classes
from moefast.data.user.reports import places, warn_of_problems
from moefast.runs.folder import training_molecules
from moefast.runs.predictions import Answers, predict_graphs
from moefast.runs.report import text_table
from moefast.runs.trained import TrainedRun, chosen_split
from moefast.training.bootstrap import CONFIDENCE, Score, bootstrap
from moefast.training.measures import METRICS
from moefast.training.scoring import TITLES, Scorer, decimals, display_factor, metrics_of


@dataclass(frozen=True, repr=False)
class Evaluation:
    """Scores by metric: their means over the targets, and each target's. It prints as a table."""

    scores: dict[str, Score]
    by_target: dict[str, dict[str, Score]]
    rows: dict[str, int]  # how many were scored for each target

    # Internal, for the command and its plot.
    subject: str  # what was scored, in words
    predictions: Answers
    labels: Tensor  # [n, targets], classes or amounts, with NaN for a blank

    def __repr__(self) -> str:
        table = [["target", "rows", *(TITLES[metric] for metric in self.scores)]]
        for name, scores in self.by_target.items():
            table.append([" ".join(name.split()), str(self.rows[name]), *_cells(scores)])
        if len(self.by_target) > 1:
            table.append(["mean", "", *_cells(self.scores)])
        else:  # a single target reads better downwards
            table = [list(pair) for pair in zip(*table, strict=True)]
        title = f"Scores on {self.subject}, with {CONFIDENCE:.0%} bootstrap intervals:"
        return f"{title}\n{text_table(table)}"


def _cells(scores: dict[str, Score]) -> list[str]:
    cells = []
    for metric, score in scores.items():
        digits = {"share": 1, "coefficient": 3, "error": decimals(score[:1])}[METRICS[metric].scale]
        value, low, high = (f"{display_factor(metric) * x:.{digits}f}" for x in score)
        cells.append("not defined" if math.isnan(score.value) else f"{value} ({low} to {high})")
    return cells


def evaluate_split(run: TrainedRun, split: str | None) -> Evaluation:
    dataset = run.kept_dataset()
    rows = dataset.splits[split := chosen_split(dataset, split)]
    labels = dataset.graphs.y[rows].double().view(len(rows), -1)
    if run.scorer.task == "regression":
        labels = run.scorer.amounts(labels)
    graphs, rows = run.described_rows(dataset.graphs, rows)
    found = predict_graphs(run, graphs, rows.tolist(), {})
    if found.errors:
        raise FloatingPointError(f"the model's output is not finite on {split}")
    return _scored(run, split, found, labels)


def evaluate_records(run: TrainedRun, records: Records, config: DataConfig) -> Evaluation:
    """Of `config`, the options that describe labels are read."""
    targets = run.schema.targets
    if run.config.data.data is None:
        targets = with_numbered_classes(targets, records)
    labels = read_new_labels(records, targets, config)
    graphs, errors = run.encoded(records)
    found = predict_graphs(run, graphs, range(len(graphs)), errors)
    labels[list(found.errors)] = math.nan
    unused = labels.isnan().all(1)
    blank = unused.nonzero().flatten().tolist() if run.schema.level == "graph" else []
    warn_of_problems(records, dict.fromkeys(blank, "it has no label") | found.errors, "is left out")
    if not (used := (~unused).nonzero().flatten().tolist()):
        raise ValueError("no row has both a label and a prediction")
    if targets.task == "regression":
        warn_of_qualifiers(records, used, "scored")
    if records.molecules:
        _warn_of_training_molecules(run, records, used)
    return _scored(run, "the new data", found, labels)


def _warn_of_training_molecules(run: TrainedRun, records: Records, rows: list[int]) -> None:
    known, texts = training_molecules(run.folder), records.graphs.texts
    assert texts is not None
    if seen := [row for row in rows if texts[row] in known]:
        cause = f"{len(seen)} of {len(rows)} molecules were trained on ({places(records, seen)})"
        warnings.warn(f"{cause}, which flatters the scores", stacklevel=2)


def _scored(run: TrainedRun, subject: str, found: Answers, labels: Tensor) -> Evaluation:
    names, task = run.schema.targets.names, run.scorer.task
    used = ~labels.isnan().all(1)
    values, y = found.values[used], labels[used]
    scores, by_target = {}, {name: dict[str, Score]() for name in names}
    for metric in metrics_of(task):
        scorer = Scorer(metric, task, center=(0.0,), scale=(1.0,))  # the labels are in their unit
        if task == "classification":  # whose columns are classes, and no targets
            scores[metric] = by_target[names[0]][metric] = bootstrap(scorer, values, y[:, 0])[0]
            continue
        scores[metric], columns = bootstrap(scorer, values, y)
        for name, score in zip(names, columns, strict=True):
            by_target[name][metric] = score
    rows = dict(zip(names, (~y.isnan()).sum(0).tolist(), strict=True))
    return Evaluation(scores, by_target, rows, subject, found, labels)
