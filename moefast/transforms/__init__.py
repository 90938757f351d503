"""Random changes to a whole batch, as tensor operations on its device."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from moefast.common.checks import check_choice
from moefast.common.registry import Registry
from moefast.data.graphs import GraphBatch
from moefast.transforms import features, structure
from moefast.transforms.batches import as_batch
from moefast.transforms.structure import keep_edges, keep_nodes

__all__ = ["apply", "keep_edges", "keep_nodes", "register"]

Transform = Callable[[GraphBatch, float], GraphBatch]

IDENTITY = "identity"
_BUILT_IN: dict[str, Transform] = {
    "noisy_node_feat": features.noisy_node_feat,
    "add_edge": structure.add_edge,
    "drop_edge": structure.drop_edge,
    "drop_node": structure.drop_node,
    "random_subgraph": structure.random_subgraph,
    "drop_path": structure.drop_path,
    "node_feat_shift": features.node_feat_shift,
    "mask_node_feat": features.mask_node_feat,
    "noisy_edge_feat": features.noisy_edge_feat,
    "edge_feat_shift": features.edge_feat_shift,
    "mask_edge_feat": features.mask_edge_feat,
}
TRANSFORMS = Registry("transform", _BUILT_IN)
TAKE_PADDING = tuple(TRANSFORMS)[:5]  # on a padded batch these keep its shapes, and never wait


def apply(name: str, batch: Any, strength: float = 0.5, *, seed: int | None = None) -> GraphBatch:
    """Transform a PyG `Batch` or `Data`, which stays as it is.

    Args:
        name: a transform, or several joined by "+", which apply from left to right.
        strength: from 0 to 1.
        seed: by default the draws come from PyTorch's generator.

    Returns:
        A batch with `x`, `edge_index`, `edge_attr`, `batch`, `num_graphs`, `y` and `kept`, which is
        each node's number in the original. Labels of nodes follow their nodes.

    Example:
        >>> from torch_geometric.data import Data
        >>> path = Data(x=torch.ones(3, 1), edge_index=torch.tensor([[0, 1], [1, 2]]))
        >>> moefast.transforms.apply("noisy_node_feat+drop_edge", path, 1.0).edge_index.shape
        torch.Size([2, 0])
    """
    if not 0 <= strength <= 1:
        raise ValueError(f"strength must be between 0 and 1, got {strength}")
    batch = as_batch(batch)
    device = batch.x.device
    if seed is not None:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            return apply(name, batch, strength)
    batch = replace(batch, kept=torch.arange(len(batch.x), device=device))
    for member in members(name):
        check_choice("transform", member, TRANSFORMS)
        batch = TRANSFORMS[member](batch, strength)
    return batch


def members(name: str) -> list[str]:
    """The transforms in a name such as "add_edge+drop_node"."""
    return [part for part in map(str.strip, name.split("+")) if part != IDENTITY]


def register(name: str, transform: Transform) -> None:
    """Add `transform(batch, strength)`, which returns a changed copy of its batch.

    Make the copy with `dataclasses.replace`, `keep_edges` or `keep_nodes`. Registering a name
    again replaces it.

    Example:
        >>> from dataclasses import replace
        >>> moefast.transforms.register("fade", lambda b, p: replace(b, x=(1 - p) * b.x))
    """
    if not name.isidentifier() or name in (IDENTITY, *_BUILT_IN):
        raise ValueError(f"a transform's name must be a new identifier, got {name!r}")

    def checked(batch: GraphBatch, strength: float) -> GraphBatch:
        result = transform(batch, strength)
        if not isinstance(result, GraphBatch):
            raise TypeError(f"{name} must return a copy of its batch, got {type(result).__name__}")
        if result.kept is None or len(result.kept) != len(result.x):
            raise ValueError(f"{name} changed the number of nodes, but not by keep_nodes")
        return as_batch(replace(result, validated=False))

    TRANSFORMS.add(name, checked)
