"""A trained run's answers for graphs, and the table that `predict` writes of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moefast.data.formats.records import Records
from moefast.data.graphs import Graphs
from moefast.data.schema import Targets
from moefast.data.user.reports import warn_of_problems
from moefast.runs.trained import TrainedRun


@dataclass(frozen=True)
class Predictions:
    """One entry for each input row. A row in `errors` has None, and NaN in the tensors."""

    labels: list[Any]  # a class or an amount; a list of them if there are several targets
    probabilities: Tensor | None  # [rows, classes or targets]; None in regression
    gate: Tensor  # [rows, K]
    errors: dict[int, str]
    values: Tensor  # internal: the probabilities, or the amounts [rows, targets]


def predict(run: TrainedRun, records: Records) -> Predictions:
    graphs, errors = run.encoded(records)
    warn_of_problems(records, errors, "has no prediction")
    return predict_graphs(run, graphs, range(len(graphs)), errors)


def predict_graphs(
    run: TrainedRun, graphs: Graphs, rows: Sequence[int], errors: dict[int, str]
) -> Predictions:
    """For these `rows` of the graphs. `errors` are by position among them."""
    # A molecule is computed once, so that not even rounding tells its copies apart.
    first: dict[Any, int] = {}
    by_text = run.schema.inputs == "molecules" and not run.schema.graph_columns
    keys = (by_text and graphs.texts) or range(len(graphs))
    source = [
        row if i in errors else first.setdefault(keys[row], row) for i, row in enumerate(rows)
    ]
    distinct = torch.tensor(list(first.values()), dtype=torch.int64)

    targets, experts = run.schema.targets, len(run.experts)
    table = torch.zeros(len(graphs), targets.num_outputs + experts, dtype=torch.float64)
    for seed in run.models if first else ():
        parts = []
        for batch, out in run.outputs(seed, graphs, distinct):
            gate = batch.asked_rows(out.gate if experts else out.logits[:, :0]).cpu()
            parts.append(torch.cat([run.scorer.values(batch.asked_rows(out.logits)), gate], 1))
        table[distinct] += torch.cat(parts) / len(run.models)
    table = table[source]
    for row in (~table.isfinite().all(1)).nonzero().flatten().tolist():
        errors[row] = "the model's output is not finite"
    table[list(errors)] = torch.nan

    values, gate = table.split([targets.num_outputs, experts], dim=1)
    labels = predicted_labels(targets, values)
    labels = [None if row in errors else label for row, label in enumerate(labels)]
    probabilities = None if targets.task == "regression" else values
    return Predictions(labels, probabilities, gate, dict(sorted(errors.items())), values)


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
        for i, name in enumerate(output_names(run.schema.targets)):
            results[f"p_{name}"] = found.probabilities[:, i].tolist()
    for name, positive in zip(names, positive_classes(run.schema.targets) or (), strict=False):
        results[f"p_{name}={positive}"] = results[f"p_{name}"]
    results |= {f"gate_{name}": found.gate[:, k].tolist() for k, name in enumerate(run.experts)}
    return results | {"error": [found.errors.get(row) for row in range(len(found.labels))]}


def positive_classes(targets: Targets) -> list[Any] | None:
    return [_typed(pair)[1] for pair in targets.classes] if targets.task == "multilabel" else None


def output_names(targets: Targets) -> list[Any]:
    """What a model's outputs stand for: classes, or else targets."""
    return _typed(targets.classes[0]) if targets.task == "classification" else targets.names


def _typed(names: list[str]) -> list[Any]:
    """Whole numbers as integers, so that they compare with the labels that were given."""
    return list(map(int, names)) if all(n.removeprefix("-").isdecimal() for n in names) else names
