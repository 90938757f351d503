"""Empirical risk minimisation, on which most other baselines put a penalty."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moefast.data.schema import LEVELS
from moefast.models.backbone_method import BackboneMethod, mean
from moefast.models.inputs import Inputs


@dataclass(frozen=True)
class Output:
    logits: Tensor  # [n, C], for graphs or nodes
    embedding: Tensor  # [n, H]
    _inputs: Inputs


class Loss(NamedTuple):
    total: Tensor
    task: Tensor
    penalty: Tensor

    @classmethod
    def of(cls, task: Tensor, penalty: Tensor | float = 0.0) -> "Loss":
        penalty = torch.zeros_like(task) + penalty
        return cls(task + penalty, task, penalty)


@dataclass(frozen=True)
class Labelled:
    """A batch's graphs or nodes that have a label."""

    logits: Tensor  # [n, C]
    embedding: Tensor  # [n, H]
    y: Tensor
    losses: Tensor  # [n]
    env_id: Tensor | None  # [n]

    @property
    def environments(self) -> Tensor:
        if self.env_id is None:
            raise ValueError("this method needs the batch's env_id")
        return self.env_id

    def by_environment(self, values: Tensor) -> Tensor:
        """The mean of `values` [n] over each environment in the batch."""
        member = self.environments.unique()[:, None] == self.environments
        return (member * values).sum(1) / member.sum(1)


class ERM(BackboneMethod):
    """A backbone and a linear head, built as `GraphMETRO` is. Subclass it to add a `penalty`."""

    levels = LEVELS

    def build(self) -> None:
        self.encoder = self.new_backbone()
        self.head = nn.Linear(self.config.hidden_channels, self.num_classes)

    def forward(self, batch: Any) -> Output:
        inputs = self.read(batch)
        embedding = self.embed(self.encoder, inputs).squeeze(0)
        return Output(self.head(embedding), embedding, inputs)

    def loss(self, out: Any, y: Tensor) -> Loss:
        seen = self.labelled(out, y)
        return Loss.of(mean(seen.losses), self.penalty(seen))

    def penalty(self, seen: Labelled) -> Tensor | float:
        """What is added to the mean loss."""
        return 0.0

    def labelled(self, out: Output, y: Tensor) -> Labelled:
        rows, y = self.labelled_rows(y, out.logits, out._inputs.validated)
        logits, env_id = out.logits[rows], out._inputs.env_id
        env_id = None if env_id is None else env_id[rows]
        return Labelled(logits, out.embedding[rows], y, self.errors(logits, y), env_id)
