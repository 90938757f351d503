import torch
from torch import Tensor


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean of the valid rows of `values` [B, ...], or 0, without waiting for the device."""
    rows = valid.view(-1, *[1] * (values.dim() - 1))
    return values.where(rows, 0).sum(0) / valid.sum().clamp(min=1)


def mean_over_pairs(values: Tensor) -> Tensor:
    """The mean of [B, K, K] off the diagonal; 0 for a single expert."""
    experts = values.size(1)
    diagonal = torch.eye(experts, dtype=torch.bool, device=values.device)
    return values.masked_fill(diagonal, 0).sum((1, 2)) / max(experts * (experts - 1), 1)


def diversity_loss(corr: Tensor, valid: Tensor, margin: float, per_pair: bool) -> Tensor:
    """The mean over valid graphs of |corr| beyond `margin`, pair by pair or on the pairs' mean."""
    size = corr.abs()
    size = size.where(size >= 1e-6, size.detach())  # so that rounding cannot choose a sign
    if per_pair:
        return masked_mean(mean_over_pairs((size - margin).relu()), valid)
    return masked_mean((mean_over_pairs(size) - margin).relu(), valid)
