"""The picture of how new graphs differ from the training data."""

import math
from typing import Any

import numpy as np

from moefast.analysis.differences import FEATURES_SHOWN, Differences, Feature, Scaffolds, Trait
from moefast.analysis.figures import new_figure, png
from moefast.analysis.score_figures import short_label

TRAINING, NEW = "dimgrey", "C1"
MOST_BINS, WIDEST_LINEAR_RANGE = 30, 8  # the second in multiples of a typical value


def difference_figure(found: Differences) -> bytes:
    count = len(found.traits) + bool(found.features) + bool(found.scaffolds)
    across = 2 if count == 4 else 3
    down = math.ceil(count / across)
    figure = new_figure(4.2 * across, 0.5 + 3.1 * down)
    parts = figure.subfigures(down, across, squeeze=False).flat  # each with margins of its own
    panels = (part.subplots() for part in parts)
    for name, trait in found.traits.items():
        handles = _histograms(axes := next(panels), trait)
        axes.set(title=name.capitalize(), ylabel=f"share of {found.unit}s")
    axes.axvline(1, color="black", ls="--", lw=1)
    axes.set_title(f"Novelty: {found.novel:.0%} are beyond 1")
    if found.features:
        _features(next(panels), dict(list(found.features.items())[:FEATURES_SHOWN]))
    if found.scaffolds:
        _scaffolds(next(panels), found.scaffolds)
    names = ["training data", f"{found.rows} new {found.unit}s"]
    figure.legend(handles, names, loc="outside upper center", ncols=2, frameon=False)
    return png(figure)


def _histograms(axes: Any, trait: Trait) -> list[Any]:
    samples = trait.training.numpy(), trait.new.numpy()
    both = np.concatenate(samples)
    low, high, typical = both.min(), both.max(), np.median(samples[0])
    whole = bool((both == both.round()).all())
    if high > max(WIDEST_LINEAR_RANGE * typical, MOST_BINS * whole) and typical > 0:
        # A few far rows would squeeze all others into one bar.
        squeeze, restore = _stretched(typical)
        edges = restore(np.linspace(squeeze(low), squeeze(high), MOST_BINS))
        edges[0], edges[-1] = low, high
        edges = np.unique(np.r_[edges.round(), high + 1]) - 0.5 if whole else edges
        axes.set_xscale("function", functions=(squeeze, restore))
        marks = restore(np.linspace(0, squeeze(high), 6))
        ticks = sorted({float(f"{round(x) if whole else x:.1g}") for x in marks})
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    elif whole:
        step = math.ceil((high - low + 1) / MOST_BINS)
        edges = np.arange(low - 0.5, high + step, step)
        axes.xaxis.get_major_locator().set_params(integer=True)
    else:
        edges = np.histogram_bin_edges(both, MOST_BINS)
    training, new = (np.histogram(values, edges)[0] / len(values) for values in samples)
    bars = axes.stairs(new, edges, fill=True, color=NEW, alpha=0.6)
    return [axes.stairs(training, edges, color=TRAINING, lw=1.5), bars]


def _stretched(typical: float) -> tuple[Any, Any]:
    """A scale that is linear up to about `typical` and logarithmic beyond, and its inverse."""
    return lambda x: np.arcsinh(x / typical), lambda x: typical * np.sinh(x)


def _features(axes: Any, features: dict[str, Feature]) -> None:
    rows = range(len(features))
    axes.barh(rows, [feature.shift for feature in features.values()], color=NEW, alpha=0.6)
    axes.set_yticks(rows, [short_label(name, 30) for name in features], size=8)
    axes.axvline(0, color="black", lw=1)
    axes.set(title="Most shifted features", xlabel="change of the mean, in deviations")
    axes.set(xlim=(-2, 2), ylim=(FEATURES_SHOWN - 0.5, -0.5))


def _scaffolds(axes: Any, scaffolds: Scaffolds) -> None:
    shares = [scaffolds.unseen_in_training, scaffolds.unseen]
    bars = axes.bar(["training", "new"], shares, color=[TRAINING, NEW], alpha=0.6)
    axes.bar_label(bars, fmt="{:.0%}")
    axes.set(title="Scaffold in no other training molecule", ylabel="share of molecules")
    axes.set_ylim(0, 1.1)
