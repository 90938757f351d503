"""A control for the mixtures of experts: independent encoders, whose answers are averaged."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from moefast.common.options import option
from moefast.models import tasks
from moefast.models.backbone_method import BackboneConfig, mean_or_zero
from moefast.models.baselines.erm import ERM, Loss, Output
from moefast.nn.linear import GroupedLinear


@dataclass(frozen=True)
class EnsembleConfig(BackboneConfig):
    num_experts: int = option(8, "number of experts, K", minimum=1)


@dataclass(frozen=True)
class EnsembleOutput(Output):
    expert_logits: Tensor  # [K, n, C]
    expert_embeddings: Tensor  # [K, n, H]


class Ensemble(ERM):
    Config = EnsembleConfig

    def build(self) -> None:
        self.encoder = self.new_backbone(count := self.config.num_experts)
        self.heads = GroupedLinear(count, self.config.hidden_channels, self.num_classes)

    def forward(self, batch: Any) -> EnsembleOutput:
        embeddings = self.embed_whole(batch, inputs := self.read(batch))
        each = self.heads(embeddings)
        logits = each.log_softmax(2).logsumexp(0) if self.task == "classification" else each.mean(0)
        return EnsembleOutput(logits, embeddings[0], inputs, each, embeddings)

    def embedding_of(self, out: EnsembleOutput) -> Tensor:
        return out.expert_embeddings.transpose(0, 1).flatten(1)

    def loss(self, out: EnsembleOutput, y: Tensor) -> Loss:
        """A sum, so that each member gets the gradient that it would get alone."""
        rows, y = self.labelled_rows(y, out.logits, out.inputs.validated)
        return Loss.of(mean_or_zero(tasks.errors(self.task, out.expert_logits[:, rows], y).sum(1)))
