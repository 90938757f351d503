"""What can be said of graphs, or of a network's nodes, without a model."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moefast.data.graphs import Graphs
from moefast.data.schema import Coding, Schema

FRAGMENT_BITS, FRAGMENT_RADIUS = 2048, 2
_PRIME = 2**31 - 1  # products of two residues fit in 64 bits


def _owners(ptr: Tensor) -> Tensor:
    return torch.repeat_interleave(ptr.diff())


def links_of(graphs: Graphs) -> Tensor:
    """All edges [2, E], between rows of `x`."""
    if graphs.links is not None:
        return graphs.links
    return graphs.edge_index + graphs.node_ptr[_owners(graphs.edge_ptr)]


def degrees(graphs: Graphs) -> Tensor:
    """Each node's incoming edges."""
    return links_of(graphs)[1].bincount(minlength=len(graphs.x))


def _means(values: Tensor, owner: Tensor, count: int) -> Tensor:
    totals = values.new_zeros(count, values.size(1)).index_add_(0, owner, values)
    return totals / owner.bincount(minlength=count).clamp(min=1)[:, None]


def _neighbours_means(values: Tensor, links: Tensor) -> Tensor:
    """A sparse product, since a row of features for each edge may not fit in memory."""
    weights = 1 / links[1].bincount()[links[1]]
    shape = (len(values),) * 2
    return torch.sparse_coo_tensor(links.flip(0), weights, shape, check_invariants=False) @ values


def shape_of(graphs: Graphs) -> dict[str, Tensor]:
    """Sizes and degrees by their names, each [rows]."""
    degree = degrees(graphs).float()
    if graphs.links is not None:
        around = _neighbours_means(degree[:, None], graphs.links)[:, 0]
        return {"degree": degree, "neighbours' degree": around}
    nodes, owner = graphs.node_ptr.diff().float(), _owners(graphs.node_ptr)
    return {
        "nodes": nodes,
        "mean degree": graphs.edge_ptr.diff() / nodes.clamp(min=1),
        "largest degree": torch.zeros_like(nodes).scatter_reduce(0, owner, degree, "amax"),
    }


def _feature_means(values: Tensor, ptr: Tensor, coding: Coding) -> Iterator[Tensor]:
    count, owner = len(ptr) - 1, _owners(ptr)
    if coding.width:  # any categories are one-hot beside the floats
        yield _means(values.float(), owner, count)
        return
    for column, vocabulary in zip(values.T, coding.vocabularies, strict=False):
        counts = (owner * len(vocabulary) + column).bincount(minlength=count * len(vocabulary))
        yield counts.view(count, len(vocabulary)) / ptr.diff().clamp(min=1)[:, None]


def features_of(graphs: Graphs, schema: Schema) -> Tensor:
    """[rows, F]: means of the nodes' and then the edges' features, and the columns for whole
    graphs. A category counts as a feature that is 0 or 1."""
    parts = list(_feature_means(graphs.x, graphs.node_ptr, schema.nodes))
    if graphs.edge_attr is not None:
        parts += _feature_means(graphs.edge_attr, graphs.edge_ptr, schema.edges)
    if graphs.graph_attr is not None:
        parts.append(graphs.graph_attr[:, : len(schema.graph_columns)])
    return torch.cat([torch.empty(len(graphs), 0), *parts], 1)


def _mixed(first: Tensor, second: Tensor) -> Tensor:
    """A hash of pairs. It is not linear, so that sums of hashes tell sets apart."""
    value = (first % _PRIME * 1_103_515_245 + second % _PRIME + 12_345) % _PRIME
    value = (value ^ (value >> 15)) * 1_597_334_677 % _PRIME
    return value ^ (value >> 13)


def _hashed(start: Tensor, values: Tensor | None) -> Tensor:
    for column in () if values is None or values.is_floating_point() else values.T:
        start = _mixed(start, column.long())
    return start


def fragments_of(graphs: Graphs) -> Tensor:
    """[graphs, FRAGMENT_BITS]: how often each neighbourhood of up to two hops occurs, by a hash
    of its degrees and categories. For molecules this is much like a Morgan fingerprint."""
    (source, target), owner = links_of(graphs), _owners(graphs.node_ptr)
    colours = [_hashed(degrees(graphs), graphs.x)]
    kinds = _hashed(torch.zeros_like(source), graphs.edge_attr)
    for _ in range(FRAGMENT_RADIUS):
        messages = _mixed(colours[-1][source], kinds)
        colours.append(_mixed(colours[-1], torch.zeros_like(owner).index_add_(0, target, messages)))
    cells = (owner * FRAGMENT_BITS + torch.stack(colours) % FRAGMENT_BITS).flatten()
    return cells.bincount(minlength=len(graphs) * FRAGMENT_BITS).view(-1, FRAGMENT_BITS).float()
