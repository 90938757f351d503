"""The run that users get, and the reading of new graphs for it."""

import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moefast.common.checks import check_choice
from moefast.data.config import IN_MEMORY, DataConfig
from moefast.data.formats.records import Records
from moefast.data.schema import REVISION
from moefast.data.user.arguments import with_labels
from moefast.data.user.graph_columns import with_graph_columns
from moefast.data.user.network import with_features
from moefast.data.user.sources import Reader
from moefast.data.user.tables import MissingColumn
from moefast.runs.config import normalised
from moefast.runs.evaluation import Evaluation, evaluate_records, evaluate_split
from moefast.runs.folder import split_rows
from moefast.runs.predictions import Predictions, output_names, positive_classes
from moefast.runs.trained import TrainedRun
from moefast.runs.trust import Trust

ROWS_AT_ONCE = 10_000  # of a text table of molecules
EVALUATION_OPTIONS = ("target", "missing", "edges", "smiles_column", "encoding", "decimal")


class Run:
    """The models of a run folder, each at its best `val`. `load_run` and `fit` return one."""

    def __init__(self, trained: TrainedRun) -> None:
        self._trained, self._trust = trained, Trust(trained)
        self.folder, self.models = trained.folder, trained.models
        self.metric, self.scores = trained.metric, trained.scores
        self.classes = output_names(trained.schema.targets)  # the columns of `probabilities`
        # In a multilabel task, the class that each of those columns is the probability of.
        self.positive_classes = positive_classes(trained.schema.targets)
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
        coverage: float | None = None,
        embeddings: bool = False,
    ) -> Predictions:
        """The mean over the run's seeds, for whatever `fit` takes, or for a single molecule.

        A node task takes one graph, or a table of nodes and one of its `edges`.
        `encoding` and `decimal` say how a file is written, as the flags of those names do.
        `coverage` is the share of amounts that the `intervals` should hold, by default 0.9.
        With `embeddings`, the result has each row's vector too.

        Example:
            >>> from torch_geometric.data import Data
            >>> edges = torch.tensor([[0, 1], [1, 0]])
            >>> graphs = [Data(torch.randn(2, 4), edges, y=i % 2) for i in range(40)]
            >>> run = moefast.fit(graphs, method="erm", split="random", epochs=1, hidden_channels=8)
            data: ...
            >>> far = Data(torch.randn(2, 4) + 9, edges)
            >>> found = run.predict([graphs[0], far], embeddings=True)
            >>> bool(found.novel[1]), found.embeddings.shape
            (True, torch.Size([2, 8]))
        """
        self._follow_models()
        pieces = read_in_pieces(
            self._trained, graphs, ROWS_AT_ONCE, edges, encoding=encoding, decimal=decimal
        )
        parts = [self._trust.predict(records, coverage, embeddings) for records in pieces]
        return Predictions.joined(parts)

    def evaluate(
        self,
        graphs: Any = None,
        y: Sequence[Any] | Tensor | str | None = None,
        *,
        split: str | None = None,
        **options: Any,
    ) -> Evaluation:
        """Score what `predict` gives for labelled graphs, or else for a `split` of the run's own.

        `y` is as in `fit`. The `options` say how to read the graphs: `target`, `missing`, `edges`,
        `smiles_column`, `encoding` and `decimal`, as the flags of those names do.

        Example:
            >>> from torch_geometric.data import Data
            >>> edges = torch.tensor([[0, 1], [1, 0]])
            >>> graphs = [Data(torch.randn(2, 4), edges, y=i % 2) for i in range(40)]
            >>> run = moefast.fit(graphs, split="random", epochs=1, hidden_channels=8)
            data: ...
            >>> value, low, high = run.evaluate(graphs).scores["roc_auc"]
            >>> low < value < high
            True
        """
        self._follow_models()
        return evaluate(self._trained, graphs, y, split, options)

    def export(self, path: str | os.PathLike[str] | None = None) -> Path:
        """Write `predict` as a torch.export program, by default to model.pt2 in the folder."""
        from moefast.runs.export.program import export_run  # torch.export is slow to import

        self._follow_models()
        labels = {name: getattr(self, name) for name in ("classes", "positive_classes", "experts")}
        return export_run(self._trust, None if path is None else Path(path).expanduser(), labels)

    def _follow_models(self) -> None:
        self._trained.models = self.models  # the caller may have chosen some of the seeds
        if self._trust.models != self.models:
            self._trust = Trust(self._trained)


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


def evaluate(
    run: TrainedRun, source: Any, y: Any, split: str | None, options: dict[str, Any]
) -> Evaluation:
    for name in options:
        check_choice("an option of evaluate", name, EVALUATION_OPTIONS)
    if isinstance(y, str):
        options, y = options | {"target": y}, None
    options = {name: value for name, value in options.items() if value is not None}
    if source is None:
        if options or y is not None:
            flag = "--" + next(iter(options)).replace("_", "-") if options else "y"
            raise ValueError(f"{flag} describes new graphs, and none were given")
        return evaluate_split(run, split)
    if split is not None:
        raise ValueError("--split is of the run's own data, and cannot go with new graphs")
    labels = normalised({name: options.pop(name, None) for name in ("target", "missing")})
    records = read_inputs(run, source, **options)
    if y is not None:
        if labels.get("target"):
            raise ValueError("give the labels as y, or name their columns with target; not both")
        records = with_labels(records, y, source)
        labels["target"] = records.label_columns
    own: dict[str, Any] = {"missing": run.config.data.missing, "decimal": options.get("decimal")}
    return evaluate_records(run, records, DataConfig(data=IN_MEMORY, **own | labels))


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
    reader = partial(Reader, level=schema.level, molecules=schema.inputs == "molecules")
    try:
        named = replace(config, smiles_column=config.smiles_column or own.smiles_column)
        first = next(pieces := reader(named).pieces(source, edges, size))
    except MissingColumn:
        if named == config:
            raise
        # This file calls its SMILES otherwise than the run's did.
        first = next(pieces := reader(config).pieces(source, edges, size))
    for note in first.notes:
        warnings.warn(note, stacklevel=2)
    if schema.revision < REVISION and not config.decimal:  # it took any point for a decimal one
        first = replace(first, typed=frozenset(first.columns))
    pieces = chain([with_features(first, schema.features, config.decimal)], pieces)
    return (with_graph_columns(each, schema.graph_columns, config.decimal) for each in pieces)
