from typing import Any

import torch
from torch import Tensor

from moefast.common.checks import check_choice, check_shape
from moefast.ops.kernel_op import InputGradient, Op, register_gradient
from moefast.ops.plan import GraphPlan, check_plan, group_rows, membership
from moefast.ops.tensors import as_stored, cast, choose_kernels, empty, widen
from moefast.reference import pool as reference

REDUCTIONS = ("sum", "mean", "max")
# PyG's max counts the zero that its scatter starts from as a tie, which changes the gradient.
KERNEL_REDUCTIONS = (*REDUCTIONS, "scatter max")


def pool(x: Tensor, plan: GraphPlan, reduce: str = "mean") -> Tensor:
    """Reduce each graph's nodes: [K, N, F] -> [K, B, F], by "mean", "sum" or "max".

    A graph without nodes gives zeros. Nodes that tie for the maximum share its gradient.

    Example:
        >>> plan = moefast.GraphPlan(torch.tensor([[0], [1]]), 3, batch=torch.tensor([0, 0, 1]))
        >>> moefast.ops.pool(torch.ones(1, 3, 1), plan, "sum").flatten()
        tensor([2., 1.])
    """
    check_plan(plan)
    check_choice("reduce", reduce, REDUCTIONS)
    check_shape("x", x, ("K", plan.num_nodes, "F"))
    graphs = membership(plan)
    if kernels := choose_kernels(plan.device, x=x):
        out = _pool(kernels, as_stored(x, kernels), graphs.node_ptr, None, REDUCTIONS.index(reduce))
    else:
        out = reference.pool(widen(x), graphs.node_graph, plan.num_graphs, reduce)
    return cast(out, x.dtype)


def scatter_rows(x: Tensor, index: Tensor, groups: int, reduce: str) -> Tensor:
    """Reduce the rows of x [K, R, F] by `index` [R], which need not be sorted."""
    check_shape("x", x, ("K", "R", "F"))
    check_shape("index", index, (x.size(1),))
    if kernels := choose_kernels(index.device, x=x):
        rows = as_stored(x, kernels), *group_rows(index, groups)
        return cast(_pool(kernels, *rows, KERNEL_REDUCTIONS.index(reduce)), x.dtype)
    return cast(reference.pool(widen(x), index, groups, reduce), x.dtype)


def spread(x: Tensor, plan: GraphPlan) -> Tensor:
    """Hand each node its graph's row: [K, B, F] -> [K, N, F]."""
    return _Spread.apply(x, plan)


class _Spread(torch.autograd.Function):
    """Indexing, whose own gradient would be summed by atomics on a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, plan: GraphPlan) -> Tensor:
        ctx.plan = plan
        return x.index_select(1, membership(plan).node_graph)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return pool(grad, ctx.plan, "sum"), None


@Op
def _pool(kernels: str, x: Tensor, ptr: Tensor, order: Tensor | None, reduce: int) -> Tensor:
    return empty(x, x.size(0), ptr.size(0) - 1, x.size(2))


@Op
def _pool_backward(
    kernels: str,
    grad: Tensor,
    x: Tensor | None,
    out: Tensor | None,
    ptr: Tensor,
    order: Tensor | None,
    nodes: int,
    reduce: int,
) -> InputGradient:
    return {"x": empty(grad, grad.size(0), nodes, grad.size(2))}


def _keep_values_only_for_max(call: dict[str, Any]) -> dict[str, Any]:
    spared = {} if "max" in KERNEL_REDUCTIONS[call["reduce"]] else {"x": None, "out": None}
    return {"nodes": call["x"].size(1), **spared}


register_gradient(_pool, _pool_backward, revise=_keep_values_only_for_max)
