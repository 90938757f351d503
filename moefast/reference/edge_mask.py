from torch import Tensor


def edge_logits(
    projected: Tensor,  # [N, K, 2, M]: each half of w1 times z
    b1: Tensor,
    w2: Tensor,
    b2: Tensor,
    source: Tensor,
    target: Tensor,
) -> Tensor:
    ends = projected[:, :, 0].index_select(0, source) + projected[:, :, 1].index_select(0, target)
    return (((ends + b1).relu() * w2).sum(-1) + b2).T


def gumbel_sigmoid(logits: Tensor, noise: Tensor, tau: float, hard: bool) -> Tensor:
    score = (logits + noise) / tau
    soft = score.sigmoid()
    return (score > 0) + (soft - soft.detach()) if hard else soft
