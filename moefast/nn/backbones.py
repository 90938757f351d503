"""The encoders of the GOOD benchmark and of GraphMETRO, K at a time.

Each is called as `(x [N, F], plan, edge_attr, edge_weight [K, E])`, and returns [K, N, H]. Linear
layers ahead of a BatchNorm have no bias, since it would cancel. All stored state is [K, ...].
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call

from moefast.common.operands import Activation, MessageWeights, Mlp, Rows
from moefast.common.registry import Registry
from moefast.layers import virtual_node
from moefast.layers.gat import Gat, by_head, gat
from moefast.layers.gcn import degree_normalised, gcn
from moefast.layers.gin import gin
from moefast.layers.linear import Linear, linear
from moefast.layers.lookup import Lookup
from moefast.nn.gin import Features, edge_encoder_for, encoded_edges
from moefast.nn.linear import GroupedEmbedding, linear_parameter
from moefast.nn.mlp import NormedLayer
from moefast.nn.norm import GroupedBatchNorm
from moefast.ops.activate import activate
from moefast.ops.plan import GraphPlan, real_graphs, real_nodes, with_loop_weights, with_self_loops

GAT_HEADS = 2
INITIAL_SLOPE = 0.25  # PReLU's


class Shape(NamedTuple):
    experts: int
    in_channels: Features
    width: int
    layers: int
    dropout: float
    edge_channels: Features | None = None  # read by GIN alone
    rectified_gin: bool = False  # messages pass a ReLU, and epsilon is learned
    normalises: bool = True


class Backbone(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding, first = None, shape.in_channels
        if not isinstance(first, int):
            self.embedding, first = GroupedEmbedding(shape.experts, first, shape.width), shape.width
        self.widths = [first] + [shape.width] * (shape.layers - 1)  # of the layers' inputs

    def first_expert(self, *arguments: Any) -> Tensor:
        """The forward pass of expert 0 alone."""
        state = {name: value[:1] for name, value in self.state_dict(keep_vars=True).items()}
        return functional_call(self, state, arguments)

    def embedded(self, x: Tensor) -> Tensor:
        return x[None] if self.embedding is None else self.embedding(x[None])


def without_relu(h: Activation) -> Tensor:
    return activate(h, h.x.new_ones(len(h.x)))


class GINLayer(nn.Module):
    def __init__(self, shape: Shape, in_channels: int) -> None:
        super().__init__()
        experts, hidden = shape.experts, 2 * shape.width
        self.edge_encoder = edge_encoder_for(experts, shape.edge_channels, in_channels)
        self.eps = nn.Parameter(torch.zeros(experts)) if shape.rectified_gin else None
        self.weight = linear_parameter(in_channels, experts, hidden, in_channels)
        self.norm = GroupedBatchNorm(experts, hidden, 0.0, shape.normalises)
        self.second = NormedLayer(experts, hidden, shape.width, shape.dropout, shape.normalises)

    def forward(
        self,
        h: Rows | Lookup,
        plan: GraphPlan,
        edge_attr: Tensor | None,
        edge_weight: Tensor | None,
        virtual: Tensor | None,  # [K, 1 or B, F], added to its graph's nodes
    ) -> Activation:
        own = self.weight.new_ones(1) if self.eps is None else 1 + self.eps
        attr, kind = encoded_edges(self.edge_encoder, edge_attr)
        messages = MessageWeights(edge_weight, own, attr, None, kind)
        mlp = Mlp(self.weight, None, self.second.weight, None)
        norm = self.norm.for_batch(plan.num_nodes, real := real_nodes(plan))
        out = gin(h, plan, messages, mlp, norm, virtual, self.eps is not None)
        return self.second.norm(out, None, real)


class GIN(Backbone):
    def __init__(self, shape: Shape, has_virtual: bool = False) -> None:
        super().__init__(shape)
        experts, width = shape.experts, shape.width
        self.layers = nn.ModuleList(GINLayer(shape, each) for each in self.widths)
        self.virtual = self.virtual_mlp = None
        if has_virtual and shape.layers > 1:
            self.virtual = nn.Parameter(torch.randn(experts, 1, width))
        if has_virtual and shape.layers > 2:
            self.virtual_mlp = nn.Sequential(
                NormedLayer(experts, width, 2 * width, 0.0, shape.normalises),
                NormedLayer(experts, 2 * width, width, shape.dropout, shape.normalises),
            )

    def forward(
        self,
        x: Tensor,
        plan: GraphPlan,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        h: Any = x[None] if self.embedding is None else self.embedding.distinct(x)
        virtual: Tensor | None = self.virtual
        for depth, layer in enumerate(self.layers):
            if depth > 1 and self.virtual_mlp is not None and virtual is not None:
                first, second = cast(Any, self.virtual_mlp)
                mlp = Mlp(first.weight, None, second.weight, None)
                norm = first.norm.for_batch(plan.num_graphs, real := real_graphs(plan))
                virtual = virtual_node.updated(virtual, h, plan, mlp, norm)
                virtual = activate(second.norm(virtual, None, real))
            h = layer(h, plan, edge_attr, edge_weight, virtual if depth else None)
        return without_relu(h)


class VirtualGIN(GIN):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape, has_virtual=True)


class NormalisedGIN(GIN):
    """A hub's sum grows with the root of its degree, and so stays nearer to what training saw."""

    def forward(
        self,
        x: Tensor,
        plan: GraphPlan,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        edge_weight = degree_normalised(edge_weight, plan, next(self.parameters()).dtype)
        return super().forward(x, plan, edge_attr, edge_weight)


class GCN(Backbone):
    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        experts, width = shape.experts, shape.width
        self.weights = nn.ParameterList(_glorot(experts, width, each) for each in self.widths)
        self.norms = nn.ModuleList(
            GroupedBatchNorm(experts, width, shape.dropout, shape.normalises) for _ in self.widths
        )

    def forward(
        self,
        x: Tensor,
        plan: GraphPlan,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        h: Any = self.embedded(x)
        for depth, norm in enumerate(self.norms):
            h = norm(gcn(h, plan, Linear(self.weights[depth]), edge_weight), None, real_nodes(plan))
        return without_relu(h)


class GATLayer(nn.Module):
    """The mean of GAT's heads."""

    def __init__(self, experts: int, width: int) -> None:
        super().__init__()
        fans = (GAT_HEADS + 1) * width  # as if the heads were one layer
        self.weights = nn.ParameterList(
            _glorot(experts, width, width, fans=fans) for _ in range(GAT_HEADS)
        )
        self.scorer = _glorot(experts, 2, GAT_HEADS, width)  # for the sources, and for the targets

    def forward(self, h: Tensor, plan: GraphPlan, edge_weight: Tensor | None) -> Tensor:
        layer = Gat(torch.stack(list(self.weights), dim=1), self.scorer.transpose(1, 2))
        mask = None if edge_weight is None else with_loop_weights(edge_weight, plan)
        return gat(h, with_self_loops(plan), layer, mask)


class GAT(Backbone):
    """A linear layer and then the convolutions, each ahead of BatchNorm and PReLU."""

    def __init__(self, shape: Shape) -> None:
        super().__init__(shape)
        experts, width, layers = shape.experts, shape.width, range(shape.layers)
        self.first = linear_parameter(self.widths[0], experts, width, self.widths[0])
        self.convs = nn.ModuleList(GATLayer(experts, width) for _ in layers)
        self.norms = nn.ModuleList(
            GroupedBatchNorm(experts, width, shape.dropout, shape.normalises)
            for _ in range(shape.layers + 1)
        )
        self.slopes = nn.Parameter(torch.full((experts, shape.layers + 1), INITIAL_SLOPE))

    def forward(
        self,
        x: Tensor,
        plan: GraphPlan,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,
    ) -> Tensor:
        h = self.embedded(x)
        if len(h) == 1:  # as one wide layer, the shared input is read once
            h = by_head(linear(h, self.first.flatten(0, 1)[None]), len(self.first))
        else:
            h = linear(h, self.first)
        slopes, real = self.slopes.unbind(1), real_nodes(plan)
        h = activate(self.norms[0](h, None, real), slopes[0])
        for depth, conv in enumerate(self.convs, 1):
            h = activate(self.norms[depth](conv(h, plan, edge_weight), None, real), slopes[depth])
        return h


BACKBONES = Registry[Callable[[Shape], Backbone]](
    "backbone",
    {
        "gin": GIN,
        "gin-virtual": VirtualGIN,
        "gin-normalised": NormalisedGIN,
        "gcn": GCN,
        "gat": GAT,
    },
)


def _glorot(*shape: int, fans: int | None = None) -> nn.Parameter:
    bound = (6 / (fans or shape[-2] + shape[-1])) ** 0.5
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))
