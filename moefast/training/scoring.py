"""From a model's outputs to probabilities or amounts, and from those to a split's score."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import mean, stdev

import torch
from torch import Tensor

from moefast.data.schema import Schema
from moefast.training.measures import METRICS

TITLES = {key: f"{m.name} ({m.unit})" if m.unit else m.name for key, m in METRICS.items()}


@dataclass(frozen=True)
class Scorer:
    metric: str = "accuracy"
    task: str = "classification"
    center: tuple[float, ...] = ()
    scale: tuple[float, ...] = ()
    prior: tuple[float, ...] = ()  # if the model was trained as though the classes were even

    @classmethod
    def of(cls, metric: str, schema: Schema, balanced: bool) -> "Scorer":
        targets = schema.targets
        if metric not in metrics_of(targets.task):
            fitting = ", ".join(metrics_of(targets.task))
            raise ValueError(f"{metric} cannot score {targets.task}; choose from {fitting}")
        prior = tuple(schema.prior) if balanced else ()
        return cls(metric, targets.task, tuple(targets.center), tuple(targets.scale), prior)

    def values(self, outputs: Tensor) -> Tensor:
        """Probabilities under the training split's prior, or amounts in the labels' unit."""
        outputs = outputs.detach().cpu().double()
        if self.task == "regression":
            return self.amounts(outputs)
        if self.task == "multilabel":
            return outputs.sigmoid()
        return (outputs + outputs.new_tensor(self.prior or 1.0).log()).softmax(-1)

    def score(self, values: Tensor, y: Tensor) -> float:
        """The metric of a whole split. Several columns are scored one by one, and averaged."""
        return float(self.by_column(values, y).nanmean())

    def by_column(self, values: Tensor, y: Tensor, counts: Tensor | None = None) -> Tensor:
        """The metric [B, columns] of samples that hold each row `counts` [B, rows] times.

        It is NaN where it is not defined. Blank labels are left out.
        """
        counts = torch.ones(1, len(y), dtype=torch.float64) if counts is None else counts
        predicted, labels = self._columns(values.double(), y.cpu())
        scores = counts.new_full((len(counts), labels.size(1)), torch.nan)
        for column, known in enumerate(~labels.T.isnan()):
            if known.any():
                pair = predicted[known, column], labels[known, column]
                scores[:, column] = METRICS[self.metric].measure(*pair, counts[:, known])
        return scores

    def score_outputs(self, outputs: Tensor, y: Tensor) -> float:
        return self.score(self.values(outputs), y)

    def can_score(self, y: Tensor) -> bool:
        if not len(y):
            return False
        outputs = max(2, int(y.max()) + 1) if self.task == "classification" else y.size(1)
        return not math.isnan(self.score(torch.zeros(len(y), outputs), y))

    def amounts(self, standardised: Tensor) -> Tensor:
        scale, center = standardised.new_tensor([self.scale, self.center])
        return standardised * scale + center

    def _columns(self, values: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """What the metric compares, as two tables of a column for each target or class."""
        ranks = METRICS[self.metric].reads == "probabilities"
        if self.task == "regression":
            return values, self.amounts(y.double())
        if self.task == "multilabel":
            return values if ranks else (values > 0.5).double(), y.double()
        if not ranks:
            return values.argmax(1, keepdim=True).double(), y[:, None].double()
        # Of two classes the second is the positive one. Of more, each is set against the rest.
        classes = torch.arange(1 if values.size(1) == 2 else 0, values.size(1))
        return values[:, classes], (y[:, None] == classes).double()


def metrics_of(task: str) -> list[str]:
    return [name for name, metric in METRICS.items() if task in metric.tasks]


def roc_auc(scores: Tensor, labels: Tensor) -> float:
    return Scorer("roc_auc", "multilabel").score(scores[:, None], labels[:, None])


def merit(metric: str, score: float) -> float:
    """Higher is better. An error's logarithm makes a gain relative, whatever its unit."""
    return -math.log(max(score, 1e-300)) if METRICS[metric].lower_is_better else score


def display_factor(metric: str) -> int:
    """From a score to the unit of the metric's title."""
    return 100 if METRICS[metric].scale == "share" else 1


def format_scores(metric: str, scores: list[float], beside: Iterable[float] = ()) -> str:
    """The mean and deviation, in the unit of the metric's title.

    Errors have the same decimals as the numbers `beside` them in a table.
    """
    factor, scale = display_factor(metric), METRICS[metric].scale
    places = {"share": 1, "coefficient": 3, "error": decimals([mean(scores), *beside])}[scale]
    spread = f" +- {factor * stdev(scores):.{places}f}" if len(scores) > 1 else ""
    return f"{factor * mean(scores):.{places}f}{spread}"


def decimals(numbers: Iterable[float]) -> int:
    """Enough for four digits of the largest number, and three of the smallest."""
    powers = [math.floor(math.log10(abs(x))) for x in numbers if x and math.isfinite(x)] or [0]
    return max(3 - max(powers), 2 - min(powers), 0)
