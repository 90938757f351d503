from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from moefast.common.operands import Activation
from moefast.layers.norm import BatchNorm, batch_norm, with_dropout


class RunningMoments(nn.Module):
    """BatchNorm's statistics for [K, N, F]: the batch's in training, else the running ones."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, num_experts: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(num_experts, channels))
        self.register_buffer("running_var", torch.ones(num_experts, channels))
        self.momentum: float | None = 0.1  # None: a plain average
        self.averaged: Any = 0  # a tensor, under CUDA graphs

    def for_batch(
        self,
        rows: int,
        gain: Tensor | None = None,
        shift: Tensor | None = None,
        real_rows: Tensor | None = None,
    ) -> BatchNorm:
        """BatchNorm's weights for the next batch, which this counts."""
        batch_stats, momentum = self.training and rows > 1, self.momentum
        if momentum is None:
            self.averaged += batch_stats
            momentum = 1 / self.averaged if batch_stats else 0.0
        running = self.running_mean, self.running_var
        return BatchNorm(gain, shift, *running, batch_stats, momentum, real_rows=real_rows)


class GroupedBatchNorm(nn.Module):
    """K times BatchNorm, ReLU and dropout, left for the next op to compute.

    Unless it `normalises`, only BatchNorm's gain and shift apply.
    """

    def __init__(
        self, num_experts: int, channels: int, dropout: float, normalises: bool = True
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(num_experts, channels))
        self.bias = nn.Parameter(torch.zeros(num_experts, channels))
        self.moments = RunningMoments(num_experts, channels) if normalises else None
        self.dropout = dropout

    def for_batch(self, rows: int, real_rows: Tensor | None = None) -> BatchNorm:
        if self.moments is None:
            return BatchNorm(self.weight, self.bias)
        return self.moments.for_batch(rows, self.weight, self.bias, real_rows)

    def forward(
        self, x: Tensor, seed: Tensor | None = None, real_rows: Tensor | None = None
    ) -> Activation:
        h = batch_norm(x, self.for_batch(x.size(1), real_rows))
        return with_dropout(h, self.dropout, seed) if self.training else h


@contextmanager
def statistics_momentum(
    module: nn.Module, momentum: float | None
) -> Iterator[list[RunningMoments]]:
    """Set how `module`'s running statistics move: 0 freezes them, None restarts an average."""
    trackers = [m for m in module.modules() if isinstance(m, RunningMoments)]
    previous = [(tracker.momentum, tracker.averaged) for tracker in trackers]
    for tracker in trackers:
        tracker.momentum, tracker.averaged = momentum, 0
    try:
        yield list(trackers)
    finally:
        for tracker, state in zip(trackers, previous, strict=True):
            tracker.momentum, tracker.averaged = state


@contextmanager
def plain_batch_norms_averaging(module: nn.Module) -> Iterator[None]:
    """Restart the running statistics of PyTorch's own BatchNorms, as in users' backbones."""
    norms = {m: m.momentum for m in module.modules() if isinstance(m, _BatchNorm)}
    for norm in norms:
        norm.train().reset_running_stats()
        norm.momentum = None
    try:
        yield
    finally:
        for norm, momentum in norms.items():
            norm.momentum = momentum
