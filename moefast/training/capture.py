"""Training steps replayed as CUDA graphs, on batches padded to a few sizes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moefast.data.graphs import GraphBatch, Graphs

Losses = dict[str, Tensor]


def padded_size(size: int) -> int:
    """The next of four sizes to an octave that is larger than `size`; 0 stays 0."""
    step = 1 << max(size.bit_length() - 3, 4)
    return size and (size // step + 1) * step


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    chosen: Tensor  # the graph's input: the index of a batch
    names: list[str]
    losses: Tensor  # its output


class CapturedSteps:
    """Runs `step` on the graphs at an index, collation included.

    The first batch of a padded size runs eagerly, which compiles its kernels and creates the
    optimiser's state. The second is captured, and from then on that size is replayed.
    """

    def __init__(self, step: Callable[[GraphBatch], Losses], graphs: Graphs) -> None:
        self.step, self.graphs = step, graphs
        self.device = graphs.x.device
        self.stream = torch.cuda.Stream(self.device)
        self.stage: str | None = None
        self.captures: dict[tuple[int, int, int], _Capture | None] = {}

    def __call__(self, index: Tensor, sizes: tuple[int, int], stage: str = "") -> Losses:
        """`stage` names whatever changes the step's code, such as which weights train."""
        if sizes[0] < 2:  # BatchNorm takes another path, which a padded batch cannot see
            return self.step(self.graphs.collate(index, sizes))
        if stage != self.stage:
            # Graphs never run at once and keep nothing between replays, so they share memory.
            self.stage, self.captures, self.pool = stage, {}, torch.cuda.graph_pool_handle()
        sizes = padded_size(sizes[0]), padded_size(sizes[1])
        key = len(index), *sizes
        with torch.cuda.device(self.device):
            if key not in self.captures:
                self.captures[key] = None
                return self._warm_up(index, sizes)
            capture = self.captures[key] = self.captures[key] or self._capture(index, sizes)
            capture.chosen.copy_(index)
            capture.graph.replay()
        return dict(zip(capture.names, capture.losses.clone(), strict=True))

    def _warm_up(self, index: Tensor, sizes: tuple[int, int]) -> Losses:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            losses = self.step(self.graphs.collate(index, sizes, padded=True))
        torch.cuda.current_stream().wait_stream(self.stream)
        return losses

    def _capture(self, index: Tensor, sizes: tuple[int, int]) -> _Capture:
        graph, index = torch.cuda.CUDAGraph(), index.clone()
        with torch.cuda.graph(graph, pool=self.pool, stream=self.stream):
            losses = self.step(self.graphs.collate(index, sizes, padded=True))
            stacked = torch.stack(list(losses.values()))
        return _Capture(graph, index, list(losses), stacked)
