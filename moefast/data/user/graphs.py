"""Records of PyG's graphs. Every attribute is read, or named as unread."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any

import torch
from torch import Tensor

from moefast.common.checks import check_finite
from moefast.data.formats.pyg import STRUCTURE, Collection
from moefast.data.formats.records import Records, StoredSplit, graph_records, named_columns
from moefast.data.formats.table import cell_text, listed
from moefast.data.graphs import Dataset, network
from moefast.data.user.given_splits import is_split_name, split_cells
from moefast.data.user.molecule_graphs import as_molecules, describes
from moefast.data.user.names import part_named

NOT_PER_GRAPH = (
    "y has a label for each node or edge, and moefast needs one for each graph, or a single graph "
    "with one for each node"
)


def collection_records(
    collection: Collection, level: str | None, molecules: bool | None = None
) -> Records:
    """By default the labels decide the `level`, and those of `from_smiles` are `molecules`."""
    nodes = level == "node" or (level is None and _has_node_labels(collection))
    records, unread = (_node_records if nodes else _graph_records)(collection)
    if not nodes and "smiles" in records.columns and molecules is not False:
        records = _molecule_records(records, unread, collection.chosen, bool(molecules))
    if collection.of_dataset.get("transform") is not None:
        unread["the dataset's transform"] = None
    splits = _splits_in(collection.of_dataset)
    if collection.of_dataset.get("_indices") is not None and not nodes:
        splits = _of_selection(splits, collection.of_dataset)
    splits |= _splits_in(unread) if collection.chosen is None else {}
    if names := [name for name in unread if not part_named(name) and name not in splits]:
        warnings.warn(
            f"the graphs' {listed(names)} are not read: moefast reads edge_index, y and the "
            f"features in {'x' if nodes else 'x and edge_attr'}",
            stacklevel=2,
        )
    return replace(records, stored_splits=splits)


def _molecule_records(
    records: Records, unread: dict[str, Any], chosen: list[int] | None, required: bool
) -> Records:
    """Other libraries' graphs have `smiles` too, but no `graph_attr`, and stay plain graphs."""
    if not required and "graph_attr" not in unread:
        return records
    try:
        records = as_molecules(records)
    except ValueError as error:
        if required:
            raise ValueError(f"the run reads molecules, and {error}: pass the SMILES") from error
        warnings.warn(f"{error}, so all are taken for plain graphs", stacklevel=2)
        return records
    if (rows := unread.get("graph_attr")) is not None:
        rows = rows if chosen is None else [rows[row] for row in chosen]
        if describes(rows, records.columns["smiles"]):
            del unread["graph_attr"]
    return records


def _of_selection(
    splits: dict[str, StoredSplit], dataset: Mapping[str, Any]
) -> dict[str, StoredSplit]:
    """For a dataset that was shuffled or indexed. A selection within one part has no split."""
    rows, selected = list(map(int, dataset["_indices"])), {}
    sizes = [len(ptr) - 1 for ptr in (dataset.get("slices") or {}).values()]
    for name, split in splits.items():
        cells = split_cells(split.read(), max(sizes, default=len(rows)))
        if len({cells[row] for row in rows}) > 1:
            selected[name] = StoredSplit([cells[row] for row in rows].copy)
    return selected


def _splits_in(attributes: Mapping[str, Any]) -> dict[str, StoredSplit]:
    """Such as train_idx and test_idx, a dict split_idx, or OGB's method."""
    found = {name: value for name, value in attributes.items() if value is not None}
    parts = {name: value for name, value in found.items() if part_named(name)}
    parts = {
        name: value for name, value in parts.items() if not isinstance(value, (int, float, str))
    }
    splits = {next(iter(parts)): StoredSplit(partial(dict, parts))} if parts else {}
    for name, value in found.items():
        if callable(value) and name == "get_idx_split":
            splits[name] = StoredSplit(value)
        elif is_split_name(name) and isinstance(value, (Mapping, list, Tensor)):
            splits[name] = StoredSplit(partial(found.get, name))
    return splits


def _has_node_labels(collection: Collection) -> bool:
    if len(collection.slices.get("edge_index", ())) != 2:
        return False
    y = collection.of_single_graph().get("y")
    if not (isinstance(y, list) or (isinstance(y, Tensor) and y.dim())):
        return False
    return len(y) == len(collection.graphs().x) > 1


def _graph_records(collection: Collection) -> tuple[Records, dict[str, Any]]:
    """Every attribute with one value for each graph becomes a column."""
    graphs = collection.graphs()
    graphs.validate_structure()
    columns, labels, unread = {}, {}, {}
    task, label_problem = None, ""
    for name in sorted(collection.data.keys() - STRUCTURE):
        rows = _rows_of(collection, name, len(graphs))
        widths = {len(row) for row in rows if row}
        if name == "y":
            sizes = graphs.node_ptr.diff().tolist()
            per_node = [len(row) for row in rows] == sizes and max(sizes) > 1
            if len(widths) > 1 or not rows or (per_node and len(rows) == 1):
                label_problem = NOT_PER_GRAPH
            elif per_node:
                cause = "y has as many values as each graph has nodes"
                warnings.warn(f"{cause}, and they are taken for the graph's targets", stacklevel=2)
            if len(widths) == 1:
                cells = [[cell_text(row[i]) if row else "" for row in rows] for i in range(*widths)]
                labels = named_columns("y", cells)
                whole = widths == {1} and all(type(v) is int for row in rows for v in row)
                task = "classification" if whole else None
        elif widths == {1}:
            columns[name] = [cell_text(row[0]) if row else "" for row in rows]
        else:
            unread[name] = collection.data[name]
    columns |= labels
    columns = dict(sorted(columns.items(), key=lambda pair: "y" if pair[0] in labels else pair[0]))
    if collection.chosen is not None:
        graphs = graphs.select(torch.tensor(collection.chosen, dtype=torch.int64))
        columns = {name: [cells[i] for i in collection.chosen] for name, cells in columns.items()}
    fields = {"label_columns": list(labels), "task": task, "label_problem": label_problem}
    return graph_records(graphs, None, columns=columns, **fields), unread


def _rows_of(collection: Collection, name: str, count: int) -> list[list[Any]]:
    """Each graph's values of an attribute; none at all if they are plainly not per graph."""
    values, ptr = collection.data[name], collection.slices.get(name)
    if isinstance(values, Tensor) and ptr is not None and len(ptr) == count + 1 and values.dim():
        if int(ptr[-1]) != len(values) or (name != "y" and values.numel() != count):
            return []
        values = values.to_dense().split(ptr.diff().tolist())
    elif not isinstance(values, list) or len(values) != count:
        return []
    rows = []
    for value in values:
        if hasattr(value, "reshape"):
            value = (value.to_dense() if isinstance(value, Tensor) else value).reshape(-1)
            if name != "y" and len(value) != 1:
                return []
            value = value.tolist()
        value = [] if value is None else value if isinstance(value, (list, tuple)) else [value]
        if not all(isinstance(each, (str, int, float, date)) for each in value):
            return []
        rows.append(list(value))
    return rows


def _node_records(collection: Collection) -> tuple[Records, dict[str, Any]]:
    """Every attribute with one value for each node becomes a column, and the masks `split`."""
    graph, unread = collection.graphs(), collection.of_single_graph()
    check_finite("x", graph.x)
    count, columns, fields = len(graph.x), {}, dict[str, Any]()
    masks = {name: unread[name] for name in unread if part_named(name) and name.endswith("_mask")}
    if "train_mask" in masks:
        columns["split"] = split_cells({name: unread.pop(name) for name in masks}, count)
    for name, value in list(unread.items()):
        if isinstance(value, Tensor) and value.dim() and len(value) == count:
            table = value.to_dense().reshape(count, -1).T.tolist()
        elif isinstance(value, list) and len(value) == count:
            table = [value]
        else:
            continue
        if name == "y":
            whole = all(type(v) is int for v in table[0])  # then a negative label is a blank
            cells = [["" if whole and v < 0 else cell_text(v) for v in each] for each in table]
            columns |= (labels := named_columns("y", cells))
            fields["label_columns"] = list(labels)
            fields["task"] = "classification" if whole and len(table) == 1 else None
        elif len(table) > 1 or name in columns or part_named(name):
            continue
        else:
            columns[name] = list(map(cell_text, table[0]))
        del unread[name]
    if graph.edge_attr is not None:
        unread["edge_attr"] = graph.edge_attr
    graphs = network(graph.x, graph.edge_index)
    return graph_records(graphs, None, columns=columns, unit="node", **fields), unread


def dataset_records(dataset: Dataset) -> Records:
    """Of what `load_dataset` returns, with its classes and splits as columns."""
    graphs, of_molecules = dataset.graphs, dataset.schema.inputs == "molecules"
    classes = dataset.schema.targets.classes[0]
    columns = {"label": [classes[label] for label in graphs.y.tolist()]}
    columns["split"] = split_cells(dataset.splits, len(graphs))
    graphs = replace(
        graphs, texts=graphs.texts if of_molecules else None, edge_gt=None, env_id=None
    )
    fields = {"label_columns": ["label"], "task": "classification", "molecules": of_molecules}
    unit = "graph" if graphs.links is None else "node"
    return graph_records(graphs, None, columns=columns, unit=unit, **fields)
