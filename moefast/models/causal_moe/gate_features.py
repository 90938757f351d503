"""What the gate knows about each expert on each graph. Features are [K, B] until stacked."""

import torch
from torch import Tensor

NUM_FEATURES = {"outputs": 5, "full": 10}


def entropy(logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def divergence(logits: Tensor, other_logits: Tensor) -> Tensor:
    log_p = logits.log_softmax(-1)
    return (log_p.exp() * (log_p - other_logits.log_softmax(-1))).sum(-1)


def output_features(logits: Tensor, task: str = "classification") -> list[Tensor]:
    """Five features from the experts' outputs [K, B, C]; for several targets, their means."""
    if task == "classification":
        return _class_features(logits)
    if task == "multilabel":
        features = _class_features(torch.stack([torch.zeros_like(logits), logits], dim=-1))
    else:  # an amount has no confidence, so the gate sees its size and its place among the others
        offset = logits - logits.mean(0)
        spread = offset.square().mean(0).expand_as(logits)
        features = [logits, logits.abs(), offset, offset.abs(), -offset.square() - spread]
    return [feature.mean(-1) for feature in features]


def _class_features(logits: Tensor) -> list[Tensor]:
    """Confidence, margin, entropy, energy and agreement, from logits [K, ..., C]."""
    log_p = logits.log_softmax(-1)
    p = log_p.exp()
    first, second = p.topk(2).values.unbind(-1)
    # KL(p‖q) + KL(q‖p) = (p - q)·(log p - log q), which is 0 for an expert and itself.
    both_ways = ((p[:, None] - p) * (log_p[:, None] - log_p)).sum((1, -1))
    agreement = both_ways / (-2 * max(len(logits) - 1, 1))
    return [first, first - second, -(p * log_p).sum(-1), -logits.logsumexp(-1), agreement]


def stack(features: list[Tensor]) -> Tensor:  # [B, K, F]
    return torch.stack(features, dim=-1).transpose(0, 1)
