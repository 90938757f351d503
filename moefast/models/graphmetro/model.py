from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moefast.data.graphs import Dataset, GraphBatch
from moefast.data.schema import LEVELS
from moefast.models.backbone_method import BackboneMethod, mean_or_zero
from moefast.models.graphmetro.config import PRESETS, GraphMETROConfig
from moefast.models.graphmetro.summary import Summary
from moefast.models.inputs import Inputs
from moefast.models.shift_options import implied_transforms
from moefast.nn.linear import linear_parameter
from moefast.ops.linear import dense_linear
from moefast.ops.tensors import widen
from moefast.transforms import IDENTITY, TAKE_PADDING, as_batch, members
from moefast.transforms.padding import with_room

_SHIFTED = ("x", "edge_index", "edge_attr", "batch", "real_nodes")  # what transforms change


@dataclass(frozen=True)
class GraphMETROOutput:
    """A row is a graph or a node. Expert 0 is the reference."""

    logits: Tensor  # [n, C]
    gate: Tensor  # [n, K + 1], the mixing weights
    gate_logits: Tensor  # [n, K + 1]; a sigmoid gives the probability of each kind of shift
    expert_embeddings: Tensor  # [K + 1, n, H]
    batch: Any  # internal, for the loss


class GraphMETROLoss(NamedTuple):
    total: Tensor
    task: Tensor
    gate: Tensor
    alignment: Tensor


class GraphMETRO(BackboneMethod):
    """A gate that recognises kinds of shift, and for each an expert that learns to undo it.

    Args:
        in_channels: the number of float node features, or each categorical column's size.
        num_classes: at least 2; for the other tasks, the number of targets.
        level: "graph" or "node". A node whose label is negative or NaN is left out of the loss.
        edge_channels, task: as for `CausalMoE`.
        **options: see docs/graphmetro.md.

    Example:
        >>> from torch_geometric.data import Data
        >>> graph = Data(torch.randn(9, 4), torch.randint(9, (2, 20)), y=torch.randint(3, (9,)))
        >>> model = moefast.GraphMETRO(4, num_classes=3, level="node", hidden_channels=16)
        >>> model.training_loss(graph).total.backward()
    """

    Config = GraphMETROConfig
    levels = LEVELS
    takes_padding = True
    presets = PRESETS
    search_space = {"alignment_weight": [0.1, 1.0, 10.0]}

    def build(self) -> None:
        width, shifts = self.config.hidden_channels, len(self.config.transforms)
        plain, self.summary = self.config.plain_gate, None
        self.experts = self.new_backbone(1 if self.config.shared_encoder else 1 + shifts)
        # A transform changes a whole batch, so that batch's own statistics would hide it.
        self.gate = self.new_backbone(normalises=plain)
        if not plain:
            self.summary = Summary(self.in_channels, 1 + shifts, self.level)
        self.corrections = nn.ParameterList(
            linear_parameter(width, shifts, width, width)
            for _ in range(2 * self.config.shared_encoder)
        )
        self.gate_head, self.classifier = self._head(1 + shifts), self._head(self.num_classes)

    def _head(self, outputs: int) -> nn.Module:
        layer = nn.Linear(self.config.hidden_channels, outputs)
        rectified = (self.config.recipe, self.config.backbone) == ("released", "gat")
        return nn.Sequential(layer, nn.PReLU()) if rectified else layer

    @classmethod
    def implied_options(cls, chosen: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
        return implied_transforms(chosen, dataset)

    @property
    def expert_names(self) -> list[str]:
        return [IDENTITY, *self.config.transforms]

    def forward(self, batch: Any) -> GraphMETROOutput:
        inputs = self.read(batch)
        gate_logits, embeddings = self.gate_logits(inputs), self._embeddings(inputs)
        gate, mixed = self._mix(gate_logits, embeddings)
        return GraphMETROOutput(self.classifier(mixed), gate, gate_logits, embeddings, batch)

    def loss(self, out: GraphMETROOutput, y: Tensor) -> GraphMETROLoss:
        """The same loss as `training_loss(batch)`, which is faster since it needs no `out`."""
        return self._shifted_loss(out.batch, y, out.expert_embeddings[0])

    def training_loss(self, batch: Any, phase: int = 0) -> GraphMETROLoss:
        return self._shifted_loss(batch, batch.y, None)

    @property
    def can_replay(self) -> bool:
        return super().can_replay and set(self.config.transforms) <= set(TAKE_PADDING)

    def prepare_step(self, collate: Callable[[], GraphBatch]) -> dict[str, Tensor]:
        """The host picks each draw's transforms, so these run outside the graph."""
        config, prepared = self.config, {}
        additions = max(members(name).count("add_edge") for name in config.compositions)
        batch = with_room(collate(), config.strength, additions)
        for draw, (present, shifted) in enumerate(self._draws(batch)):
            prepared[f"present {draw}"] = present
            tensors = {f"{name} {draw}": getattr(shifted, name) for name in _SHIFTED}
            prepared |= {name: value for name, value in tensors.items() if value is not None}
        return prepared

    def own_rates(self) -> dict[str, float]:
        return {"classifier": self.config.classifier_lr}

    def start_epoch(self, epoch: int, epochs: int) -> str:
        super().start_epoch(epoch, epochs)
        return "gate only" if self._gate_only else ""

    def lead_epochs(self, epochs: int) -> int:
        return self.config.gate_warm_up

    def diagnostics(self, out: GraphMETROOutput) -> dict[str, Tensor]:
        return {"load": out.gate}

    def embedding_of(self, out: GraphMETROOutput) -> Tensor:
        return self._mix(out.gate_logits, out.expert_embeddings)[1]

    def opinions_of(self, out: GraphMETROOutput) -> Tensor:
        return self.classifier(out.expert_embeddings)

    def gate_target(self, composition: str) -> Tensor:
        present = members(composition) or [IDENTITY]
        target = next(self.parameters()).new_zeros(len(self.expert_names))
        for name in present:  # copying a list from the host would wait for the device
            target[self.expert_names.index(name)].fill_(1)
        return target

    @property
    def _gate_only(self) -> bool:
        return self.epoch < 0

    def reference(self, inputs: Inputs) -> Tensor:
        return self.embed(self.experts.first_expert, inputs).squeeze(0)

    def gate_logits(self, inputs: Inputs) -> Tensor:
        h = inputs.encoded(self.gate)
        if self.level == "graph":  # without BatchNorm, a sum would swamp the summary
            h = inputs.pool(h, "mean" if self.summary else self.config.pooling)
        logits = widen(self.gate_head(h.squeeze(0)))
        return logits + self.summary(inputs) if self.summary else logits

    def _embeddings(self, inputs: Inputs) -> Tensor:
        z = self.embed(self.experts, inputs)
        if not self.config.shared_encoder:
            return z
        first, second = self.corrections
        return torch.cat([z, z + dense_linear(dense_linear(z, first).sigmoid(), second)])

    def _mix(self, gate_logits: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        gate = gate_logits.detach().softmax(1)  # the gate learns from its own term alone
        if self.config.aggregation == "max":
            gate = torch.zeros_like(gate).scatter_(1, gate_logits.argmax(1, keepdim=True), 1)
        (weight, first), *others = zip(gate.split(1, dim=1), embeddings.unbind(), strict=True)
        mixed = weight * first
        for weight, embedding in others:
            mixed.addcmul_(weight, embedding)
        return gate, mixed

    def _shifted_loss(self, batch: Any, y: Tensor, target: Tensor | None) -> GraphMETROLoss:
        """`target` is the reference's view of the unchanged batch, if that is at hand."""
        inputs, batch = self.read(batch), as_batch(batch)
        if self.summary and self.training:
            self.summary.measure(inputs, learn=True)
        if target is None and self.config.alignment_weight and not self._gate_only:
            target = self.reference(inputs)
        rows = len(batch.x) if self.level == "node" else batch.num_graphs
        if not isinstance(y, Tensor) or y.shape[:1] != (rows,):
            raise ValueError(
                f"y must be a tensor with a label for each of the {rows} {self.level}s"
            )
        batch = replace(batch, y=y, per_node=self.level == "node")
        terms = next(self.parameters()).new_zeros(3)
        for present, shifted in self._draws(batch):
            if self.config.clean_statistics and self.training and not self._gate_only:
                with torch.no_grad():
                    self.gate_logits(inputs), self._embeddings(inputs)
            if len(shifted.x) > 1:  # one row has no statistics
                terms = terms + self._terms(present, shifted, target)
        task, gate, alignment = terms / self.config.draws
        alignment = self.config.alignment_weight * alignment
        return GraphMETROLoss(task + gate + alignment, task, gate, alignment)

    def _draws(self, batch: GraphBatch) -> Iterator[tuple[Tensor, GraphBatch]]:
        """Transformed copies of the batch, each after its `gate_target`."""
        for draw in range(self.config.draws):
            if batch.prepared:
                tensors: Any = {name: batch.prepared.get(f"{name} {draw}") for name in _SHIFTED}
                yield batch.prepared[f"present {draw}"], replace(batch, **tensors)
            else:
                composition, shifted = self.config.draw(batch)
                yield self.gate_target(composition), shifted

    def _terms(self, present: Tensor, shifted: GraphBatch, target: Tensor | None) -> Tensor:
        inputs = self.read(shifted)
        gate_logits = self.gate_logits(inputs)
        gate = nn.functional.binary_cross_entropy_with_logits(
            gate_logits,
            present.expand_as(gate_logits),
            pos_weight=gate_logits.new_full((), self.config.positive_weight),
        )
        alignment = nothing = torch.zeros_like(gate)
        if self._gate_only:
            return torch.stack([nothing, gate, nothing])
        mixed = self._mix(gate_logits, self._embeddings(inputs))[1]
        logits = self.classifier(mixed)
        rows, y = self.labelled_rows(shifted.y, logits, inputs.validated)
        if target is not None:
            moved = self.level == "node" and len(mixed) < len(target)
            alignment = distance(mixed, target[shifted.kept] if moved else target)
        return torch.stack([mean_or_zero(self.errors(logits[rows], y)), gate, alignment])


def distance(embeddings: Tensor, target: Tensor) -> Tensor:
    """The Frobenius norm of the difference of [..., n, H], over n. Row by row it rounds less."""
    return (embeddings - target).norm(dim=-1).norm(dim=-1) / target.size(0)
