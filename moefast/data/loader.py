"""Batches collated on the device, with their sizes worked out on the host."""

from collections.abc import Iterator

import torch
from torch import Tensor

from moefast.data.graphs import GraphBatch, Graphs, check_sizes


class Loader:
    def __init__(self, graphs: Graphs, device: torch.device) -> None:
        self.sizes = torch.stack([graphs.node_ptr.diff(), graphs.edge_ptr.diff()], dim=1).cpu()
        self.graphs, self.device = graphs.to(device), device

    def check_batches(self, index: Tensor, size: int, repeats: bool) -> None:
        """Refuse a batch size at which some batch could exceed the kernels' limits."""
        largest = self.sizes[index].topk(1 if repeats else min(size, len(index)), dim=0).values
        nodes, edges = (largest.sum(0) * (min(size, len(index)) if repeats else 1)).tolist()
        check_sizes(f"the largest batch of {size} graphs", nodes, edges)

    def selections(self, index: Tensor, size: int) -> Iterator[tuple[Tensor, tuple[int, int]]]:
        """For each batch: its part of `index`, on the device, and its nodes and edges.

        A network is always one batch.
        """
        if not len(index):
            return
        size = size if self.graphs.links is None else len(index)
        parts = zip(index.to(self.device).split(size), self.sizes[index].split(size), strict=True)
        for part, sizes in parts:
            nodes, edges = sizes.sum(0).tolist()
            yield part, (nodes, edges)

    def batches(self, index: Tensor, size: int) -> Iterator[GraphBatch]:
        return (self.graphs.collate(*selection) for selection in self.selections(index, size))
