import torch
from torch import Tensor


def moments(x: Tensor, count: Tensor | None) -> tuple[Tensor, Tensor]:
    """The mean and biased variance [K, F] of the first `count` rows of x [K, N, F]."""
    if count is None:
        variance, mean = torch.var_mean(x, dim=1, correction=0)
        return mean, variance
    real = (torch.arange(x.size(1), device=x.device) < count)[:, None]
    mean = x.where(real, 0).sum(1) / count
    return mean, (x - mean[:, None]).where(real, 0).square().sum(1) / count
