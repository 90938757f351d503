"""How new graphs differ from a run's training data. No model is asked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefast.analysis.markup import printable
from moefast.data import traits
from moefast.data.feature_names import feature_names
from moefast.data.formats import molecules
from moefast.data.graphs import Dataset, Graphs
from moefast.data.likeness import USUAL_SHARE, Likeness, sample
from moefast.data.schema import Schema
from moefast.runs.report import text_table

MOST_ROWS, FEATURES_SHOWN, SCAFFOLDS_SHOWN = 10_000, 8, 5
# A difference is named if it is both this large and this unlikely by chance.
SMALLEST_GAP, SMALLEST_SHIFT, CHANCE = 0.2, 0.5, 0.01


class Trait(NamedTuple):
    training: Tensor
    new: Tensor
    gap: float  # the Kolmogorov-Smirnov statistic
    differs: bool


class Feature(NamedTuple):
    training: float  # the mean
    new: float
    shift: float  # in deviations
    differs: bool


class Scaffolds(NamedTuple):
    unseen_in_training: float  # the share of training molecules whose scaffold no other has
    unseen: float
    commonest_unseen: dict[str, int]


@dataclass(frozen=True)
class Differences:
    unit: str  # what a row is
    rows: int
    traits: dict[str, Trait]  # the last is the novelty
    features: dict[str, Feature]  # the most shifted first
    scaffolds: Scaffolds | None

    @property
    def novel(self) -> float:
        return float((self.traits["novelty"].new > 1).double().mean())

    def numbers(self) -> dict[str, Any]:
        ranges = {
            name: trait._asdict() | {"training": _range(trait.training), "new": _range(trait.new)}
            for name, trait in self.traits.items()
        }
        features = {name: feature._asdict() for name, feature in self.features.items()}
        about = {"rows": self.rows, "novel": self.novel, "traits": ranges, "features": features}
        return about | {"scaffolds": self.scaffolds and self.scaffolds._asdict()}

    def __str__(self) -> str:
        compared = len(self.traits["novelty"].new)
        drawn = f" (a sample of {compared})" if compared < self.rows else ""
        table = [["median (5% to 95%)", "training", "new", "gap", ""]]
        for name, (*samples, gap, differs) in self.traits.items():
            cells = ("{1:.3g} ({0:.3g} to {2:.3g})".format(*_range(each)) for each in samples)
            table.append([name, *cells, f"{gap:.2f}", "differs" * differs])
        lines = [
            f"{self.novel:.0%} of {self.rows} {self.unit}s{drawn} are novel, against "
            f"{1 - USUAL_SHARE:.0%} of {self.unit}s like the training data.",
            text_table(table),
        ]
        if self.features:
            table = [["mean", "training", "new", "shift", ""]]
            for name, (*means, shift, differs) in list(self.features.items())[:FEATURES_SHOWN]:
                cells = (f"{mean:.3g}" for mean in means)
                table.append([printable(name), *cells, f"{shift:+.2f}", "differs" * differs])
            count = sum(feature.differs for feature in self.features.values())
            lines += [f"{count} of {len(self.features)} features differ:", text_table(table)]
        if scaffolds := self.scaffolds:
            lines.append(
                f"{scaffolds.unseen:.0%} have a scaffold that no training molecule has, against "
                f"{scaffolds.unseen_in_training:.0%} in training."
            )
            if common := [[k or "no ring", str(n)] for k, n in scaffolds.commonest_unseen.items()]:
                lines.append(text_table([["the commonest of those", "molecules"], *common]))
        return "\n".join(lines)


def _range(values: Tensor) -> list[float]:
    return values.quantile(values.new_tensor([0.05, 0.5, 0.95]), interpolation="nearest").tolist()


def differences(dataset: Dataset, schema: Schema, graphs: Graphs, rows: Tensor) -> Differences:
    train, new = dataset.splits["train"], sample(rows, MOST_ROWS)
    shape, features = _described(dataset.graphs, sample(train, MOST_ROWS), schema)
    new_shape, new_features = _described(graphs, new, schema)
    likeness = Likeness(dataset.graphs, train, schema)
    shape["novelty"], new_shape["novelty"] = likeness.held_out, likeness.nearest(graphs, new)[0]
    found = {name: _trait(values, new_shape[name]) for name, values in shape.items()}
    unit, scaffolds = schema.level, None
    if schema.inputs == "molecules":
        unit = "molecule"
        scaffolds = _scaffolds(_cores(dataset.graphs, train), _cores(graphs, new))
    shifted = _features(feature_names(schema), features, new_features)
    return Differences(unit, len(rows), found, shifted, scaffolds)


def _described(graphs: Graphs, rows: Tensor, schema: Schema) -> tuple[dict[str, Tensor], Tensor]:
    if graphs.links is None:
        graphs, rows = graphs.select(rows), torch.arange(len(rows))
    shape = {name: values[rows].double() for name, values in traits.shape_of(graphs).items()}
    return shape, traits.features_of(graphs, schema)[rows].double()


def _trait(training: Tensor, new: Tensor) -> Trait:
    from scipy.stats import ks_2samp  # slow to import

    test = ks_2samp(training.numpy(), new.numpy(), method="asymp" if len(new) > 100 else "exact")
    gap = float(test.statistic)
    return Trait(training, new, gap, bool(gap >= SMALLEST_GAP and test.pvalue < CHANCE))


def _features(names: list[str], training: Tensor, new: Tensor) -> dict[str, Feature]:
    """Those that vary. The deviation is of both sets weighted equally, so a shift is at most 2."""
    from scipy.stats import norm

    if not names:
        return {}
    (first, before), (second, after) = (torch.var_mean(x, 0, correction=0) for x in (training, new))
    change, together = after - before, torch.cat([training, new])
    varies = (together.amax(0) > together.amin(0)).nonzero().flatten()
    shift = change / ((first + second) / 2 + change.square() / 4).sqrt()
    error = together.std(0) * (1 / len(training) + 1 / len(new)) ** 0.5
    beyond_chance = change.abs() > error * norm.isf(CHANCE / 2 / max(len(varies), 1))
    differs = beyond_chance & (shift.abs() >= SMALLEST_SHIFT)
    order = varies[shift[varies].abs().float().argsort(descending=True, stable=True)].tolist()
    return {
        names[i]: Feature(float(before[i]), float(after[i]), float(shift[i]), bool(differs[i]))
        for i in order
    }


def _cores(graphs: Graphs, rows: Tensor) -> Counter[str]:
    assert graphs.texts is not None
    smiles = [graphs.texts[row] for row in rows.tolist()]
    return Counter(chain(*molecules.in_parts(_cores_of_part, smiles, "finding scaffolds")))


def _cores_of_part(smiles: Sequence[str]) -> list[str]:
    return [molecules.scaffold(molecules.parse(text, check_valence=False)) for text in smiles]


def _scaffolds(training: Counter[str], new: Counter[str]) -> Scaffolds:
    unseen = Counter({core: count for core, count in sorted(new.items()) if core not in training})
    alone = sum(count == 1 for count in training.values()) / training.total()
    return Scaffolds(alone, unseen.total() / new.total(), dict(unseen.most_common(SCAFFOLDS_SHOWN)))
