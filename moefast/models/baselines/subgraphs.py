"""Scoring a batch's edges, and cutting subgraphs by those scores."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from moefast.common.operands import Activation
from moefast.layers.norm import EPSILON
from moefast.models.baselines.erm import ERM, Output
from moefast.models.inputs import Inputs
from moefast.nn.linear import GroupedLinear, linear_parameter
from moefast.nn.norm import GroupedBatchNorm
from moefast.ops.group_norm import edge_instance_norm
from moefast.ops.linear import dense_linear
from moefast.ops.plan import GraphPlan, edge_counts, edge_graphs, edge_index_of, node_graphs
from moefast.ops.random import new_seeds

SCORER_DROPOUT = 0.5


class SubgraphMethod(ERM):
    levels = ("graph",)
    presets = {"hiv": {"lr": 1e-4, "weight_decay": 1e-4}}  # LECI's protocol


class EdgeLinear(nn.Module):
    """A linear layer on [h_source; h_target], applied to the nodes: [1, N, H] -> [E, out]."""

    def __init__(self, width: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        self.weight = linear_parameter(2 * width, 2, 1, out_channels, width)
        self.bias = linear_parameter(2 * width, out_channels) if bias else None

    def forward(self, h: Tensor, plan: GraphPlan) -> Tensor:
        sent, received = (dense_linear(h, weight).squeeze(0) for weight in self.weight)
        source, target = edge_index_of(plan)
        total = sent.index_select(0, source).add_(received.index_select(0, target))
        return total if self.bias is None else total + self.bias


class EdgeMLP(nn.Module):
    """GSAT's scorer, [1, N, H] -> [E], normalised over each graph's edges or over the batch's."""

    def __init__(self, width: int, batch_norm: bool = False) -> None:
        super().__init__()
        self.first = EdgeLinear(width, 4 * width, bias=False)
        self.layers = nn.ModuleList(
            [GroupedLinear(1, 4 * width, width), GroupedLinear(1, width, 1)]
        )
        widths = (4 * width, width) if batch_norm else ()
        self.norms = nn.ModuleList(GroupedBatchNorm(1, each, SCORER_DROPOUT) for each in widths)

    def forward(self, h: Tensor, plan: GraphPlan) -> Tensor:
        z, rate = self.first(h, plan), SCORER_DROPOUT * self.training
        for depth, layer in enumerate(self.layers):
            seed = new_seeds(1, plan.device)[0] if self.training else None
            if self.norms:
                hidden = self.norms[depth](z[None], seed)
            else:
                hidden = Activation(
                    edge_instance_norm(z, plan, EPSILON)[None], seed=seed, dropout=rate
                )
            z = layer(hidden).squeeze(0)
        return z.flatten()


def ranks_in_graphs(scores: Tensor, graph: Tensor) -> Tensor:
    """Each item's place among those of its graph, by falling score and from 0."""
    order = scores.detach().argsort(descending=True, stable=True)
    graphs, by_graph = graph[order].sort(stable=True)
    places = torch.arange(graph.size(0), device=graph.device) - torch.searchsorted(graphs, graphs)
    return torch.empty_like(order).scatter_(0, order[by_graph], places)


def top_share(scores: Tensor, plan: GraphPlan, share: float) -> Tensor:
    """Whether each edge is among the best `share` of its graph's, rounded up."""
    graph = edge_graphs(plan)
    counts = edge_counts(plan).cpu() if scores.is_mps else edge_counts(plan)  # for float64
    quota = (share * counts.double() - 1e-9).ceil().long().to(scores.device)
    return ranks_in_graphs(scores, graph) < quota[graph]


def touched_nodes(plan: GraphPlan, edges: Tensor) -> Tensor:
    touched = torch.zeros(plan.num_nodes, dtype=torch.bool, device=plan.device)
    return touched.index_fill_(0, edge_index_of(plan)[:, edges].flatten(), True)


def subgraph(inputs: Inputs, edges: Tensor, nodes: Tensor | None = None) -> Inputs:
    """The batch with only the `edges` [E] and `nodes` [N]: by default, those that they touch."""
    plan = inputs.plan
    nodes = touched_nodes(plan, edges) if nodes is None else nodes
    edge_index = (nodes.cumsum(0) - 1)[edge_index_of(plan)[:, edges]]
    graph = node_graphs(plan)[nodes]
    plan = GraphPlan(edge_index, graph.size(0), graph, plan.num_graphs, check=False)
    edge_attr = None if inputs.edge_attr is None else inputs.edge_attr[edges]
    return replace(inputs, x=inputs.x[nodes], edge_attr=edge_attr, plan=plan)


@dataclass(frozen=True)
class SplitOutput(Output):
    causal: Tensor  # [E], whether an edge is in the causal part
    scores: Tensor  # [E]
    encoded: Inputs  # the batch, with the nodes' embeddings as x
    part: Inputs  # its causal part


class SplitMethod(SubgraphMethod):
    """DIR's and CIGA's model: the best edges form a causal part, and the rest a spurious one."""

    def build(self) -> None:
        width = self.config.hidden_channels
        self.encoder = self.new_backbone(layers=max(self.config.num_layers - 1, 1), dropout=0.0)
        self.scorer = EdgeLinear(width, 1)
        kind = "gin" if self.config.backbone == "gin-virtual" else self.config.backbone
        self.last_layer = self.new_backbone(kind=kind, in_channels=width, layers=1)
        self.head = nn.Linear(width, self.num_classes)
        self.spurious_head = nn.Linear(width, self.num_classes)

    def forward(self, batch: Any) -> SplitOutput:
        h = (inputs := self.read(batch)).encoded(self.encoder)
        scores, encoded = self.scorer(h, inputs.plan)[:, 0], replace(inputs, x=h.squeeze(0))
        causal = top_share(scores, inputs.plan, self.config.keep_rate)
        part = subgraph(encoded, causal)
        z = self.embed(self.last_layer, part, scores[None, causal].sigmoid()).squeeze(0)
        return SplitOutput(self.head(z), z, inputs, causal, scores, encoded, part)

    def spurious_embedding(self, out: SplitOutput) -> Tensor:
        weights = (-out.scores[None, ~out.causal]).sigmoid()
        return self.embed(self.last_layer, subgraph(out.encoded, ~out.causal), weights).squeeze(0)
