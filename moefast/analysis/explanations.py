"""Chosen graphs' pictures and kept edges."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefast.analysis import subgraphs
from moefast.analysis.experts import observe
from moefast.common.checks import check_choice
from moefast.common.csv_output import write_csv
from moefast.common.storage import write_bytes
from moefast.data.formats import molecules
from moefast.data.formats.records import Records
from moefast.data.graphs import Dataset, Graphs
from moefast.data.user.names import naming_column
from moefast.runs.predictions import predicted_labels
from moefast.runs.trained import TrainedRun

DEFAULT_GRAPHS = 4
TIE = 1e-5  # the scores of symmetric edges differ by rounding
EDGE_COLUMNS = "graph expert gate source target keep_probability kept source_name target_name rank"


class Explanation(NamedTuple):
    row: int
    title: str
    picture: bytes | None
    edges: list[tuple[Any, ...]]  # of EDGE_COLUMNS; a name is an atom's symbol, or a word


class Explainer:
    """Explains the graphs in `rows`, or else the first few, by the experts of one seed."""

    def __init__(self, run: TrainedRun, seed: int | None, rows: Sequence[int] | None) -> None:
        if run.config.method != "causal-moe":
            raise ValueError(
                f"explain draws the subgraphs of causal-moe, and this run is of "
                f"{run.config.method}: see python -m moefast.shifts"
            )
        self.run, self.rows = run, rows
        self.seed = next(iter(run.models)) if seed is None else seed
        check_choice("seed", str(self.seed), list(map(str, run.models)))

    def explain_records(self, records: Records) -> list[Explanation]:
        graphs, errors = self.run.encoded(records)
        usable = [row for row in range(len(graphs)) if row not in errors]
        column = naming_column(records, self.run.config.data.id_column)
        return self._explain(graphs, usable, errors, records.columns[column] if column else None)

    def explain_split(self, dataset: Dataset, split: str) -> list[Explanation]:
        graphs, targets, notes = dataset.graphs, self.run.schema.targets, None
        used = torch.cat(list(dataset.splits.values())).tolist()
        errors = dict.fromkeys(set(range(len(graphs))) - set(used), "it was left out of the run")
        if targets.task == "classification":
            notes = [f"labelled {targets.classes[0][label]}" for label in graphs.y.tolist()]
        return self._explain(graphs, dataset.splits[split].tolist(), errors, notes)

    def _explain(
        self, graphs: Graphs, usual: list[int], errors: dict[int, str], notes: Sequence[str] | None
    ) -> list[Explanation]:
        """`notes` has a few words on each graph, for its title."""
        if not (rows := self.rows or usual[:DEFAULT_GRAPHS]):
            raise ValueError(f"no row can be explained; of row 0, {errors[0]}")
        for row in rows:
            if not 0 <= row < len(graphs):
                raise ValueError(f"--graphs {row}: the rows are 0 to {len(graphs) - 1}")
            if row in errors:
                raise ValueError(f"--graphs {row}: {errors[row]}")
        names = {row: f"row {row}, {notes[row]}" if notes else f"row {row}" for row in rows}
        return [_explain_graph(self.run, self.seed, graphs, row, names[row]) for row in names]


def write_explanations(out: Path, explained: list[Explanation]) -> list[str]:
    """Write edges.csv and the pictures, and return the pictures' names."""
    pictures = {f"graph-{each.row}.png": each.picture for each in explained if each.picture}
    for name, picture in pictures.items():
        write_bytes(out / name, picture)
    rows = (row for each in explained for row in each.edges)
    write_csv(out / "edges.csv", [EDGE_COLUMNS.split(), *rows])
    return list(pictures)


def _explain_graph(run: TrainedRun, seed: int, graphs: Graphs, row: int, name: str) -> Explanation:
    index = torch.tensor([row])
    seen, edge_ids = observe(run, seed, graphs, index), graphs.edges_of(index)[0]
    gate, edges = seen.gate[0].tolist(), list(map(tuple, graphs.edge_index[:, edge_ids].T.tolist()))
    values = run.scorer.values((seen.gate.T[..., None] * seen.outputs).sum(0))
    (label,) = predicted_labels(run.schema.targets, values)
    labels = label if isinstance(label, list) else [label]
    answer = ", ".join(f"{x:.4g}" if isinstance(x, float) else str(x) for x in labels)
    if run.scorer.task == "classification":
        answer += f" (p = {float(values.max()):.2f})"
    title = f"{_short(name)}: predicted {_short(answer)}"

    num_nodes = int(graphs.node_ptr[row + 1] - graphs.node_ptr[row])
    text = graphs.texts[row] if graphs.texts else None
    truth = None if graphs.edge_gt is None else graphs.edge_gt[edge_ids].bool().tolist()
    subject = subgraphs.Subject(title, num_nodes, edges, text, truth)
    picture, ranks = None, _ranks(seen.score, edges)
    if num_nodes <= subgraphs.MOST_NODES:
        picture = subgraphs.draw(subject, seen.keep.numpy(), ranks.numpy(), gate)
    else:
        message = f"graph {row} is not drawn: it has over {subgraphs.MOST_NODES} nodes"
        warnings.warn(message, stacklevel=2)
    names = _node_names(text) or [""] * num_nodes
    rows = [
        (row, k, gate[k], u, v, p, int(p > 0.5), names[u], names[v], rank)
        for k, keep in enumerate(seen.keep.tolist())
        for (u, v), p, rank in zip(edges, keep, ranks[k].tolist(), strict=True)
    ]
    return Explanation(row, title, picture, rows)


def _ranks(scores: Tensor, edges: list[tuple[int, int]]) -> Tensor:
    """Each edge's place among an expert's undirected edges, from 1. Ties share the better one."""
    distinct = list({frozenset(ends): edge for edge, ends in enumerate(edges)}.values())
    rising = scores[:, distinct].sort().values
    return 1 + len(distinct) - torch.searchsorted(rising, scores + TIE, right=True)


def _node_names(text: str | list[str] | None) -> Sequence[str] | None:
    if isinstance(text, str):
        return [atom.GetSymbol() for atom in molecules.parse(text, check_valence=False).GetAtoms()]
    return text


def _short(text: str, most: int = 60) -> str:
    text = " ".join(text.split())
    return text if len(text) <= most else text[: most - 1] + "…"
