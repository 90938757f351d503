"""A vector [K, 1 or B, F] for each graph, which is added to its nodes and updated from them."""

from torch import Tensor

from moefast.common.operands import Activation, Mlp, Rows
from moefast.layers.mlp import mlp
from moefast.layers.norm import BatchNorm
from moefast.ops.activate import activate
from moefast.ops.plan import GraphPlan
from moefast.ops.pool import spread
from moefast.ops.readout import readout


def updated(
    virtual: Tensor, h: Activation, plan: GraphPlan, weights: Mlp, norm: BatchNorm
) -> Tensor:
    return mlp(virtual + readout(h, plan, "sum"), weights, norm)


def with_virtual_node(x: Rows, virtual: Tensor | None, plan: GraphPlan) -> Tensor:
    if virtual is None:
        return activate(x)
    is_shared = isinstance(rows := virtual.size(1), int) and rows == 1  # export's B is a symbol
    return activate(x) + (virtual if is_shared else spread(virtual, plan))
