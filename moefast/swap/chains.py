"""Swapped chains of layers, and dropout on its own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import MLP

from moefast.nn.pyg import layers
from moefast.nn.pyg.chain import Dropout, inner_steps, is_relu, run_steps
from moefast.nn.pyg.stock import (
    input_obstacle,
)
from moefast.swap.base import SINGLE, TOO_SMALL, Swapped

FEWEST_CHAIN_VALUES = 1 << 17  # below this, looking for the pattern costs more than it gains


class SwappedChain(Swapped):
    def _width(self) -> int:
        """That of the first layer, as a guess that is quick to make."""
        raise NotImplementedError

    def _steps(self, x: Any) -> list[Any] | None:
        """The layers, if this call is fused."""
        if (
            type(x) is Tensor
            and x.dim() == 2
            and not torch.compiler.is_compiling()
            and x.size(0) * max(x.size(1), self._width()) < FEWEST_CHAIN_VALUES
        ):
            self._fuses(x, TOO_SMALL)
            return None
        if not (obstacle := input_obstacle(x) or self._own_obstacle()):
            steps = inner_steps(self)
            if steps and getattr(steps[0], "inplace", False):
                obstacle = "it changes its input in place"
        return steps if self._fuses(x, obstacle) else None


class SwappedSequential(SwappedChain, nn.Sequential):
    def _width(self) -> int:
        return vars(next(iter(self._modules.values()), self)).get("out_features", 0)

    def forward(self, input: Any) -> Any:
        if (steps := self._steps(input)) is None:
            return super().forward(input)
        if steps and is_relu(steps[0]):
            input = input.clone()  # a ReLU keeps only its output, and so allows `x += chain(x)`
        return SINGLE.written(run_steps(SINGLE, steps, input))


class SwappedMLP(SwappedChain, MLP):
    channel_list: list[int]

    def _width(self) -> int:
        return self.channel_list[1]

    def _own_obstacle(self) -> str:
        return "its norm needs the batch" if self.supports_norm_batch else ""

    def forward(
        self, x: Any, batch: Any = None, batch_size: Any = None, return_emb: Any = None
    ) -> Any:
        if return_emb is not None:
            self._fuses(x, "it is asked for its embeddings")
        elif (steps := self._steps(x)) is not None:
            return SINGLE.written(run_steps(SINGLE, steps, x))
        return super().forward(x, batch, batch_size, return_emb)


class SwappedDropout(Swapped, nn.Dropout):
    def _own_obstacle(self) -> str:
        return "it changes its input in place" if self.inplace else ""

    def forward(self, input: Any) -> Any:
        if self.training and self.p:
            small = (
                type(input) is Tensor
                and not torch.compiler.is_compiling()
                and input.numel() < layers.FEWEST_DROPPED
            )
            if self._fuses(
                input, TOO_SMALL if small else input_obstacle(input) or self._own_obstacle()
            ):
                return run_steps(SINGLE, [Dropout(self.p)], input)
        return super().forward(input)
