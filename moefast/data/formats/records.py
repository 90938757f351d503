"""Graphs as a user's file holds them: one for each row of a table, before labels and splits."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefast.data.formats.table import Table
from moefast.data.graphs import Graphs
from moefast.data.schema import Schema


class StoredSplit(NamedTuple):
    """A split that came with the data, outside its columns."""

    read: Callable[[], Any]  # gives the rows of each part by its name, or a value for each row
    certain: bool = True  # False: it lies beside the data, and may be another file's
    files: Collection[Path] = ()


@dataclass(frozen=True, kw_only=True)
class Records(Table):
    graphs: Graphs  # x and edge_attr hold the float features, and may have no columns
    node_categories: Tensor  # [V, C]
    edge_categories: Tensor  # [E, D]
    molecules: bool = False  # then graphs.texts holds canonical SMILES
    scaffolds: list[str] | None = None  # the molecules', if they were asked for
    label_columns: list[str] = field(default_factory=list)  # the labels, if the format names them
    task: str | None = None  # if the format tells it
    label_problem: str = ""  # why those labels cannot be trained on
    stored_splits: dict[str, StoredSplit] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.graphs)

    @property
    def inputs(self) -> str:
        return "molecules" if self.molecules else "graphs" if self.graphs.links is None else "nodes"

    def encoded(self, schema: Schema) -> tuple[Graphs, dict[int, str]]:
        """The graphs as a model takes them, and all rows that it cannot take."""
        if self.molecules != (schema.inputs == "molecules"):
            wanted = (
                "graphs with features"
                if self.molecules
                else "SMILES or an SDF file, or from_smiles's graphs"
            )
            raise ValueError(f"the run was trained on {schema.inputs}, and needs {wanted}")
        graphs, problems = self.graphs, dict(self.problems)
        x, unknown = schema.nodes.encode("node", graphs.x, self.node_categories)
        problems |= _flagged(unknown, graphs.node_ptr, "a node's category was not in training")
        edge_attr = graphs.edge_attr
        assert edge_attr is not None
        if schema.edges.channels is not None:
            edge_attr, unknown = schema.edges.encode("edge", edge_attr, self.edge_categories)
            problems |= _flagged(unknown, graphs.edge_ptr, "an edge's category was not in training")
        else:
            if edge_attr.numel() or self.edge_categories.numel():
                warnings.warn("edge_attr is not read: the run was trained without", stacklevel=2)
            edge_attr = None
        x = torch.ones(len(graphs.x), 1) if x is None else x
        return replace(graphs, x=x, edge_attr=edge_attr), problems


def graph_records(
    graphs: Graphs, categories: tuple[Tensor, Tensor] | None = None, **fields: Any
) -> Records:
    """Records of plain graphs, of which those without nodes or finite features are set aside.

    The nodes' and edges' `categories` are by default their features, if those are integers.
    """
    graphs.validate_structure()
    x, edge_attr = graphs.x, graphs.edge_attr
    edge_attr = torch.empty(graphs.edge_index.size(1), 0) if edge_attr is None else edge_attr
    node_categories, edge_categories = categories or (
        values[:, :0].long() if values.is_floating_point() else values for values in (x, edge_attr)
    )
    x, edge_attr = (v if v.is_floating_point() else v[:, :0].float() for v in (x, edge_attr))
    problems: dict[int, str] = {}
    for name, values, ptr in (("node", x, graphs.node_ptr), ("edge", edge_attr, graphs.edge_ptr)):
        problems |= _flagged(~values.isfinite().all(1), ptr, f"a {name} feature is NaN or infinite")
    if problems:
        x, edge_attr = x.nan_to_num(0, 0, 0), edge_attr.nan_to_num(0, 0, 0)
    empty = (graphs.node_ptr.diff() == 0).nonzero().flatten().tolist()
    problems |= dict.fromkeys(empty, "it has no nodes")
    if x.size(1) == 1 and not node_categories.size(1) and (x == 1).all():
        x = x[:, :0]  # the usual stand-in for no features
    fields = {"unit": "graph", "typed": frozenset(fields["columns"])} | fields
    fields["problems"] = problems
    return Records(
        graphs=replace(graphs, x=x, edge_attr=edge_attr),
        node_categories=node_categories,
        edge_categories=edge_categories,
        **fields,
    )


def named_columns(name: str, columns: list[list[str]]) -> dict[str, list[str]]:
    """One column takes the name, and several are numbered."""
    if len(columns) == 1:
        return {name: columns[0]}
    return {f"{name}_{i}": column for i, column in enumerate(columns)}


def _flagged(items: Tensor, ptr: Tensor, problem: str) -> dict[int, str]:
    rows = torch.searchsorted(ptr[1:].contiguous(), items.nonzero().flatten(), right=True)
    return dict.fromkeys(rows.unique().tolist(), problem)
