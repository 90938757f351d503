"""Reading a PyG batch, with a clear error for what a model cannot take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moefast.common.checks import (
    INDEX_TYPES,
    check_at_least,
    check_finite,
    check_index_type,
    check_range,
    check_shape,
)
from moefast.common.operands import Activation
from moefast.data.formats import descriptors, molecules
from moefast.data.graphs import GraphBatch
from moefast.nn.gin import Features
from moefast.ops import mask_stats, pool
from moefast.ops.activate import activate
from moefast.ops.plan import GraphPlan, edge_counts, node_graphs, set_real_nodes
from moefast.ops.readout import readout

POOLINGS = ("mean", "sum", "max")


@dataclass(frozen=True)
class Inputs:
    """A checked batch. Its methods give results for the real graphs, without the padding."""

    x: Tensor
    edge_attr: Tensor | None
    env_id: Tensor | None
    plan: GraphPlan
    num_graphs: int
    real_nodes: Tensor | None
    validated: bool
    index: Tensor | None = None  # the dataset's rows
    prepared: dict[str, Tensor] | None = None
    graph_term: Tensor | None = None  # [K, B, H], to be added to the pooled vectors

    def encoded(self, backbone: Callable[..., Tensor], edge_weight: Tensor | None = None) -> Tensor:
        return backbone(self.x, self.plan, self.edge_attr, edge_weight)

    def pool(self, x: Tensor, reduce: str) -> Tensor:
        return pool(x, self.plan, reduce)[:, : self.num_graphs]

    def readout(self, h: Activation, reduce: str) -> Tensor:
        if reduce == "max":  # which has no fused kernel
            return self.pool(activate(h), reduce)
        return readout(h, self.plan, reduce)[:, : self.num_graphs]

    def mask_stats(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        keep_rate, corr = mask_stats(mask, self.plan)
        return keep_rate[: self.num_graphs], corr[: self.num_graphs]

    def edge_counts(self) -> Tensor:
        return edge_counts(self.plan)[: self.num_graphs]


def read_batch(
    batch: Any, in_channels: Features, edge_channels: Features | None, like: Tensor
) -> Inputs:
    """Check a `Batch` or a single `Data` against a model whose parameters are `like`.

    Edge features are dropped if the model takes none.
    """
    validated = isinstance(batch, GraphBatch) and batch.validated
    read_values = not validated and not torch.compiler.is_compiling()
    x, edge_index = getattr(batch, "x", None), getattr(batch, "edge_index", None)
    if x is None or edge_index is None:
        raise ValueError("the batch needs x and edge_index (x may be ones of shape [N, 1])")
    _check_features("x", x, "N", in_channels, like, read_values)
    node_graph = getattr(batch, "batch", None)
    num_graphs = getattr(batch, "num_graphs", None)
    real_nodes = batch.real_nodes if isinstance(batch, GraphBatch) else None
    padding = int(real_nodes is not None)
    num_graphs = None if num_graphs is None else num_graphs + padding
    plan = GraphPlan(edge_index, x.size(0), node_graph, num_graphs, check=not validated)
    set_real_nodes(plan, real_nodes)
    edge_attr = None
    if edge_channels is not None:
        if (edge_attr := getattr(batch, "edge_attr", None)) is None:
            raise ValueError(
                "the model was built with edge_channels, but the batch has no edge_attr"
            )
        _check_features("edge_attr", edge_attr, plan.num_edges, edge_channels, like, read_values)
    env_id = getattr(batch, "env_id", None)
    own = (batch.index, batch.prepared) if isinstance(batch, GraphBatch) else (None, None)
    return Inputs(
        x, edge_attr, env_id, plan, plan.num_graphs - padding, real_nodes, not read_values, *own
    )


def read_graph_attr(batch: Any, channels: int, molecule_features: str, like: Tensor) -> Tensor:
    """The batch's inputs for whole graphs, [B, channels]. Those of molecules can be computed."""
    if (graph_attr := getattr(batch, "graph_attr", None)) is None:
        if channels != descriptors.width(molecule_features):
            raise ValueError(
                "the model reads the columns of --features, and the batch has no graph_attr: use "
                "load_run(...).predict"
            )
        return descriptors.describe_molecules(_molecules(batch, like), molecule_features).to(like)
    validated = isinstance(batch, GraphBatch) and batch.validated
    rows = getattr(batch, "num_graphs", 1)
    _check_features("graph_attr", graph_attr, rows, channels, like, not validated)
    return graph_attr


def _molecules(batch: Any, like: Tensor) -> list[Any]:
    inputs = read_batch(batch, molecules.ATOM_CATEGORIES, molecules.BOND_CATEGORIES, like)
    assert inputs.edge_attr is not None
    graphs = node_graphs(inputs.plan), inputs.num_graphs
    return molecules.rebuilt(inputs.x, batch.edge_index, inputs.edge_attr, *graphs)


def read_labels(name: str, y: Tensor, logits: Tensor, validated: bool) -> Tensor:
    """Check one class for each row of `logits` [B, C]; return them as int64 [B]."""
    graphs, classes = logits.shape
    check_shape(name, y, (graphs,), (graphs, 1))
    check_index_type(name, y)
    if y.device != logits.device:
        raise ValueError(f"{name} is on {y.device}, but the model is on {logits.device}")
    if not validated:
        check_range(name, y, classes)
    return y.flatten().long()


def feature_sizes(name: str, channels: Any) -> int | tuple[int, ...]:
    sizes = tuple(map(int, channels)) if isinstance(channels, Sequence) else (int(channels),)
    check_at_least(1, **{name: min(sizes, default=0)})
    return sizes if isinstance(channels, Sequence) else sizes[0]


def _check_features(
    name: str, values: Tensor, rows: int | str, channels: Features, like: Tensor, read_values: bool
) -> None:
    check_shape(name, values, (rows, channels if isinstance(channels, int) else len(channels)))
    if values.device != like.device:
        raise ValueError(f"{name} is on {values.device}, but the model is on {like.device}")
    if isinstance(channels, int):
        if values.dtype in INDEX_TYPES:
            raise TypeError(
                f"{name} is {values.dtype}: convert it to float, or build the model with a list "
                "of each categorical column's size"
            )
        if values.dtype != like.dtype and not torch.is_autocast_enabled(like.device.type):
            raise TypeError(f"{name} is {values.dtype}, but the model is {like.dtype}")
        if read_values:
            check_finite(name, values)
        return
    check_index_type(f"the categorical {name}", values)
    if read_values:
        for column, size in enumerate(channels):
            check_range(f"column {column} of {name}", values[:, column], size)
