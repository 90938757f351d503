"""The causal-subgraph MoE (recipe `released`) as a good PyG user would write it.

It shares no code with moefast, so the tests also use it as a second opinion on the model.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import MessagePassing, global_mean_pool
from torch_geometric.utils import scatter

try:
    from entmax import entmax_bisect
except ImportError:
    entmax_bisect = None  # the gate is then a softmax, which only makes the peer faster

NAME = "PyG" if entmax_bisect else "PyG (softmax gate)"


class WeightedSum(MessagePassing):
    def forward(self, x, edge_index, edge_weight=None):
        return self.propagate(edge_index, x=x, edge_weight=edge_weight)

    def message(self, x_j, edge_weight):
        return x_j if edge_weight is None else edge_weight[:, None] * x_j


def mlp(in_channels, hidden_channels, out_channels):
    return nn.Sequential(
        nn.Linear(in_channels, hidden_channels),
        nn.ReLU(inplace=True),
        nn.Linear(hidden_channels, out_channels),
    )


class BondSum(MessagePassing):
    def __init__(self, categories, width):
        super().__init__()
        self.bonds = Fields(categories, width)

    def forward(self, x, edge_index, edge_weight, edge_attr):
        return self.propagate(edge_index, x=x, e=self.bonds(edge_attr), edge_weight=edge_weight)

    def message(self, x_j, e, edge_weight):
        messages = (x_j + e).relu_()
        return messages if edge_weight is None else edge_weight[:, None] * messages


class Fields(nn.ModuleList):
    """The sum of one embedding for each column, as in OGB's encoders."""

    def __init__(self, categories, width):
        super().__init__(nn.Embedding(size, width) for size in categories)
        for table in self:
            nn.init.xavier_uniform_(table.weight)

    def forward(self, x):
        total = self[0](x[:, 0])
        for column in range(1, len(self)):
            total += self[column](x[:, column])
        return total


class GINLayer(nn.Module):
    def __init__(self, in_channels, width, dropout, bonds):
        super().__init__()
        self.neighbours = BondSum(bonds, in_channels) if bonds else WeightedSum()
        self.eps = nn.Parameter(torch.zeros(()))
        self.mlp = mlp(in_channels, width, width)
        self.norm = nn.BatchNorm1d(width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x, edge_index, edge_weight, edge_attr):
        if edge_attr is None:
            x = (2 + self.eps) * x + self.neighbours(x, edge_index, edge_weight)
        else:
            x = (1 + self.eps) * x + self.neighbours(x, edge_index, edge_weight, edge_attr)
        return self.dropout(self.norm(self.mlp(x)).relu_())


class GIN(nn.Module):
    def __init__(self, in_channels, width, dropout, bonds):
        super().__init__()
        self.atoms = Fields(in_channels, width) if bonds else nn.Identity()
        widths = width if bonds else in_channels, width, width
        self.layers = nn.ModuleList(GINLayer(each, width, dropout, bonds) for each in widths)

    def forward(self, x, edge_index, edge_attr, edge_weight=None, nodes=None):
        x = self.atoms(x) if nodes is None else self.atoms(x) * nodes[:, None]
        for layer in self.layers:
            x = layer(x, edge_index, edge_weight, edge_attr)
        return x


def edge_masks(z, edge_index, scorers, noise=None):
    pairs = torch.cat([z.index_select(0, edge_index[0]), z.index_select(0, edge_index[1])], dim=1)
    logits = torch.stack([scorer(pairs).squeeze(1) for scorer in scorers])
    if noise is None:
        noise = -torch.empty_like(logits).exponential_().log()
    soft = torch.sigmoid((logits + noise) / 0.1)
    return (soft > 0.5).to(soft.dtype) + (soft - soft.detach())


def mask_stats(masks, edge_graph, num_graphs):
    keep_rate = scatter(masks.T, edge_graph, 0, num_graphs, "mean")
    centered = masks.T - keep_rate[edge_graph]
    covariance = scatter(
        centered[:, :, None] * centered[:, None], edge_graph, 0, num_graphs, "mean"
    )
    variance = covariance.diagonal(dim1=1, dim2=2)
    rstd = variance.clamp(min=1e-12).rsqrt() * (variance > 1e-12)
    return keep_rate, covariance * rstd[:, :, None] * rstd[:, None]


def log(p):
    return p.clamp(min=1e-12).log()


def kl(p, q):
    return (p * (log(p) - log(q))).sum(-1)


class Output(NamedTuple):
    logits: torch.Tensor
    expert_logits: torch.Tensor
    gate: torch.Tensor
    edge_mask: torch.Tensor
    edge_graph: torch.Tensor


class Loss(NamedTuple):
    total: torch.Tensor


class Trainable(nn.Module):
    """What moefast's training step calls."""

    phases = 1

    def training_loss(self, batch, phase=0):
        return self.loss(self(batch), batch.y)


class PlainCausalMoE(Trainable):
    def __init__(
        self, in_channels, num_classes, num_experts=8, width=300, dropout=0.5, edge_channels=None
    ):
        super().__init__()
        experts = range(num_experts)
        self.encoder = GIN(in_channels, width, dropout, edge_channels)
        self.scorers = nn.ModuleList(mlp(2 * width, width, 1) for _ in experts)
        self.experts = nn.ModuleList(
            GIN(in_channels, width, dropout, edge_channels) for _ in experts
        )
        self.heads = nn.ModuleList(mlp(width, width, num_classes) for _ in experts)
        self.gate_norm = nn.BatchNorm1d(5, affine=False)
        self.gate = mlp(5, 64, 1)

    def forward(self, batch, noise=None):
        x, edge_index, edge_attr = batch.x, batch.edge_index, batch.edge_attr
        masks = edge_masks(self.encoder(x, edge_index, edge_attr), edge_index, self.scorers, noise)
        ends = edge_index.flatten()
        kept = scatter(masks.detach().repeat(1, 2), ends, 1, len(x)) > 0
        kept |= scatter(torch.ones_like(ends), ends, 0, len(x)) == 0

        outputs = []
        for expert, head, mask, nodes in zip(self.experts, self.heads, masks, kept, strict=True):
            h = expert(x, edge_index, edge_attr, mask, nodes)
            outputs.append(head(global_mean_pool(h, batch.batch, batch.num_graphs)))
        logits = torch.stack(outputs, dim=1)  # [B, K, C]

        features = self.gate_features(logits.detach())
        scores = self.gate(self.gate_norm(features.flatten(0, 1))).view(logits.shape[:2])
        gate = entmax_bisect(scores, 1.38) if entmax_bisect else scores.softmax(1)
        mixed = (gate[..., None] * logits).sum(1)
        return Output(mixed, logits, gate, masks, batch.batch[edge_index[0]])

    @staticmethod
    def gate_features(logits):
        p = logits.softmax(-1)
        top = p.topk(2).values
        divergence = kl(p[:, :, None], p[:, None])
        others = max(logits.size(1) - 1, 1)
        columns = [
            top[..., 0],
            top[..., 0] - top[..., 1],
            -(p * log(p)).sum(-1),
            -logits.logsumexp(-1),
            -(divergence + divergence.mT).sum(-1) / (2 * others),
        ]
        return torch.stack(columns, dim=-1)

    def loss(self, out, y):
        graphs, experts = out.gate.shape
        p = out.gate
        errors = F.cross_entropy(
            out.expert_logits.mT, y[:, None].expand(-1, experts), reduction="none"
        )
        task = (p * errors).sum(1).mean()

        keep_rate, corr = mask_stats(out.edge_mask, out.edge_graph, graphs)
        edges = scatter(torch.ones_like(out.edge_graph), out.edge_graph, 0, graphs)
        misses = ((keep_rate - 0.55).square() * (edges > 0)[:, None]).sum(0) / (edges > 0).sum()
        keep = 5 * p.detach().mean(0) @ misses
        size = corr.abs() * (1 - torch.eye(experts, device=p.device))
        size = torch.where(size < 1e-6, size.detach(), size)
        excess = (size.sum((1, 2)) / max(experts * (experts - 1), 1) - 0.1).relu()
        diversity = 0.5 * (excess * (edges > 1)).sum() / (edges > 1).sum()

        uniform = torch.full_like(p[0], 1 / experts)
        gate = (
            kl(p, (-errors.detach() / 0.75).softmax(1)).mean()
            + 0.5 * kl(uniform, p.mean(0))
            - 0.1 * (p * log(p)).sum(1).mean()
            + 0.1 * kl(uniform, F.normalize(p**5, p=1, dim=1).mean(0))
        )
        return Loss(task + keep + diversity + 0.1 * gate)
