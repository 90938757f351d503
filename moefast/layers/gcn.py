import torch
from torch import Tensor

from moefast.common.operands import MessageWeights, Rows
from moefast.layers.linear import Linear
from moefast.layers.messages import gather
from moefast.ops.plan import GraphPlan, adjacency, derived, with_loop_weights, with_self_loops


def gcn(x: Rows, plan: GraphPlan, layer: Linear, edge_mask: Tensor | None = None) -> Tensor:
    """With self-loops and symmetric normalisation, which `edge_mask` [K, E] does not change."""
    looped = with_self_loops(plan)
    mask = None if edge_mask is None else with_loop_weights(edge_mask, plan)
    factors = degree_normalised(mask, looped, layer.weight.dtype)
    return gather(x, looped, MessageWeights(factors), layer)


def degree_normalised(edge_weight: Tensor | None, plan: GraphPlan, dtype: torch.dtype) -> Tensor:
    """Weights [1 or K, E] over the root of both ends' in-degrees, each taken as at least 1."""

    def factors() -> Tensor:
        graph = adjacency(plan)
        scale = graph.in_ptr.diff().clamp(min=1).to(dtype).rsqrt()
        return (scale[graph.source] * scale[graph.target])[None]

    found = derived(plan, ("degree factors", dtype), factors)
    return found if edge_weight is None else found * edge_weight
