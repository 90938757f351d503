from typing import Any

from torch import Tensor

from moefast._checks import check_choice, check_shape
from moefast.ops._kernel_op import (
    REDUCTIONS,
    as_stored,
    choose_kernels,
    empty,
    kernel_op,
    register_gradient,
    widen,
)
from moefast.ops._plan import GraphPlan, check_plan
from moefast.reference import pool as reference


def pool(x: Tensor, plan: GraphPlan, reduce: str = "mean") -> Tensor:
    """Reduce each graph's nodes: [K, N, F] -> [K, B, F], by "mean", "sum" or "max".

    A graph without nodes gives zeros. Nodes that tie for the maximum share its gradient.
    """
    check_plan(plan)
    check_choice("reduce", reduce, REDUCTIONS)
    check_shape("x", x, ("K", plan.num_nodes, "F"))
    if kernels := choose_kernels(plan.device, x=x):
        out = _pool(kernels, as_stored(x, kernels), plan._node_ptr, REDUCTIONS.index(reduce))
    else:
        out = reference.pool(widen(x), plan._node_graph, plan.num_graphs, reduce)
    return out.to(x.dtype)


@kernel_op
def _pool(kernels: str, x: Tensor, node_ptr: Tensor, reduce: int) -> Tensor:
    return empty(x, x.size(0), node_ptr.size(0) - 1, x.size(2))


@kernel_op
def _pool_backward(
    kernels: str,
    grad: Tensor,
    x: Tensor | None,
    out: Tensor | None,
    node_ptr: Tensor,
    nodes: int,
    reduce: int,
) -> Tensor:
    return empty(grad, grad.size(0), nodes, grad.size(2))


def _keep(inputs: tuple[Any, ...], out: Tensor) -> tuple[Any, ...]:
    kernels, x, node_ptr, reduce = inputs
    values = (x, out) if REDUCTIONS[reduce] == "max" else (None, None)
    return kernels, *values, node_ptr, x.size(1), reduce


def _gradients(_: Any, grads: tuple[Tensor], kernels: str, *kept: Any) -> dict[int, Tensor]:
    return {1: _pool_backward(kernels, *grads, *kept)}


register_gradient(_pool, _gradients, _keep)
