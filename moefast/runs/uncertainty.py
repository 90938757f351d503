"""How far the opinions on a row differ: the models', and the labels of similar training rows."""

import torch
from torch import Tensor

from moefast.data.graphs import Dataset, Graphs
from moefast.data.likeness import Likeness
from moefast.runs.predictions import Answers
from moefast.training.scoring import Scorer


class TrainingRows:
    """A run's training split, as far as new rows are compared with it."""

    def __init__(self, dataset: Dataset, likeness: Likeness, scorer: Scorer) -> None:
        self.likeness, self.task = likeness, scorer.task
        y = dataset.graphs.y
        self.labels = scorer.amounts(y.double()) if self.task == "regression" else y
        known = self._as_values(likeness.rows, dataset.num_classes)
        self.mean = known.nanmean(0).nan_to_num()
        self.variance = (known - self.mean).square().nanmean(0).nan_to_num()

    def compare(self, graphs: Graphs, rows: Tensor, answers: Answers) -> tuple[Tensor, Tensor]:
        """The novelty [n] and the uncertainty [n, targets] of the graphs at `rows`."""
        novelty, neighbours = self.likeness.nearest(graphs, rows)
        labels = self._as_values(neighbours, answers.values.size(1))
        dissent = (labels - answers.values[:, None]).square().nanmean(1)
        # Where no neighbour has this target's label, all training rows stand in.
        dissent = dissent.where(
            ~dissent.isnan(), self.variance + (answers.values - self.mean).square()
        )
        squares = answers.spread.nan_to_num() + dissent
        if self.task == "regression":  # an amount's error has no bound, and grows with distance
            squares += novelty[:, None].square() * self.variance
        return novelty, by_target(squares, self.task)

    def _as_values(self, rows: Tensor, outputs: int) -> Tensor:
        """Labels in the form of the model's answers."""
        if self.task == "classification":
            return torch.nn.functional.one_hot(self.labels[rows], outputs).double()
        return self.labels[rows].double()


def by_target(squares: Tensor, task: str) -> Tensor:
    """Halved for classes, so that two of them give the deviation of either's probability."""
    return (squares.sum(1, keepdim=True) / 2 if task == "classification" else squares).sqrt()
