"""A random forest on the inputs for whole graphs: what a network must beat to be worth its cost.

scikit-learn grows the trees. They are kept as tensors, so a checkpoint needs no pickle.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from moefast.data.graphs import Dataset
from moefast.data.loader import Loader
from moefast.models import tasks
from moefast.models.baselines.erm import Loss
from moefast.models.method import Method

# A tree has about as many nodes as there are rows, so large tables get fewer trees.
FEWEST_TREES, MOST_TREES, LABELS_OF_ALL_TREES = 100, 500, 1_000_000
SMALLEST_PROBABILITY = 1e-6


@dataclass(frozen=True)
class ForestConfig:
    """It has no options."""


class ForestOutput(NamedTuple):
    logits: Tensor  # [B, C]
    embedding: Tensor  # [B, D], the inputs, since a forest learns no vector
    votes: Tensor  # [trees, B, C], as probabilities or amounts


class Nodes(NamedTuple):
    column: Tensor  # [n]
    threshold: Tensor  # [n]; a larger value goes to the second branch
    branches: Tensor  # [n, 2], as distances from the node; zeros at a leaf
    value: Tensor  # [n, C] in classification, and otherwise [n, 1]


class Forest(Method):
    """One forest for a column of classes; otherwise one for each target, on its labelled rows."""

    Config = ForestConfig
    presets = {"": {"epochs": 1, "refresh_batches": 0, "balance": False}}
    descends = False
    roots: Tensor  # [forests, trees]
    column: Tensor
    threshold: Tensor
    branches: Tensor
    value: Tensor

    def __init__(self, num_classes: int, task: str, **unread: Any) -> None:
        super().__init__()
        self.config, self.num_classes, self.task = ForestConfig(), num_classes, task
        self.placeholder = nn.Parameter(torch.zeros(()))  # an optimiser needs a parameter
        for name in ("roots", *Nodes._fields):
            self.register_buffer(name, torch.empty(0))
        self.register_load_state_dict_pre_hook(_make_room)

    @classmethod
    def implied_options(cls, chosen: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
        if chosen.get("balance"):
            raise ValueError("--balance cannot go with forest, which draws no batches")
        return {"molecule_features": "both"} if dataset.inputs == "molecules" else {}

    def accept_graph_inputs(self, channels: int) -> None:
        self.graph_channels = channels

    def total_epochs(self, epochs: int) -> int:
        return 1

    def prepare_epoch(self, loader: Loader, train: Tensor, val: Tensor) -> Tensor:
        """Grows the trees. The epoch's steps then only measure their loss."""
        graphs = loader.graphs
        assert graphs.graph_attr is not None
        x, y = graphs.graph_attr[train].cpu(), graphs.y[train].cpu()
        count = min(max(LABELS_OF_ALL_TREES // y.numel(), FEWEST_TREES), MOST_TREES)
        targets = [y] if self.task == "classification" else y.T
        trees = [tree for labels in targets for tree in self._grow(x, labels, count)]
        sizes = torch.tensor([len(tree.column) for tree in trees])
        self.roots = (sizes.cumsum(0) - sizes).view(-1, count).to(loader.device)
        for name, parts in zip(Nodes._fields, zip(*trees, strict=True), strict=True):
            setattr(self, name, torch.cat(parts).to(loader.device))
        return train

    def _grow(self, x: Tensor, y: Tensor, count: int) -> list[Nodes]:
        from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor  # slow to import

        if not (known := ~y.isnan()).any():
            raise ValueError("a target has no label in the training split: leave it out")
        kind = RandomForestRegressor if self.task == "regression" else RandomForestClassifier
        seed = int(torch.randint(2**31, ()))
        forest = kind(count, random_state=seed, n_jobs=torch.get_num_threads())
        forest.fit(x[known].numpy(), y[known].numpy())
        outputs = np.ones((1, 1))
        if self.task != "regression":  # the training split may lack a class
            wanted = range(self.num_classes) if self.task == "classification" else [1]
            outputs = forest.classes_[:, None] == np.array(wanted)
        return [_nodes(each.tree_, outputs) for each in forest.estimators_]

    def forward(self, batch: Any) -> ForestOutput:
        x = self.graph_inputs(batch, self.placeholder)
        node = self.roots.flatten().expand(len(x), -1)
        while True:
            second = x.gather(1, self.column[node].long()) > self.threshold[node]
            if not (distance := self.branches[node, second.long()]).any():
                break
            node = node + distance
        votes = self.value[node].unflatten(1, self.roots.shape)
        logits = self._as_logits(votes.mean(2).flatten(1))
        return ForestOutput(logits, x, votes.movedim(2, 0).flatten(2))

    def opinions_of(self, out: ForestOutput) -> Tensor:
        return self._as_logits(out.votes)

    def _as_logits(self, values: Tensor) -> Tensor:
        if self.task == "classification":
            return values.clamp(min=SMALLEST_PROBABILITY).log()
        return values.logit(SMALLEST_PROBABILITY) if self.task == "multilabel" else values

    def loss(self, out: ForestOutput, y: Tensor) -> Loss:
        y = tasks.read_targets(self.task, y, out.logits, validated=False)
        return Loss.of(tasks.errors(self.task, out.logits[None], y).mean())


def _nodes(tree: Any, outputs: np.ndarray) -> Nodes:
    """From a tree of scikit-learn, whose values times `outputs` are ours."""
    children = np.stack([tree.children_left, tree.children_right], 1)
    branches = (children - np.arange(len(children))[:, None]).clip(min=0)
    threshold = tree.threshold.astype(np.float32)  # and down, so that no input changes sides
    threshold = np.where(threshold > tree.threshold, np.nextafter(threshold, -np.inf), threshold)
    column, value = tree.feature.clip(min=0), tree.value[:, 0] @ outputs
    parts = column.astype(np.int32), threshold, branches.astype(np.int32), value.astype(np.float32)
    return Nodes(*map(torch.from_numpy, parts))


def _make_room(forest: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """The trees' sizes are known only from a checkpoint."""
    for name, buffer in list(forest.named_buffers()):
        if (stored := state.get(prefix + name)) is not None:
            setattr(forest, name, torch.empty_like(stored, device=buffer.device))
