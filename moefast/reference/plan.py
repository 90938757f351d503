import torch
from torch import Tensor


def _group_by(keys: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Where each group starts, and the items in stable order of their keys."""
    values, order = keys.sort(stable=True)
    bounds = torch.arange(groups + 1, dtype=keys.dtype, device=keys.device)
    return torch.searchsorted(values, bounds, out_int32=True), order.int()


def plan(edge_index: Tensor, batch: Tensor, num_graphs: int) -> tuple[Tensor, ...]:
    source, target, node_graph = (t.to(torch.int32, copy=True) for t in (*edge_index, batch))
    return (
        source,
        target,
        *_group_by(target, len(batch)),
        *_group_by(source, len(batch)),
        node_graph,
        _group_by(node_graph, num_graphs)[0],
        *_group_by(node_graph[source], num_graphs),
    )
