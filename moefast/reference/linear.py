from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x [1 or K, N, in], weight [K, out, in], bias [K, out] -> [K, N, out]."""
    out = x @ weight.mT
    return out if bias is None else out + bias[:, None]
