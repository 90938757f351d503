"""Many graphs in a few flat tensors, and batches cut from them without a loop over graphs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from moefast.common.checks import check_finite, check_range, check_shape
from moefast.data.schema import Schema
from moefast.ops.plan import MAX_SIZE


@dataclass(frozen=True)
class GraphBatch:
    """The attributes of a PyG `Batch` that models read."""

    x: Tensor
    edge_index: Tensor
    batch: Tensor
    y: Tensor
    num_graphs: int
    edge_attr: Tensor | None = None
    env_id: Tensor | None = None
    # [1], if padded: the nodes from here on form one more graph, which num_graphs leaves out.
    real_nodes: Tensor | None = None
    validated: bool = True  # at load time, so a model need not read the values again
    index: Tensor | None = None  # the dataset's rows that were asked for
    per_node: bool = False  # then y and env_id are the nodes', and y is blank outside `index`
    kept: Tensor | None = None  # [N], after transforms: each node's number in the original batch
    prepared: dict[str, Tensor] | None = None  # in a replayed step, from `Method.prepare_step`
    graph_attr: Tensor | None = None  # [B, D]

    def asked_rows(self, values: Tensor) -> Tensor:
        """The rows of `values` to score: in a node task those at `index`, otherwise all."""
        return values[self.index] if self.per_node else values


@dataclass(frozen=True)
class Graphs:
    """A dataset's graphs. In a node task each is one node, and `links` joins them all."""

    x: Tensor  # [V, F]
    edge_index: Tensor  # [2, E], node ids local to each graph
    node_ptr: Tensor  # [G + 1]
    edge_ptr: Tensor  # [G + 1]
    y: Tensor  # [G] classes, or [G, T] floats with NaN where unknown
    edge_attr: Tensor | None = None  # [E, D]
    edge_gt: Tensor | None = None  # [E], true on the edges that cause the label
    env_id: Tensor | None = None  # [G], -1 where unknown
    texts: list[Any] | None = None  # each graph's SMILES, or its list of words
    links: Tensor | None = None  # [2, E]
    graph_attr: Tensor | None = None  # [G, D], inputs for the whole graph

    def __len__(self) -> int:
        return len(self.y)

    def tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def to(self, device: torch.device) -> "Graphs":
        moved: dict[str, Any] = {name: value.to(device) for name, value in self.tensors().items()}
        return replace(self, **moved)

    def edges_of(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """The edges of the graphs at `index`, and each one's position in `index`."""
        return _ranges(self.edge_ptr, index, None)[:2]

    def select(self, index: Tensor) -> "Graphs":
        """The structure, features, labels and texts of the graphs at `index`."""
        nodes, _, node_ptr = _ranges(self.node_ptr, index, None)
        edges, _, edge_ptr = _ranges(self.edge_ptr, index, None)
        edge_attr = None if self.edge_attr is None else self.edge_attr[edges]
        edge_index = self.edge_index[:, edges]
        part = Graphs(self.x[nodes], edge_index, node_ptr, edge_ptr, self.y[index], edge_attr)
        graph_attr = None if self.graph_attr is None else self.graph_attr[index]
        texts = self.texts and [self.texts[row] for row in index.tolist()]
        return replace(part, graph_attr=graph_attr, texts=texts)

    def validate(self, num_classes: int) -> None:
        self.validate_structure()
        if not self.y.is_floating_point():
            check_shape("y", self.y, ("G",))
            check_range("the label tensor y", self.y, num_classes)
        check_finite("x", self.x)
        if self.edge_attr is not None:
            check_finite("edge_attr", self.edge_attr)

    def validate_structure(self) -> None:
        check_shape("x", self.x, ("V", "F"))
        check_shape("edge_index", self.edge_index, (2, "E"))
        num_edges = self.edge_index.size(1)
        check_sizes("the dataset", len(self.x), num_edges)
        for name, ptr, total in (
            ("node", self.node_ptr, len(self.x)),
            ("edge", self.edge_ptr, num_edges),
        ):
            check_shape(f"the {name} offsets", ptr, (len(self) + 1,))
            if ptr[0] != 0 or ptr[-1] != total or (ptr.diff() < 0).any():
                raise ValueError(f"the {name} offsets do not rise from 0 to {total}")
        graph = torch.repeat_interleave(self.edge_ptr.diff())
        outside = ((self.edge_index < 0) | (self.edge_index >= self.node_ptr.diff()[graph])).any(0)
        if outside.any():
            raise ValueError(f"graph {int(graph[outside][0])} has an edge to a node that it lacks")
        if self.edge_attr is not None:
            check_shape("edge_attr", self.edge_attr, (num_edges, "D"))
        if self.env_id is not None:
            check_shape("env_id", self.env_id, (len(self),))
        if self.graph_attr is not None:
            check_shape("graph_attr", self.graph_attr, (len(self), "D"))
        if self.links is not None:
            check_shape("the network's edges", self.links, (2, "E"))
            check_sizes("the network", len(self), self.links.size(1))
            check_range("the network's edge_index", self.links, len(self))

    def collate(
        self, index: Tensor, sizes: tuple[int, int] | None = None, padded: bool = False
    ) -> GraphBatch:
        """Join the graphs at `index` into one batch, on their device.

        Given the `sizes` (nodes, edges) of the result, the host does not wait for the device.
        If `padded`, these are larger than needed, by one node at least.
        """
        if self.links is not None:
            return self._whole_network(index, self.links)
        num_nodes, num_edges = sizes or (None, None)
        nodes, node_graph, first_node = _ranges(self.node_ptr, index, num_nodes)
        edges, edge_graph, _ = _ranges(self.edge_ptr, index, num_edges)
        edge_index = self.edge_index[:, edges]
        real_nodes = first_node[-1:] if padded else None
        if real_nodes is not None:
            # Loops spread over the padding's nodes, since a hub would be slow.
            loops = torch.arange(len(edges), device=index.device) % (len(nodes) - real_nodes)
            edge_index = edge_index.where(edge_graph < len(index), loops)
        return GraphBatch(
            x=self.x.index_select(0, nodes),
            edge_index=edge_index + first_node[edge_graph],
            batch=node_graph,
            y=self.y[index],
            num_graphs=len(index),
            edge_attr=None if self.edge_attr is None else self.edge_attr[edges],
            env_id=None if self.env_id is None else self.env_id[index],
            real_nodes=None if real_nodes is None else real_nodes.int(),
            index=index,
            graph_attr=None if self.graph_attr is None else self.graph_attr[index],
        )

    def _whole_network(self, index: Tensor, links: Tensor) -> GraphBatch:
        y = torch.full_like(self.y, torch.nan if self.y.is_floating_point() else -1)
        y[index] = self.y[index]
        batch = links.new_zeros(len(y))
        return GraphBatch(self.x, links, batch, y, 1, None, self.env_id, index=index, per_node=True)


Built = tuple[Graphs, dict[str, Tensor]]  # the graphs, and the rows of each split


@dataclass(frozen=True)
class Dataset:
    graphs: Graphs
    splits: dict[str, Tensor]  # train, val, test and, under a shift, id_val and id_test
    num_classes: int
    source: str  # the route by which the graphs came, in words
    schema: Schema
    metric: str
    imbalanced: bool
    notes: tuple[str, ...] = ()  # what was decided in reading it

    @property
    def inputs(self) -> str:
        return self.schema.inputs

    @property
    def num_environments(self) -> int:
        env_id = self.graphs.env_id
        return 1 if env_id is None else max(1, int(env_id[self.splits["train"]].max()) + 1)


def network(x: Tensor, links: Tensor, y: Tensor | None = None) -> Graphs:
    """One network, whose nodes are the rows."""
    y = torch.zeros(len(x), dtype=torch.int64) if y is None else y
    node_ptr, links = torch.arange(len(x) + 1), links.long().contiguous()
    no_edges = links.new_empty(2, 0)
    return Graphs(x, no_edges, node_ptr, torch.zeros_like(node_ptr), y, links=links)


def undirected(links: Tensor, num_nodes: int) -> Tensor:
    """Every edge in both directions, once, sorted."""
    sources, targets = torch.cat([links, links.flip(0)], dim=1).long()
    pairs = (sources * num_nodes + targets).unique()
    return torch.stack([pairs // num_nodes, pairs % num_nodes])


def check_sizes(what: str, nodes: int, edges: int) -> None:
    if max(nodes, edges) > MAX_SIZE:
        size = f"{nodes} nodes" if nodes > MAX_SIZE else f"{edges} edges"
        raise ValueError(f"{what} has {size}, and moefast takes at most {MAX_SIZE}")


def offsets(sizes: Sequence[int] | Tensor) -> Tensor:
    return torch.nn.functional.pad(torch.as_tensor(sizes, dtype=torch.int64).cumsum(0), (1, 0))


def concatenate(parts: Sequence[Graphs]) -> Graphs:
    """Join collections, keeping the attributes that all of them have."""
    columns = [part.tensors() for part in parts]
    joined: dict[str, Any] = {}
    for name in set.intersection(*map(set, columns)):
        values = [column[name] for column in columns]
        if name.endswith("_ptr"):
            joined[name] = offsets(torch.cat([value.diff() for value in values]))
        else:
            joined[name] = torch.cat(values, dim=1 if name == "edge_index" else 0)
    if all(part.texts is not None for part in parts):
        joined["texts"] = [text for part in parts for text in part.texts or ()]
    return Graphs(**joined)


def _ranges(ptr: Tensor, index: Tensor, total: int | None) -> tuple[Tensor, Tensor, Tensor]:
    """The items of the chosen ranges, the range of each, and the ranges' new offsets.

    Items that fill up to `total` are copies of item 0, in a range of their own.
    """
    start = ptr[index]
    first = offsets(ptr[index + 1] - start)
    position = torch.arange(int(first[-1]) if total is None else total, device=ptr.device)
    owner = torch.searchsorted(first[1:], position, right=True)
    moved = torch.nn.functional.pad(start - first[:-1], (0, 1))
    return (position + moved[owner]).where(owner < len(index), 0), owner, first
