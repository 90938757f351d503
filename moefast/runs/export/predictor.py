"""What `predict` does with graphs, as one module of tensors in and tensors out."""

import torch
from torch import Tensor, nn

from moefast.data.graphs import GraphBatch
from moefast.data.schema import Coding
from moefast.runs.calibration import Calibration
from moefast.runs.trained import TrainedRun

Tensors = dict[str, Tensor]
NODE_NAMES, EDGE_NAMES = ("x", "node_categories"), ("edge_attr", "edge_categories")


def feature_inputs(coding: Coding, names: tuple[str, str]) -> dict[str, int | list[list[int]]]:
    """Each input's width or vocabularies. Only categories beside floats take the second name."""
    kinds = [kind for kind in (coding.width, coding.vocabularies) if kind]
    return dict(zip(names, kinds, strict=False))


class Predictor(nn.Module):
    """It never branches on a size or a value, so one trace serves all graphs."""

    def __init__(self, run: TrainedRun, calibration: Calibration | None) -> None:
        super().__init__()
        self.models, self.schema = nn.ModuleList(run.models.values()), run.schema
        self.scorer, self.calibration, self.has_gate = run.scorer, calibration, bool(run.experts)
        first = next(iter(run.models.values()))
        self.graph_channels = first.graph_channels
        self.edges = run.schema.edges if first.edge_channels is not None else Coding()

    def forward(
        self,
        x: Tensor,
        edge_index: Tensor,
        batch: Tensor | None = None,
        edge_attr: Tensor | None = None,
        graph_attr: Tensor | None = None,
        node_categories: Tensor | None = None,
        edge_categories: Tensor | None = None,
    ) -> Tensors:
        """A graph that `predict` would give no answer for has NaN."""
        x, wrong_nodes = _encoded(self.schema.nodes, x, node_categories)
        is_network = batch is None
        batch = edge_index.new_zeros(x.size(0)) if batch is None else batch
        count = 1 if is_network else _count_graphs(batch, graph_attr)
        _require((edge_index >= 0) & (edge_index < x.size(0)), "edge_index names no node of x")
        source, target = batch[edge_index]
        _require(source == target, "an edge joins two graphs")

        failed = ~_any_in(batch, torch.ones_like(wrong_nodes), count)
        failed = failed | _any_in(batch, wrong_nodes, count)
        if edge_attr is not None:
            edge_attr, wrong_edges = _encoded(self.edges, edge_attr, edge_categories)
            failed = failed | _any_in(source, wrong_edges, count)
        if graph_attr is not None:
            failed = failed | ~graph_attr.isfinite().all(1)
            graph_attr = graph_attr.nan_to_num(0, 0, 0)

        graphs = GraphBatch(x, edge_index, batch, batch, count, edge_attr, graph_attr=graph_attr)
        outs = [model(graphs) for model in self.models]
        name = "amounts" if self.scorer.task == "regression" else "probabilities"
        each = {name: [self.scorer.values(out.logits) for out in outs]}
        each |= {"gate": [out.gate.double() for out in outs]} if self.has_gate else {}
        means = {name: torch.stack(values).mean(0) for name, values in each.items()}
        if self.calibration:
            means["calibrated"] = self.calibration.probabilities(means[name], self.scorer.task)
        failed = (wrong_nodes if is_network else failed) | ~means[name].isfinite().all(1)
        return {name: mean.masked_fill(failed[:, None], torch.nan) for name, mean in means.items()}


def _encoded(coding: Coding, first: Tensor, second: Tensor | None) -> tuple[Tensor, Tensor]:
    """The model's input, and the rows with an unknown category or a value that is not finite."""
    if coding.channels is None:
        _require(first == 1, "the run was trained without node features, so x must be ones")
    floats = first if coding.width else first[:, :0].float()
    categories = (first if second is None else second) if coding.vocabularies else first[:, :0]
    values, unknown = coding.encode("row", floats.nan_to_num(0, 0, 0), categories)
    return first if values is None else values, unknown | ~floats.isfinite().all(1)


def _count_graphs(batch: Tensor, graph_attr: Tensor | None) -> int:
    _require(batch.diff(prepend=batch.new_zeros(1)) >= 0, "batch must be sorted, from 0")
    if graph_attr is not None:
        _require(batch[-1] + 1 == graph_attr.size(0), "graph_attr needs one row for each graph")
        return graph_attr.size(0)
    count = batch[-1].item() + 1
    torch._check(count >= 1)
    return count  # type: ignore[return-value]


def _any_in(graph: Tensor, flags: Tensor, count: int) -> Tensor:
    return graph.new_zeros(count).index_add(0, graph, flags.long()) > 0


def _require(holds: Tensor, message: str) -> None:
    torch._assert_async(holds.all(), message)
