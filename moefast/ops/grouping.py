"""The ops behind a plan: counting sorts on the CPU, and PyTorch's sorts elsewhere."""

from typing import TypedDict

import torch
from torch import Tensor

from moefast.common.checks import check_range
from moefast.ops import backend
from moefast.ops.kernel_op import Op


class _Plan(TypedDict):
    """The fields of `Adjacency`, and then those of `Membership`."""

    source: Tensor
    target: Tensor
    in_ptr: Tensor
    in_edge: Tensor
    out_ptr: Tensor
    out_edge: Tensor
    node_graph: Tensor
    node_ptr: Tensor
    edge_ptr: Tensor
    graph_edge: Tensor


class _Groups(TypedDict):
    ptr: Tensor
    order: Tensor


def _plan(
    kernels: str, edge_index: Tensor, batch: Tensor | None, nodes: int, graphs: int, check: bool
) -> _Plan:
    sizes = dict.fromkeys(plan_op.results, edge_index.size(1)) | {"node_graph": nodes}
    sizes |= {
        "in_ptr": nodes + 1,
        "out_ptr": nodes + 1,
        "node_ptr": graphs + 1,
        "edge_ptr": graphs + 1,
    }
    return {name: edge_index.new_empty(size, dtype=torch.int32) for name, size in sizes.items()}  # type: ignore[return-value]


def _build_plan(
    kernels: str,
    edge_index: Tensor,
    batch: Tensor | None,
    nodes: int,
    graphs: int,
    check: bool,
    out: dict[str, Tensor],
) -> None:
    if _sorted_natively(kernels, "plan", [edge_index, batch], out):
        return
    batch = edge_index.new_zeros(nodes) if batch is None else batch
    if check or edge_index.is_cpu:
        _check_indices(edge_index, batch, graphs)
    source, target = out["source"].copy_(edge_index[0]), out["target"].copy_(edge_index[1])
    node_graph = out["node_graph"].copy_(batch)
    bounds = torch.arange(max(nodes, graphs) + 1, dtype=torch.int32, device=batch.device)
    _group_by(target, bounds, out["in_ptr"], out["in_edge"])
    _group_by(source, bounds, out["out_ptr"], out["out_edge"])
    torch.searchsorted(node_graph, bounds[: graphs + 1], out_int32=True, out=out["node_ptr"])
    _group_by(node_graph[source], bounds, out["edge_ptr"], out["graph_edge"])


def plain_plan(edge_index: Tensor, batch: Tensor | None, nodes: int, graphs: int) -> _Plan:
    """Unchecked, and of PyTorch's own operators, for a program that runs without moefast."""

    def grouped(keys: Tensor, groups: int) -> tuple[Tensor, Tensor]:
        values, items = keys.sort(stable=True)
        bounds = torch.arange(groups + 1, dtype=torch.int32, device=keys.device)
        return torch.searchsorted(values, bounds, out_int32=True), items.int()

    source, target = edge_index.int()
    node_graph = source.new_zeros(nodes) if batch is None else batch.int()
    adjacency = source, target, *grouped(target, nodes), *grouped(source, nodes)
    members = node_graph, grouped(node_graph, graphs)[0], *grouped(node_graph[source], graphs)
    return dict(zip(plan_op.results, adjacency + members, strict=True))  # type: ignore[return-value]


def _group_rows(kernels: str, index: Tensor, groups: int) -> _Groups:
    ptr, order = (index.new_empty(size, dtype=torch.int32) for size in (groups + 1, index.size(0)))
    return {"ptr": ptr, "order": order}


def _build_groups(kernels: str, index: Tensor, groups: int, out: dict[str, Tensor]) -> None:
    if _sorted_natively(kernels, "group_rows", [index], out):
        return
    if index.is_cpu:
        check_range("index", index, groups)
    bounds = torch.arange(groups + 1, dtype=index.dtype, device=index.device)
    _group_by(index, bounds, ptr := out["ptr"], out["order"])
    torch._assert_async(ptr[-1] - ptr[0] == len(index))  # as a scatter would, without waiting


def _sorted_natively(
    kernels: str, name: str, indices: list[Tensor | None], out: dict[str, Tensor]
) -> bool:
    """False if there is no such kernel, or it refuses an index, which the checks then name."""
    if kernels not in backend.instruction_sets():
        return False
    inputs = [None if index is None else index.long().contiguous() for index in indices]
    try:
        backend.kernel_table(kernels)[name](*inputs, *out.values())
    except ValueError:
        return False
    return True


def _group_by(keys: Tensor, bounds: Tensor, ptr: Tensor, order: Tensor) -> None:
    """Write where each group starts, and the items in stable order of their keys."""
    values, items = keys.sort(stable=True)
    torch.searchsorted(values, bounds[: len(ptr)], out_int32=True, out=ptr)
    order.copy_(items)


def _check_indices(edge_index: Tensor, batch: Tensor, num_graphs: int) -> None:
    check_range("edge_index", edge_index, len(batch))
    check_range("batch", batch, num_graphs)
    if len(falls := (batch.diff() < 0).nonzero()):
        raise ValueError(f"batch must be sorted, but it falls at node {int(falls[0]) + 1}")
    graphs = batch[edge_index]
    if len(crossing := (graphs[0] != graphs[1]).nonzero()):
        edge = int(crossing[0])
        raise ValueError(
            f"edge {edge} joins two graphs, {int(graphs[0, edge])} and {int(graphs[1, edge])}"
        )


plan_op = Op(_plan, _build_plan)
group_rows_op = Op(_group_rows, _build_groups)
