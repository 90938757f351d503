"""The picture of an evaluation: ROC and calibration, or predicted against measured."""

import math
from typing import Any

import torch
from torch import Tensor

from moefast.analysis.figures import new_figure, png
from moefast.analysis.score_figures import short_label
from moefast.data.schema import Targets
from moefast.runs.evaluation import Evaluation

MOST_DRAWN = 12  # targets or classes
MOST_BINS, FEWEST_ROWS_IN_A_BIN = 10, 15


def evaluation_figure(evaluation: Evaluation, targets: Targets) -> bytes:
    names, labels = targets.names, evaluation.labels
    if targets.task == "classification":  # each class against the rest; of two, the positive one
        names = targets.classes[0]
        labels = (labels == torch.arange(len(names))).double().where(~labels.isnan(), math.nan)
    first = int(targets.task == "classification" and len(names) == 2)
    columns = [i for i in range(first, len(names)) if not labels[:, i].isnan().all()]
    drawn = {i: short_label(names[i], 44) for i in columns[:MOST_DRAWN]}
    draw = _amounts if targets.task == "regression" else _probabilities
    figure = draw(evaluation, labels, drawn)
    if len(drawn) < len(columns):
        figure.suptitle(f"The first {len(drawn)} of {len(columns)}")
    return png(figure)


def _diagonal(axes: Any, start: float = 0) -> None:
    axes.axline((start, start), slope=1, color="grey", ls="--", lw=1)
    axes.grid(alpha=0.25)


def _amounts(evaluation: Evaluation, labels: Tensor, names: dict[int, str]) -> Any:
    across = min(len(names), 3)
    down, values = math.ceil(len(names) / across), evaluation.predictions.values
    figure = new_figure(4.6 * across, 4.4 * down)
    for position, (column, name) in enumerate(names.items(), 1):
        axes, measured = figure.add_subplot(down, across, position), labels[:, column]
        axes.plot(measured, values[:, column], ".", alpha=0.6)
        _diagonal(axes, float(measured.nanmean()))
        axes.set(title=name, xlabel="measured", ylabel="predicted")
        axes.set_aspect("equal", adjustable="datalim")
    return figure


def _probabilities(evaluation: Evaluation, labels: Tensor, names: dict[int, str]) -> Any:
    from sklearn.metrics import roc_curve  # slow to import

    figure, found, lines = new_figure(10, 4.4), evaluation.predictions, []
    roc, calibration = figure.subplots(1, 2)
    for position, column in enumerate(names):
        known = ~labels[:, column].isnan()
        y, p = labels[known, column], found.values[known, column]
        style = {"color": f"C{position}", "marker": ".s"[position // 10]}
        if 0 < y.sum() < len(y):
            roc.plot(*roc_curve(y, p)[:2], **style, markevery=0.2)
        lines += calibration.plot(*_reliability(p, y), **style)
    roc.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
    calibration.set(title="Calibration", xlabel="probability", ylabel="observed share")
    for axes in (roc, calibration):
        _diagonal(axes)
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    figure.legend(lines, names.values(), loc="outside right center", frameon=False)
    return figure


def _reliability(p: Tensor, y: Tensor) -> tuple[Any, Any]:
    """The mean probability and the observed share, in bins of equally many rows."""
    from sklearn.calibration import calibration_curve

    bins = min(max(len(y) // FEWEST_ROWS_IN_A_BIN, 1), MOST_BINS)
    return calibration_curve(y, p.clamp(0, 1), pos_label=1, n_bins=bins, strategy="quantile")[::-1]
