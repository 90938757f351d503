"""A trained run's predictions."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moefast.data.config import IN_MEMORY, DataConfig
from moefast.data.formats.records import Records
from moefast.data.schema import REVISION, Targets
from moefast.data.user.graph_columns import with_graph_columns
from moefast.data.user.network import with_features
from moefast.data.user.reports import warn_of_problems
from moefast.data.user.sources import Reader
from moefast.data.user.tables import MissingColumn
from moefast.runs.folder import split_rows
from moefast.runs.trained import TrainedRun

ROWS_AT_ONCE = 10_000  # of a text table of molecules


@dataclass(frozen=True)
class Predictions:
    """One entry for each input row. A row in `errors` has None, and NaN in the tensors."""

    labels: list[Any]  # a class or an amount; a list of them if there are several targets
    probabilities: Tensor | None  # [rows, classes or targets]; None in regression
    gate: Tensor  # [rows, K]
    errors: dict[int, str]


class Run:
    """The models of a run folder, each at its best `val`. `load_run` and `fit` return one."""

    def __init__(self, trained: TrainedRun) -> None:
        self._trained = trained
        self.folder, self.models = trained.folder, trained.models
        self.metric, self.scores = trained.metric, trained.scores
        self.classes = _output_names(trained.schema.targets)  # the columns of `probabilities`
        # In a multilabel task, the class that each of those columns is the probability of.
        self.positive_classes = _positive_classes(trained.schema.targets)
        self.experts = trained.experts  # the columns of `gate`; none for a method without one

    @cached_property
    def splits(self) -> dict[str, list[int]]:
        """The rows of each split, from 0 in the order of the data."""
        return split_rows(self.folder, self._trained.config.data)

    def predict(
        self,
        graphs: Any,
        *,
        edges: Any = None,
        encoding: str | None = None,
        decimal: str | None = None,
    ) -> Predictions:
        """The mean over the run's seeds, for whatever `fit` takes, or for a single molecule.

        A node task takes one graph, or a table of nodes and one of its `edges`.
        `encoding` and `decimal` say how a file is written, as the flags of those names do.
        """
        self._trained.models = self.models  # the caller may have chosen some of the seeds
        pieces = read_in_pieces(
            self._trained, graphs, ROWS_AT_ONCE, edges, encoding=encoding, decimal=decimal
        )
        parts = [predict(self._trained, records) for records in pieces]
        labels, errors = list[Any](), dict[int, str]()
        for part in parts:
            errors |= {len(labels) + row: cause for row, cause in part.errors.items()}
            labels += part.labels
        shares = [part.probabilities for part in parts if part.probabilities is not None]
        gate = torch.cat([part.gate for part in parts])
        return Predictions(labels, torch.cat(shares) if shares else None, gate, errors)


def load_run(folder: str | os.PathLike[str], device: str | torch.device = "cpu") -> Run:
    """Open a folder that `train` or `fit` wrote.

    Example:
        >>> from moefast import load_run, train
        >>> flags = "--dataset motif --preset small --num-graphs 60 --epochs 1 --out a-run"
        >>> status = train.main(flags.split())
        data: motif ...
        >>> load_run("a-run").classes
        ['house', 'cycle', 'crane']
    """
    return Run(TrainedRun(Path(folder).expanduser(), torch.device(device)))


def read_inputs(run: TrainedRun, source: Any, **options: Any) -> Records:
    return next(read_in_pieces(run, source, None, **options))


def read_in_pieces(
    run: TrainedRun, source: Any, size: int | None, edges: Any = None, **options: Any
) -> Iterator[Records]:
    """Read new graphs as the run's own were read, unless `options` of DataConfig say otherwise.

    The encoding and the decimal mark belong to a file, so the run's are not applied to another.
    """
    schema, own = run.schema, run.config.data
    if edges is not None and schema.level == "graph":
        raise ValueError("--edges is for node tasks, and the run predicts for graphs")
    config = DataConfig(data=IN_MEMORY, edges=IN_MEMORY, directed=own.directed, **options)
    config = replace(config, id_column=own.id_column)
    try:
        named = replace(config, smiles_column=config.smiles_column or own.smiles_column)
        first = next(pieces := Reader(named, schema.level).pieces(source, edges, size))
    except MissingColumn:
        if named == config:
            raise
        # This file calls its SMILES otherwise than the run's did.
        first = next(pieces := Reader(config, schema.level).pieces(source, edges, size))
    for note in first.notes:
        warnings.warn(note, stacklevel=2)
    if schema.revision < REVISION and not config.decimal:  # it took any point for a decimal one
        first = replace(first, typed=frozenset(first.columns))
    pieces = chain([with_features(first, schema.features, config.decimal)], pieces)
    return (with_graph_columns(each, schema.graph_columns, config.decimal) for each in pieces)


def predict(run: TrainedRun, records: Records) -> Predictions:
    graphs, errors = run.encoded(records)
    warn_of_problems(records, errors, "has no prediction")
    # A molecule is computed once, so that not even rounding tells its copies apart.
    first: dict[Any, int] = {}
    keys = range(len(graphs)) if run.schema.graph_columns else graphs.texts or range(len(graphs))
    source = {row: first.setdefault(key, row) for row, key in enumerate(keys) if row not in errors}
    distinct = torch.tensor(list(first.values()), dtype=torch.int64)

    targets, experts = run.schema.targets, len(run.experts)
    table = torch.zeros(len(graphs), targets.num_outputs + experts, dtype=torch.float64)
    for seed in run.models if first else ():
        parts = []
        for batch, out in run.outputs(seed, graphs, distinct):
            gate = batch.asked_rows(out.gate if experts else out.logits[:, :0]).cpu()
            parts.append(torch.cat([run.scorer.values(batch.asked_rows(out.logits)), gate], 1))
        table[distinct] += torch.cat(parts) / len(run.models)
    table = table[[source.get(row, row) for row in range(len(graphs))]]
    for row in (~table.isfinite().all(1)).nonzero().flatten().tolist():
        errors[row] = "the model's output is not finite"
    table[list(errors)] = torch.nan

    values, gate = table.split([targets.num_outputs, experts], dim=1)
    labels = predicted_labels(targets, values)
    labels = [None if row in errors else label for row, label in enumerate(labels)]
    probabilities = None if targets.task == "regression" else values
    return Predictions(labels, probabilities, gate, dict(sorted(errors.items())))


def predicted_labels(targets: Targets, values: Tensor) -> list[Any]:
    classes = [_typed(names) for names in targets.classes]
    if targets.task == "classification":
        return [classes[0][i] for i in values.argmax(1).tolist()]
    rows = values.tolist()
    if targets.task == "multilabel":
        rows = [[pair[p > 0.5] for pair, p in zip(classes, row, strict=True)] for row in rows]
    return rows if len(targets.names) > 1 else [row[0] for row in rows]


def prediction_rows(run: TrainedRun, pieces: Iterable[Records]) -> Iterator[Sequence[Any]]:
    """A header, and for each record its number, its own columns and the results."""
    done = 0
    for records in pieces:
        results = _result_columns(run, predict(run, records))
        columns: dict[str, Sequence[Any]] = {"row": range(done, done + len(records))}
        for name, cells in records.columns.items():
            while name in results or name in columns:
                name = f"input_{name}"
            columns[name] = cells
        columns |= results
        if not done:
            yield list(columns)
        yield from zip(*columns.values(), strict=True)
        done += len(records)


def _result_columns(run: TrainedRun, found: Predictions) -> dict[str, Sequence[Any]]:
    results: dict[str, Sequence[Any]] = {}
    if len(names := run.schema.targets.names) == 1:
        results["prediction"] = found.labels
    else:
        for i, name in enumerate(names):
            results[f"prediction_{name}"] = [row and row[i] for row in found.labels]
    if found.probabilities is not None:
        for i, name in enumerate(_output_names(run.schema.targets)):
            results[f"p_{name}"] = found.probabilities[:, i].tolist()
    for name, positive in zip(names, _positive_classes(run.schema.targets) or (), strict=False):
        results[f"p_{name}={positive}"] = results[f"p_{name}"]
    results |= {f"gate_{name}": found.gate[:, k].tolist() for k, name in enumerate(run.experts)}
    return results | {"error": [found.errors.get(row) for row in range(len(found.labels))]}


def _positive_classes(targets: Targets) -> list[Any] | None:
    return [_typed(pair)[1] for pair in targets.classes] if targets.task == "multilabel" else None


def _output_names(targets: Targets) -> list[Any]:
    """What a model's outputs stand for: classes, or else targets."""
    return _typed(targets.classes[0]) if targets.task == "classification" else targets.names


def _typed(names: list[str]) -> list[Any]:
    """Whole numbers as integers, so that they compare with the labels that were given."""
    return list(map(int, names)) if all(n.removeprefix("-").isdecimal() for n in names) else names
