"""The table that `predict` writes."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from moefast.data.formats.records import Records
from moefast.runs.predictions import Predictions, output_names, positive_classes
from moefast.runs.trained import TrainedRun

Columns = dict[str, Sequence[Any]]


def prediction_columns(run: TrainedRun, records: Records, found: Predictions, done: int) -> Columns:
    """For each record its number, which starts at `done`, its own columns and the results."""
    results = _answers(run, found)
    errors: Columns = {"error": [found.errors.get(row) for row in range(len(records))]}
    columns: Columns = {"row": range(done, done + len(records))}
    for name, cells in records.columns.items():
        while name in results or name in errors or name in columns:
            name = f"input_{name}"
        columns[name] = cells
    columns |= results
    renamed = []
    # These give way to the file's own columns, which release 0.1 passed on under such names.
    for wanted, values in _additions(run, found).items():
        name = wanted
        while name in columns:
            name = f"moefast_{name}"
        columns[name] = values
        renamed += [(wanted, name)] * (name != wanted)
    if renamed and not done:
        (wanted, name), more = renamed[0], f" (and {len(renamed) - 1} more)" * (len(renamed) > 1)
        warnings.warn(f"the file has a column {wanted!r}, so ours is {name!r}{more}", stacklevel=2)
    return columns | errors


def _answers(run: TrainedRun, found: Predictions) -> Columns:
    results: Columns = {}
    if len(names := run.schema.targets.names) == 1:
        results["prediction"] = found.labels
    else:
        for i, name in enumerate(names):
            results[f"prediction_{name}"] = [row and row[i] for row in found.labels]
    results |= _numbered("p", output_names(run.schema.targets), found.probabilities)
    for name, positive in zip(names, positive_classes(run.schema.targets) or (), strict=False):
        results[f"p_{name}={positive}"] = results[f"p_{name}"]
    return results | _numbered("gate", run.experts, found.gate)


def _additions(run: TrainedRun, found: Predictions) -> Columns:
    def by_target(title: str, values: Tensor) -> Columns:
        names = run.schema.targets.names
        return {title: values.tolist()} if len(names) == 1 else _numbered(title, names, values)

    columns = _numbered("calibrated", output_names(run.schema.targets), found.calibrated)
    if found.intervals is not None:
        columns |= by_target("lower", found.intervals[..., 0])
        columns |= by_target("upper", found.intervals[..., 1])
    columns |= by_target("uncertainty", found.uncertainty)
    columns["novelty"] = found.novelty.tolist()
    columns["novel"] = found.novel.double().where(~found.novelty.isnan(), found.novelty).tolist()
    if found.embeddings is not None:
        columns |= _numbered("embedding", range(found.embeddings.size(1)), found.embeddings)
    return columns


def _numbered(title: str, names: Sequence[Any], table: Tensor | None) -> Columns:
    if table is None:
        return {}
    return {f"{title}_{name}": cells for name, cells in zip(names, table.T.tolist(), strict=True)}
