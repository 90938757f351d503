from torch import Tensor

from moefast.common.operands import Activation, MessageWeights, Mlp, Rows
from moefast.layers.linear import Linear
from moefast.layers.lookup import Lookup, gather_from_table
from moefast.layers.messages import gather, receive
from moefast.layers.mlp import mlp, second_layer
from moefast.layers.norm import BatchNorm
from moefast.layers.virtual_node import with_virtual_node
from moefast.ops.plan import GraphPlan


def gin(
    x: Rows | Lookup,
    plan: GraphPlan,
    messages: MessageWeights,
    weights: Mlp,
    norm: BatchNorm | None = None,
    virtual: Tensor | None = None,
    rectify_messages: bool = False,
) -> Tensor:
    """GIN, or with edge features GINE: `mlp(receive(x + virtual), weights, norm)`.

    Args:
        virtual: [K, 1 or B, F], each graph's virtual node.
        rectify_messages: whether messages pass a ReLU without edge features too.
    """
    if isinstance(x, Lookup):
        hidden = (
            None
            if rectify_messages or virtual is not None
            else gather_from_table(x, plan, messages, weights.w1)
        )
        if hidden is not None:
            return second_layer(hidden, Linear(weights.w2, weights.b2), norm, weights.b1)
        x = x.written()
    rectified = isinstance(x, Activation) and virtual is None
    if rectify_messages and messages.edge_attr is None and not rectified:
        assert messages.self_weight is not None
        x = with_virtual_node(x, virtual, plan)
        total = receive(x.relu(), plan, messages._replace(self_weight=None))
        return mlp(total + messages.self_weight[:, None, None] * x, weights, norm)
    if norm is None and isinstance(x, Tensor) and x.size(2) == 1:  # `mlp` has a shortcut for it
        return mlp(receive(with_virtual_node(x, virtual, plan), plan, messages), weights)
    first, second = Linear(weights.w1, weights.b1), Linear(weights.w2, weights.b2)
    if norm is None:
        return gather(x, plan, messages, first, "sum", virtual, second)
    return second_layer(gather(x, plan, messages, first, "sum", virtual), second, norm)
