from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from moefast.common.operands import Activation, MessageWeights, Rows
from moefast.layers.gcn import degree_normalised
from moefast.layers.gin import gin
from moefast.layers.lookup import Lookup
from moefast.nn.linear import GroupedEmbedding, GroupedLinear, GroupedMLP
from moefast.nn.norm import GroupedBatchNorm
from moefast.ops.plan import GraphPlan, real_nodes
from moefast.ops.random import new_seeds

Features = int | Sequence[int]  # a number of float columns, or each categorical column's size


def edge_encoder_for(num_experts: int, channels: Features | None, width: int) -> nn.Module | None:
    if isinstance(channels, int):
        return GroupedLinear(num_experts, channels, width)
    return None if channels is None else GroupedEmbedding(num_experts, channels, width)


def encoded_edges(
    encoder: nn.Module | None, edge_attr: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The `edge_attr` and `edge_kind` of `MessageWeights`."""
    if encoder is None or edge_attr is None:
        return None, None
    if isinstance(encoder, GroupedEmbedding) and encoder.tabulates:
        return encoder.table(edge_attr)
    return encoder(edge_attr[None]), None


class GroupedGINConv(nn.Module):
    """K GIN convolutions; with edge features, GINE."""

    def __init__(
        self,
        num_experts: int,
        in_channels: int,
        out_channels: int,
        edge_channels: Features | None,
        self_weight: float,
    ) -> None:
        super().__init__()
        self.self_weight = self_weight
        self.eps = nn.Parameter(torch.zeros(num_experts))
        self.mlp = GroupedMLP(num_experts, in_channels, out_channels, out_channels)
        self.edge_encoder = edge_encoder_for(num_experts, edge_channels, in_channels)

    def forward(
        self,
        x: Rows | Lookup,  # [1 or K, N, F]
        plan: GraphPlan,
        edges: tuple[Tensor | None, Tensor | None],  # from `encoded_edges`
        edge_weight: Tensor | None = None,
        node_weight: Tensor | None = None,
    ) -> Tensor:
        edge_attr, kind = edges
        messages = MessageWeights(
            edge_weight, self.self_weight + self.eps, edge_attr, node_weight, kind
        )
        return gin(x, plan, messages, self.mlp.weights())


class GroupedGIN(nn.Module):
    """K GIN encoders, each layer followed by BatchNorm, ReLU and dropout."""

    normalise_sums = False  # for models that were pickled without it

    def __init__(
        self,
        num_experts: int,
        in_channels: Features,
        hidden_channels: int,
        num_layers: int,
        dropout: float,
        edge_channels: Features | None = None,
        self_weight: float = 1.0,
        shared_edge_encoder: bool = False,
        normalise_sums: bool = False,
    ) -> None:
        super().__init__()
        self.dropout, self.normalise_sums = dropout, normalise_sums
        self.embedding = None
        if not isinstance(in_channels, int):
            self.embedding = GroupedEmbedding(num_experts, in_channels, hidden_channels)
            in_channels = hidden_channels
        # A layer without an encoder of its own takes the one before. That needs equal widths.
        widths = [in_channels] + [hidden_channels] * (num_layers - 1)
        self.convs = nn.ModuleList()
        for layer, width in enumerate(widths):
            shares = shared_edge_encoder and layer > 0 and width == widths[layer - 1]
            own = None if shares else edge_channels
            self.convs.append(GroupedGINConv(num_experts, width, hidden_channels, own, self_weight))
        self.norms = nn.ModuleList(
            GroupedBatchNorm(num_experts, hidden_channels, dropout) for _ in range(num_layers)
        )

    def draw_seeds(self, device: torch.device) -> Tensor | None:
        """One dropout seed for each layer, or None if nothing is dropped."""
        return new_seeds(len(self.convs), device) if self.training and self.dropout else None

    def forward(
        self,
        x: Tensor,  # [N, F]
        plan: GraphPlan,
        edge_attr: Tensor | None = None,
        edge_weight: Tensor | None = None,  # [K, E]
        node_weight: Tensor | None = None,  # [K, N], on the input
        seeds: Tensor | None = None,
    ) -> Activation:
        seeds = self.draw_seeds(x.device) if seeds is None else seeds
        if self.normalise_sums:
            edge_weight = degree_normalised(edge_weight, plan, next(self.parameters()).dtype)
        h: Any = x[None] if self.embedding is None else self.embedding.distinct(x)
        for layer, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=True)):
            encoder = cast(GroupedGINConv, conv).edge_encoder
            if layer == 0 or encoder is not None:
                edges = encoded_edges(encoder, edge_attr)
            h = conv(h, plan, edges, edge_weight, node_weight if layer == 0 else None)
            h = norm(h, None if seeds is None else seeds[layer], real_nodes(plan))
        return h
