"""Figures of scores by method, and of GraphMETRO's gate and experts."""

from collections.abc import Mapping, Sequence
from statistics import mean, stdev
from typing import Any

import numpy as np
from torch import Tensor

from moefast.analysis.figures import new_figure, png
from moefast.analysis.markup import printable
from moefast.training.scoring import TITLES, display_factor


def literal(text: str) -> str:
    return text.replace("$", r"\$")  # else Matplotlib reads mathematics


def short_label(name: str, most: int) -> str:
    name = printable(name)
    return literal(name if len(name) <= most else name[: most - 1] + "…")


def _points(
    axes: Any, rows: Sequence[float], scores: Sequence[Sequence[float]], metric: str, **style: Any
) -> None:
    factor = display_factor(metric)
    spread = [factor * stdev(each) if len(each) > 1 else 0 for each in scores]
    centers = [factor * mean(each) for each in scores]
    axes.errorbar(centers, rows, xerr=spread, fmt="o", ms=4, lw=1, **style)


def environment_figure(
    scores: Mapping[str, list[list[float]]], names: Sequence[str], metric: str
) -> bytes:
    figure = new_figure(8, 1.2 + 0.38 * len(scores))
    axes = figure.subplots()
    for position, name in enumerate(names):
        offset = 0.6 * (position + 0.5) / len(names) - 0.3
        rows = [row + offset for row in range(len(scores))]
        own = [each[position] for each in scores.values()]
        _points(axes, rows, own, metric, label=literal(name))
    axes.set_yticks(range(len(scores)), list(scores))
    axes.set(xlabel=TITLES[metric], ylim=(len(scores) - 0.5, -0.5))
    axes.grid(axis="x", alpha=0.25)
    for row in range(0, len(scores), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="grey", alpha=0.08, lw=0)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return png(figure)


def comparison_figure(
    methods: Sequence[str], columns: Mapping[str, tuple[str, Mapping[str, list[float]]]]
) -> bytes:
    """A panel for each dataset, from its metric and each method's scores."""
    figure = new_figure(1.6 + 2.8 * len(columns), 1.2 + 0.26 * len(methods))
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    for axes, (title, (metric, scores)) in zip(panels, columns.items(), strict=True):
        _points(axes, [methods.index(name) for name in scores], list(scores.values()), metric)
        axes.set(title=literal(title), xlabel=TITLES[metric], ylim=(len(methods) - 0.5, -0.5))
        axes.grid(alpha=0.25)
    panels[0].set_yticks(range(len(methods)), list(map(literal, methods)))
    return png(figure)


def invariance_figure(matrix: Tensor, names: Sequence[str]) -> bytes:
    """Colours are scaled column by column, and the numbers are the raw distances."""
    figure = new_figure(3.2 + 0.75 * len(names), 2 + 0.6 * len(names))
    axes, excess = figure.subplots(), matrix - matrix.amin(0)
    scaled = (excess / excess.amax(0)).nan_to_num()
    image = axes.imshow(scaled, cmap="Blues_r", vmin=0, vmax=1)
    figure.colorbar(image, label="distance, scaled within the column")
    for i, row in enumerate(matrix.tolist()):
        for j, value in enumerate(row):
            colour = "white" if scaled[i, j] < 0.5 else "black"
            axes.text(j, i, f"{value:.3g}", ha="center", va="center", size=8, color=colour)
    axes.set_xticks(range(len(names)), names, rotation=35, ha="right")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="transform", ylabel="expert", title="Distance from the reference")
    return png(figure)


def mixture_figure(names: Sequence[str], source: Sequence[float], target: Sequence[float]) -> bytes:
    figure = new_figure(7, 1.2 + 0.5 * len(names))
    axes, rows = figure.subplots(), np.arange(len(names))
    axes.barh(rows - 0.2, target, 0.4, label="new data")
    axes.barh(rows + 0.2, source, 0.4, label="training data", color="silver")
    axes.set_yticks(rows, names)
    axes.set(xlabel="the gate's mean probability", xlim=(0, 1), ylim=(len(names) - 0.4, -0.6))
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return png(figure)
