from typing import NamedTuple

import torch
from torch import Tensor, nn

from moefast.nn.linear import linear_parameter
from moefast.ops import aggregate
from moefast.ops._activate import Activation
from moefast.ops._edge_mask import project, sample_edges, score_edges
from moefast.ops._plan import (
    GraphPlan,
    edge_ids,
    edge_positions,
    flipped,
    isolated_nodes,
    reverse_edges,
    self_loops,
)
from moefast.ops._random import edge_noise, new_seeds

NOISES = ("gumbel", "logistic")
EVAL_MASKS = ("sample", "expected", "threshold")


class Subgraphs(NamedTuple):
    edge_mask: Tensor  # [K, E]
    node_mask: Tensor  # [K, N], without gradient
    edge_logits: Tensor  # [K, E]


class EdgeMasker(nn.Module):
    """K experts that each score the edges with an MLP and draw a subgraph from the scores."""

    eval_seed: Tensor

    def __init__(
        self,
        num_experts: int,
        channels: int,
        tau: float = 0.1,
        noise: str = "gumbel",
        symmetric: bool = False,
        eval_mask: str = "sample",
        eval_samples: int = 1,
    ) -> None:
        super().__init__()
        self.tau, self.logistic, self.symmetric = tau, noise == "logistic", symmetric
        self.eval_mask, self.eval_samples = eval_mask, eval_samples
        # w1 is stored as its source half and its target half.
        self.w1 = linear_parameter(2 * channels, num_experts, 2, channels, channels)
        self.b1 = linear_parameter(2 * channels, num_experts, channels)
        self.w2 = linear_parameter(channels, num_experts, channels)
        self.b2 = linear_parameter(channels, num_experts)
        self.register_buffer("eval_seed", new_seeds(1, self.b2.device)[0].clone())

    def forward(self, z: Tensor | Activation, plan: GraphPlan) -> list[Subgraphs]:
        """One draw from nodes [1, N, H]; in evaluation with `sample`, `eval_samples` of them."""
        scorer = project(z, self.w1), plan, self.b1, self.w2, self.b2
        reverse = reverse_edges(plan) if self.symmetric else None
        if self.training and not self.symmetric and not self.logistic:
            mask, logits = sample_edges(*scorer, self.tau)
            masks = [mask]
        else:
            logits = score_edges(*scorer)
            if reverse is not None:
                logits = (logits + logits.index_select(1, reverse)) / 2
            masks = self._masks(logits, plan, reverse)
        dtype = self.b2.dtype
        return [
            Subgraphs(mask.to(dtype), node_mask(mask, plan, reverse).to(dtype), logits.to(dtype))
            for mask in masks
        ]

    def keep_probability(self, logits: Tensor) -> Tensor:
        # The cap keeps exp, and so the gradient, finite; the probability is 1 long before it.
        return logits.sigmoid() if self.logistic else -(-logits.clamp(max=20).exp()).expm1()

    def noise_keys(self, plan: GraphPlan, reverse: Tensor | None) -> tuple[Tensor, Tensor]:
        """A seed and each edge's row in the stream. In evaluation neither depends on the batch."""
        if self.training:
            seed, rows = new_seeds(1, plan.device)[0], edge_ids(plan)
        else:
            seed, rows = self.eval_seed, edge_positions(plan)
        return seed, rows if reverse is None else rows.minimum(rows[reverse])

    def _masks(self, logits: Tensor, plan: GraphPlan, reverse: Tensor | None) -> list[Tensor]:
        if not self.training and self.eval_mask != "sample":
            probability = self.keep_probability(logits)
            return [probability if self.eval_mask == "expected" else (probability > 0.5).to(logits)]
        seed, rows = self.noise_keys(plan, reverse)
        masks = []
        for sample in range(1 if self.training else self.eval_samples):
            score = logits + edge_noise(seed, rows, len(logits), sample, self.logistic)
            soft = (score / self.tau).sigmoid()
            masks.append((score > 0) + (soft - soft.detach()))
        return masks


@torch.no_grad()
def node_mask(edge_mask: Tensor, plan: GraphPlan, reverse: Tensor | None = None) -> Tensor:
    """The probability that some edge at a node is kept, [K, N]; 1 for a node without edges."""
    log_dropped = (-edge_mask).log1p().clamp(min=-100)
    # An outgoing edge is no second chance if it shares its draw with an incoming one.
    counted = self_loops(plan)
    if reverse is not None:
        counted = counted | (reverse != edge_ids(plan))
    ones = edge_mask.new_ones(plan.num_nodes, 1)
    all_dropped = aggregate(ones, plan, log_dropped)
    all_dropped += aggregate(ones, flipped(plan), log_dropped.masked_fill(counted, 0))
    return (-all_dropped[..., 0].expm1()).masked_fill(isolated_nodes(plan), 1)
