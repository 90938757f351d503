"""Swapped aggregation and entmax modules."""

from typing import Any

from torch import Tensor
from torch_geometric.nn import Aggregation

from moefast.nn import functional
from moefast.nn.pyg.stock import (
    REDUCTIONS,
    input_obstacle,
)
from moefast.ops import entmax
from moefast.swap.base import TOO_SMALL, Swapped

FEWEST_BISECTIONS = 24  # fewer leave the package's answer short of float32's precision


class SwappedAggregation(Swapped, Aggregation):
    @property
    def _reduce(self) -> str:
        return next(name for base, name in REDUCTIONS.items() if issubclass(self._stock_type, base))

    def forward(
        self, x: Any, index: Any = None, ptr: Any = None, dim_size: Any = None, dim: int = -2
    ) -> Tensor:
        reduce = self._reduce
        if functional.too_small_to_scatter(x, dim, reduce):
            obstacle = TOO_SMALL
        elif index is None or (ptr is not None and self._deterministic):
            obstacle = "it reduces by ptr"
        else:
            obstacle = functional.scatter_obstacle(x, index, dim)
        if not self._fuses(x, obstacle):
            return self._stock_type.forward(self, x, index, ptr, dim_size, dim)  # type: ignore[attr-defined]
        return functional.scatter(x, index, dim_size, reduce, dim)


class SwappedEntmax(Swapped):
    """For the entmax package's modules, of which only `EntmaxBisect` has its own alpha."""

    alpha: Any
    dim: int

    def _own_obstacle(self) -> str:
        if not isinstance(self.alpha, (int, float)) or self.alpha < 1:
            return "alpha is a tensor, or below 1"
        if (getattr(self, "n_iter", None) or FEWEST_BISECTIONS) < FEWEST_BISECTIONS:
            return "n_iter stops it early"
        return ""

    def forward(self, X: Any) -> Tensor:
        if self._fuses(X, input_obstacle(X, matrix=False) or self._own_obstacle()):
            return entmax(X, self.alpha, self.dim)
        return super().forward(X)


class SwappedEntmax15(SwappedEntmax):
    alpha = 1.5


class SwappedSparsemax(SwappedEntmax):
    alpha = 2.0
