"""The table of metrics.

Each takes a column's predictions [N] and labels [N], and how often each row counts in each of B
samples [B, N], so that a bootstrap sorts once. It returns [B], with NaN where it is not defined.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


def _totals(groups: Tensor, counts: Tensor, size: int) -> Tensor:
    return counts.new_zeros(len(counts), size).index_add_(1, groups, counts)


def _by_falling_score(scores: Tensor, labels: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The positives and the negatives at each distinct score."""
    distinct, place = (-scores).unique(return_inverse=True)
    positives, negatives = (_totals(place, counts * y, len(distinct)) for y in (labels, 1 - labels))
    return positives, negatives


def _roc_auc(scores: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    positives, negatives = _by_falling_score(scores, labels, counts)
    ordered_pairs = (negatives * (positives.cumsum(1) - positives / 2)).sum(1)
    return ordered_pairs / (positives.sum(1) * negatives.sum(1))


def _average_precision(scores: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    positives, negatives = _by_falling_score(scores, labels, counts)
    precision = positives.cumsum(1) / (positives + negatives).cumsum(1)
    average = (positives * precision).nansum(1) / positives.sum(1)
    return average.where(negatives.sum(1) > 0, torch.nan)


def _by_class(chosen: Tensor, labels: Tensor, counts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """How often each class is the label, is chosen, and is both."""
    chosen, labels = chosen.long(), labels.long()
    size = int(max(chosen.max(), labels.max())) + 1
    hits = _totals(labels, counts * (chosen == labels), size)
    return _totals(labels, counts, size), _totals(chosen, counts, size), hits


def _mean(values: Tensor, counts: Tensor) -> Tensor:
    return counts @ values.double() / counts.sum(1)


def _accuracy(chosen: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    return _mean(chosen == labels, counts)


def _balanced_accuracy(chosen: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    actual, _, hits = _by_class(chosen, labels, counts)
    return (hits / actual).nanmean(1).where(actual.count_nonzero(1) > 1, torch.nan)


def _matthews(chosen: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    actual, predicted, hits = _by_class(chosen, labels, counts)
    total = counts.sum(1)
    covariance = total * hits.sum(1) - (actual * predicted).sum(1)
    of_labels, of_choices = (total**2 - each.square().sum(1) for each in (actual, predicted))
    # A constant answer scores 0.
    correlation = (covariance / (of_labels * of_choices).sqrt()).where(of_choices > 0, 0)
    return correlation.where(of_labels > 0, torch.nan)


def _rmse(amounts: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    return _mean((amounts - labels).square(), counts).sqrt()


def _mae(amounts: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    return _mean((amounts - labels).abs(), counts)


def _r2(amounts: Tensor, labels: Tensor, counts: Tensor) -> Tensor:
    # Measured from a label of the sample, so that equal labels have a variance of exactly 0.
    offsets = labels - labels[counts.argmax(1), None]
    offsets = offsets - (counts * offsets).sum(1, keepdim=True) / counts.sum(1, keepdim=True)
    variation = (counts * offsets.square()).sum(1)
    return (1 - counts @ (amounts - labels).square() / variation).where(variation > 0, torch.nan)


@dataclass(frozen=True)
class Metric:
    name: str  # as it is shown
    measure: Callable[[Tensor, Tensor, Tensor], Tensor]
    reads: Literal["probabilities", "classes", "amounts"]
    # A share is shown in percent. An error is in the labels' unit, and lower is better.
    scale: Literal["share", "coefficient", "error"] = "share"

    @property
    def tasks(self) -> tuple[str, ...]:
        return ("regression",) if self.reads == "amounts" else ("classification", "multilabel")

    @property
    def lower_is_better(self) -> bool:
        return self.scale == "error"

    @property
    def unit(self) -> str:
        return "%" if self.scale == "share" else ""


METRICS = {
    "accuracy": Metric("Accuracy", _accuracy, "classes"),
    "balanced_accuracy": Metric("Balanced accuracy", _balanced_accuracy, "classes"),
    "mcc": Metric("MCC", _matthews, "classes", "coefficient"),
    "roc_auc": Metric("ROC-AUC", _roc_auc, "probabilities"),
    "pr_auc": Metric("PR-AUC", _average_precision, "probabilities"),
    "rmse": Metric("RMSE", _rmse, "amounts", "error"),
    "mae": Metric("MAE", _mae, "amounts", "error"),
    "r2": Metric("R2", _r2, "amounts", "coefficient"),
}
