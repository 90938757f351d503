from torch import Tensor

from moefast.reference.random import dropout_keep


def activate(
    x: Tensor,  # [K, N, F]
    mean: Tensor | None,  # these four: [K, F]
    rstd: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    seed: Tensor | None,
    dropout: float,
    slope: Tensor | None = None,  # [K]
) -> Tensor:
    if mean is not None:
        x = x - mean[:, None]
    if rstd is not None:
        x = x * rstd[:, None]
    if gain is not None:
        x = x * gain[:, None]
    if shift is not None:
        x = x + shift[:, None]
    x = x.relu() if slope is None else x.where(x > 0, x * slope[:, None, None])
    if seed is not None and dropout:
        x = x.where(dropout_keep(seed, x.shape, dropout), 0) / (1 - dropout)
    return x
