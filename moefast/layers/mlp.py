import torch
from torch import Tensor

from moefast.common.operands import Activation, Mlp, Rows
from moefast.layers.linear import Linear, add_bias, linear
from moefast.layers.norm import BatchNorm, batch_norm
from moefast.ops.tensors import on_cpu_kernels

MOST_DISTINCT = 48
FEWEST_ROWS = 256


def mlp(x: Rows, weights: Mlp, norm: BatchNorm | None = None) -> Tensor:
    """Linear, BatchNorm if there is a `norm`, ReLU and Linear."""
    if (
        norm is None
        and isinstance(x, Tensor)
        and x.size(2) == 1
        and not torch.compiler.is_compiling()
        and x.size(1) >= FEWEST_ROWS
        and on_cpu_kernels(x)  # elsewhere, counting would wait for the device
    ):
        values, order = x.detach()[..., 0].sort()
        rank = (values.diff(prepend=values[:, :1]) != 0).cumsum(1)
        if (distinct := int(rank.max()) + 1) <= MOST_DISTINCT:
            levels = values.new_zeros(len(x), distinct).scatter_(1, rank, values)
            level = torch.empty_like(rank).scatter_(1, order, rank)
            return _piecewise_linear(x, levels, level, weights)
    return second_layer(linear(x, weights.w1, weights.b1), Linear(weights.w2, weights.b2), norm)


def second_layer(
    hidden: Tensor, layer: Linear, norm: BatchNorm | None = None, first_bias: Tensor | None = None
) -> Tensor:
    """The rest of `mlp`, after its first product."""
    if norm is None:
        return linear(Activation(hidden, shift=first_bias), *layer)
    return linear(batch_norm(add_bias(hidden, first_bias), norm), *layer)


def _piecewise_linear(x: Tensor, levels: Tensor, level: Tensor, weights: Mlp) -> Tensor:
    """The MLP of one number that takes few values, as on featureless graphs under hard masks.

    Around each of the `levels` [K, U] the MLP is a line. Only those lines go through w2, and each
    row then picks its own, which gives the same values and gradients.
    """
    w1, b1, w2, b2 = weights
    slope = w1.mT  # [K, 1, H]
    offset = torch.zeros_like(slope) if b1 is None else b1[:, None]
    active = torch.addcmul(offset, levels[..., None], slope) > 0  # [K, U, H]
    lines = linear(torch.cat([slope * active, offset * active], dim=1), w2)  # [K, 2U, out]
    picked = x.new_zeros(*level.shape, levels.size(1)).scatter_(2, level[..., None], 1)
    return linear(torch.cat([picked * x, picked], dim=2), lines.mT, b2)
