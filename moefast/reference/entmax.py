import math
from typing import Any

import torch
from torch import Tensor


class _Entmax(torch.autograd.Function):
    """p_k = [(alpha - 1) s_k - threshold]_+ ^ (1 / (alpha - 1)), summing to 1.

    It bisects on t = log(max p) in place of the threshold, which cancels badly near alpha = 1.
    """

    @staticmethod
    def forward(ctx: Any, scores: Tensor, alpha: float) -> Tensor:
        a = max(alpha - 1, 1e-30)  # softmax is the limit
        top = scores.amax(-1, keepdim=True)
        excluded = top == -torch.inf
        scores = scores - top.masked_fill(excluded, 0)

        def probabilities(t: Tensor) -> Tensor:
            slope = (a * (-a * t).exp()).clamp(max=torch.finfo(t.dtype).max)
            return (t + (scores * slope).clamp(min=-1).log1p() / a).exp()

        t, step = torch.zeros_like(top), math.log(scores.size(-1))
        for _ in range(60):
            step /= 2
            enough = probabilities(t - step).sum(-1, keepdim=True) >= 1
            t = torch.where(enough, t - step, t)
        p = probabilities(t)
        p = p / p.sum(-1, keepdim=True).masked_fill(excluded, 1)
        ctx.save_for_backward(p)
        ctx.alpha = alpha
        return p

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (p,) = ctx.saved_tensors
        outside = p == 0
        r = (p.masked_fill(outside, 1) ** (2 - ctx.alpha)).masked_fill(outside, 0)
        grad = grad.masked_fill(outside, 0)
        total = r.sum(-1, keepdim=True)
        mean = (r * grad).sum(-1, keepdim=True) / total.masked_fill(total == 0, 1)
        return r * (grad - mean), None


def entmax(scores: Tensor, alpha: float) -> Tensor:
    return _Entmax.apply(scores, alpha)
