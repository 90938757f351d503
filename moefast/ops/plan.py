"""A batch's edges, sorted once for all the ops that follow."""

import copy
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from moefast.common.checks import check_index_type, check_shape
from moefast.common.operands import Adjacency
from moefast.ops import backend
from moefast.ops.grouping import group_rows_op, plain_plan, plan_op

MAX_SIZE = 2**31 - 2  # indices are int32

T = TypeVar("T")


class Membership(NamedTuple):
    """Which nodes and edges each graph of a batch has. All are int32."""

    node_graph: Tensor  # [N]
    node_ptr: Tensor  # [B + 1]
    edge_ptr: Tensor  # [B + 1], into graph_edge
    graph_edge: Tensor  # [E], the edges' numbers by graph


class GraphPlan:
    """The edges of a batch, grouped by target, by source and by graph.

    Args:
        edge_index: [2, E], row 0 the source, in any order. The plan keeps its own copy.
        num_nodes: N.
        batch: [N], each node's graph, sorted. By default there is one graph.
        num_graphs: B. By default `batch.max() + 1`, which waits for the device.
        check: whether to read the indices to validate them. Turn it off for data that was
            checked at load time, and no host synchronisation is needed. On the CPU the check
            is nearly free, and always runs.

    Example:
        >>> moefast.GraphPlan(torch.tensor([[0, 1], [1, 0]]), 3, batch=torch.tensor([0, 0, 1]))
        GraphPlan(num_nodes=3, num_edges=2, num_graphs=2)
    """

    _real_nodes: Tensor | None = None

    def __init__(
        self,
        edge_index: Tensor,
        num_nodes: int,
        batch: Tensor | None = None,
        num_graphs: int | None = None,
        check: bool = True,
    ) -> None:
        check_shape("edge_index", edge_index, (2, "E"))
        check_index_type("edge_index", edge_index)
        num_nodes = _size("num_nodes", num_nodes)
        _size("the number of edges", edge_index.size(1))
        if batch is not None:
            check_shape("batch", batch, (num_nodes,))
            check_index_type("batch", batch)
            if batch.device != edge_index.device:
                raise ValueError(
                    f"batch is on {batch.device}, but edge_index is on {edge_index.device}"
                )
        if num_graphs is None:
            num_graphs = 1 if batch is None else max(int(batch.max()) + 1, 0) if num_nodes else 0
        num_graphs = _size("num_graphs", num_graphs)

        self.num_nodes, self.num_edges, self.num_graphs = num_nodes, edge_index.size(1), num_graphs
        self.device, self._has_batch = edge_index.device, batch is not None
        self._derived: dict[Hashable, Any] = {}
        kernels = backend.kernels_for(edge_index) if edge_index.is_cpu else ""
        if torch.compiler.is_exporting() and backend.requested()[0] == "reference":
            found: Any = plain_plan(edge_index, batch, num_nodes, num_graphs)
        else:
            found = plan_op(kernels, edge_index, batch, num_nodes, num_graphs, check)
        self._adjacency = Adjacency(*[found[name] for name in Adjacency._fields])
        self._membership = Membership(*[found[name] for name in Membership._fields])

    def __repr__(self) -> str:
        return (
            f"GraphPlan(num_nodes={self.num_nodes}, num_edges={self.num_edges}, "
            f"num_graphs={self.num_graphs})"
        )


def check_plan(plan: object) -> None:
    if not isinstance(plan, GraphPlan):
        raise TypeError(
            f"plan must be a GraphPlan(edge_index, num_nodes), got {type(plan).__name__}"
        )


def adjacency(plan: GraphPlan) -> Adjacency:
    return plan._adjacency


def membership(plan: GraphPlan) -> Membership:
    return plan._membership


def set_real_nodes(plan: GraphPlan, count: Tensor | None) -> None:
    """Say that the nodes from `count` [1] on, which form the last graph, are padding."""
    plan._real_nodes = count


def real_nodes(plan: GraphPlan) -> Tensor | None:
    """Their number [1], if the plan is padded."""
    return plan._real_nodes


def real_graphs(plan: GraphPlan) -> Tensor | None:
    if (nodes := plan._real_nodes) is None:
        return None
    return derived(plan, "real graphs", lambda: torch.full_like(nodes, plan.num_graphs - 1))


def node_graphs(plan: GraphPlan) -> Tensor:  # [N]
    return plan._membership.node_graph


def given_batch(plan: GraphPlan) -> Tensor | None:
    """PyG's `batch`, if the plan was made with one."""
    return node_graphs(plan).long() if plan._has_batch else None


def derived(plan: GraphPlan, key: Hashable, make: Callable[[], T]) -> T:
    """`make()`, a function of the plan's edges alone, computed once for all layers."""
    if torch.compiler.is_compiling():
        return make()
    if key not in plan._derived:
        with torch.inference_mode(False):  # a later call may need it for a backward pass
            plan._derived[key] = make()
    return plan._derived[key]


def edge_index_of(plan: GraphPlan) -> Tensor:  # [2, E]
    return torch.stack([plan._adjacency.source, plan._adjacency.target]).long()


def flipped(plan: GraphPlan) -> GraphPlan:
    """The same edges, each turned round."""
    other = copy.copy(plan)
    other._derived = {}
    source, target, in_ptr, in_edge, out_ptr, out_edge = plan._adjacency
    other._adjacency = Adjacency(target, source, out_ptr, out_edge, in_ptr, in_edge)
    return other


def with_self_loops(plan: GraphPlan) -> GraphPlan:
    """In PyG's order: the edges that are no loops, then one loop at every node."""

    def make() -> GraphPlan:
        loops = torch.arange(plan.num_nodes, device=plan.device).expand(2, -1)
        if (real := plan._real_nodes) is None:
            others = edge_index_of(plan)[:, ~self_loops(plan)]
        else:  # the edges' number must not depend on them, so the old loops move to the padding
            spare = real + edge_ids(plan) % (plan.num_nodes - real)
            others = edge_index_of(plan).where(~self_loops(plan), spare)
        return GraphPlan(torch.cat([others, loops], dim=1), plan.num_nodes, check=False)

    return derived(plan, "self-loops", make)


def with_loop_weights(edge_weight: Tensor, plan: GraphPlan) -> Tensor:
    """Weights [K, E] in the order of `with_self_loops`, whose own loops weigh 1."""
    others = edge_weight[:, ~self_loops(plan)] if plan._real_nodes is None else edge_weight
    return torch.nn.functional.pad(others, (0, plan.num_nodes), value=1)


def edge_counts(plan: GraphPlan) -> Tensor:  # [B]
    return plan._membership.edge_ptr.diff()


def isolated_nodes(plan: GraphPlan) -> Tensor:  # [N]
    return (plan._adjacency.in_ptr.diff() == 0) & (plan._adjacency.out_ptr.diff() == 0)


def self_loops(plan: GraphPlan) -> Tensor:  # [E]
    return plan._adjacency.source == plan._adjacency.target


def edge_graphs(plan: GraphPlan) -> Tensor:  # [E]
    return plan._membership.node_graph[plan._adjacency.source]


def edge_ids(plan: GraphPlan) -> Tensor:  # [E]
    return torch.arange(plan.num_edges, dtype=torch.int32, device=plan.device)


def edge_positions(plan: GraphPlan) -> Tensor:
    """Each edge's position among the edges of its graph, which no other graph affects."""
    ids = edge_ids(plan)
    rank = torch.empty_like(ids).scatter_(0, plan._membership.graph_edge.long(), ids)
    return rank - plan._membership.edge_ptr[edge_graphs(plan)]


def reverse_edges(plan: GraphPlan) -> Tensor:
    """Each edge's partner in the other direction, or itself. Repeated edges pair up in order."""
    source, target = plan._adjacency.source.long(), plan._adjacency.target.long()
    keys, order = (source * plan.num_nodes + target).sort(stable=True)
    reverse_keys = (target * plan.num_nodes + source)[order]
    repeat = edge_ids(plan) - torch.searchsorted(keys, keys)
    position = torch.searchsorted(keys, reverse_keys) + repeat
    found = position < torch.searchsorted(keys, reverse_keys, right=True)
    partner = order[position.where(found, edge_ids(plan))]
    return torch.empty_like(order).scatter_(0, order, partner)


def _size(name: str, size: int) -> int:
    if not isinstance(size, (int, torch.SymInt)):
        try:
            size = operator.index(size)  # such as edge_index.max() + 1
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {type(size).__name__}") from None
    if torch.compiler.is_compiling():  # the size may depend on values, as after a boolean index
        torch._check(size <= MAX_SIZE)
    elif not 0 <= size <= MAX_SIZE:
        raise ValueError(f"{name} must be between 0 and {MAX_SIZE}, got {size}")
    return size


def group_rows(index: Tensor, groups: int) -> tuple[Tensor, Tensor]:
    """Where each group starts [groups + 1], and the rows in stable order of `index` [R]."""
    check_index_type("index", index)
    _size("the number of rows", index.size(0))
    kernels = backend.kernels_for(index) if index.is_cpu else ""
    found = group_rows_op(kernels, index, _size("the number of groups", groups))
    return found["ptr"], found["order"]
