"""Message passing and then a linear layer: the core of GIN, GCN and GraphSAGE."""

from torch import Tensor

from moefast.common.operands import Activation, MessageWeights, Rows
from moefast.layers.linear import Linear, add_bias, linear
from moefast.layers.mlp import second_layer
from moefast.layers.virtual_node import with_virtual_node
from moefast.ops.activate import activate
from moefast.ops.aggregate import pass_messages
from moefast.ops.gin_layer import Stages, gin_layer
from moefast.ops.plan import GraphPlan


def gather(
    x: Rows,
    plan: GraphPlan,
    messages: MessageWeights,
    layer: Linear,
    reduce: str = "sum",
    virtual: Tensor | None = None,
    second: Linear | None = None,
) -> Tensor:
    """`linear(receive(x + virtual))`, in whichever order is faster; then any ReLU and `second`."""
    weight: Tensor | None = layer.weight
    if first := projects_first(x, messages, layer.weight, reduce):
        virtual = None if virtual is None else linear(virtual, layer.weight)
        if isinstance(x, Tensor):
            x, weight = linear(x, layer.weight), None
    if reduce == "sum" and (first or messages.edge_attr is not None):
        stages = Stages(weight) if second is None else Stages(weight, layer.bias, *second)
        spread = for_each_expert(messages, len(layer.weight))
        if (out := gin_layer(x, plan, spread, stages, virtual)) is not None:
            return add_bias(out, layer.bias) if second is None else out
    if not first:
        out = linear(receive(with_virtual_node(x, virtual, plan), plan, messages, reduce), *layer)
        return out if second is None else second_layer(out, second)
    x = x if weight is None else linear(x, weight)
    out = receive(with_virtual_node(x, virtual, plan), plan, messages, reduce)
    if second is None:
        return add_bias(out, layer.bias)
    return second_layer(out, second, first_bias=layer.bias)


def projects_first(x: Rows, messages: MessageWeights, weight: Tensor, reduce: str = "sum") -> bool:
    """Whether a linear layer should go ahead of the sum over edges, with which it commutes."""
    if messages.edge_attr is not None or "max" in reduce:
        return False
    if isinstance(x, Activation):
        return True  # the sum would fill the zeros that the product skips
    _, outputs, inputs = weight.shape
    factors = [t for t in (messages.edge_weight, messages.self_weight) if t is not None]
    if any(t.requires_grad or len(t) > len(x) for t in factors):
        return 2 * inputs >= outputs  # the sum would need a gradient, or a pass for each expert
    return inputs > 2 * outputs


def receive(x: Rows, plan: GraphPlan, messages: MessageWeights, reduce: str = "sum") -> Tensor:
    """What each node receives. Whatever the experts share is summed only once."""
    x = activate(x)
    messages = for_each_expert(messages, len(x))
    if messages.edge_attr is not None:
        messages = messages._replace(edge_attr=messages.edge_attr.squeeze(0))
    return pass_messages(x.squeeze(0), plan, messages, reduce)


def for_each_expert(messages: MessageWeights, experts: int) -> MessageWeights:
    """Repeat the factors that the experts share, for at least this many experts."""
    edge, own = messages.edge_weight, messages.self_weight
    per_expert = edge, own, messages.edge_attr, messages.node_weight
    experts = max([experts, *[t.size(0) for t in per_expert if t is not None]])
    if edge is not None and len(edge) == 1 < experts:
        messages = messages._replace(edge_weight=edge.expand(experts, -1))
    if own is not None and len(own) == 1 < experts:
        messages = messages._replace(self_weight=own.expand(experts))
    return messages
