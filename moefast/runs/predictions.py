"""A trained run's answers for graphs."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moefast.data.graphs import Graphs
from moefast.data.schema import Targets
from moefast.runs.trained import TrainedRun


@dataclass(frozen=True)
class Predictions:
    """One entry for each input row. A row in `errors` has None, and NaN in the tensors."""

    labels: list[Any]  # a class or an amount; a list of them if there are several targets
    probabilities: Tensor | None  # [rows, classes or targets]; None in regression
    gate: Tensor  # [rows, K]
    errors: dict[int, str]
    uncertainty: Tensor  # [rows], or [rows, targets] if there are several
    novelty: Tensor  # [rows]
    novel: Tensor  # [rows], false where the novelty is at most 1
    calibrated: Tensor | None  # as `probabilities`
    intervals: Tensor | None  # in regression [rows, 2], or [rows, targets, 2]
    embeddings: Tensor | None  # [rows, D], if they were asked for

    @classmethod
    def joined(cls, parts: Sequence["Predictions"]) -> "Predictions":
        labels, errors = list[Any](), dict[int, str]()
        for part in parts:
            errors |= {len(labels) + row: cause for row, cause in part.errors.items()}
            labels += part.labels
        members: dict[str, Any] = {"labels": labels, "errors": errors}
        for name in {field.name for field in fields(cls)} - members.keys():
            tensors = [getattr(part, name) for part in parts]
            members[name] = None if tensors[0] is None else torch.cat(tensors)
        return cls(**members)


class Answers(NamedTuple):
    """What the models alone say. A row in `errors` is NaN."""

    values: Tensor  # [n, C], the seeds' mean probabilities or amounts
    gate: Tensor  # [n, K]
    spread: Tensor  # [n, C], the variance over experts and seeds; NaN if there is only one
    embeddings: Tensor  # [n, D], the seeds' side by side; no columns unless they were asked for
    errors: dict[int, str]

    def answered(self) -> Tensor:
        return (~self.values[:, 0].isnan()).nonzero().flatten()

    def select(self, answered: Tensor) -> "Answers":
        tensors = self.values, self.gate, self.spread, self.embeddings
        values, gate, spread, embeddings = (each[answered] for each in tensors)
        return Answers(values, gate, spread, embeddings, {})


def predict_graphs(
    run: TrainedRun,
    graphs: Graphs,
    rows: Sequence[int],
    errors: dict[int, str],
    embed: bool = False,
) -> Answers:
    """For these `rows` of the graphs. `errors` are by position among them."""
    # A molecule is computed once, so that not even rounding tells its copies apart.
    first: dict[Any, int] = {}
    by_text = run.schema.inputs == "molecules" and not run.schema.graph_columns
    keys = (by_text and graphs.texts) or range(len(graphs))
    for i, row in enumerate(rows):
        if i not in errors:
            first.setdefault(keys[row], row)
    if not first:
        return _no_answers(run, len(rows), errors)
    distinct, places = torch.tensor(list(first.values())), {key: i for i, key in enumerate(first)}
    source = [0 if i in errors else places[keys[row]] for i, row in enumerate(rows)]

    seeds = [_of_seed(run, seed, graphs, distinct, embed) for seed in run.models]
    answers, gates, means, variances, vectors = zip(*seeds, strict=True)
    values, gate = (torch.stack(each).div(len(seeds)).sum(0)[source] for each in (answers, gates))
    within = torch.stack(variances).mean(0)
    if len(seeds) > 1:
        within = within.nan_to_num() + torch.stack(means).var(0, correction=0)
    spread, embeddings = within[source], torch.cat(vectors, 1)[source]
    for row in (~torch.cat([values, gate], 1).isfinite().all(1)).nonzero().flatten().tolist():
        errors.setdefault(row, "the model's output is not finite")
    for table in (values, gate, spread, embeddings):
        table[list(errors)] = torch.nan
    return Answers(values, gate, spread, embeddings, dict(sorted(errors.items())))


def _of_seed(
    run: TrainedRun, seed: int, graphs: Graphs, index: Tensor, embed: bool
) -> list[Tensor]:
    """Its values and gate, the mean and variance of its experts' own values, and its vectors."""
    model, parts = run.models[seed], []
    for batch, out in run.outputs(seed, graphs, index):
        with torch.no_grad():
            opinions = batch.asked_rows(model.opinions_of(out).transpose(0, 1))
            vectors = model.embedding_of(out) if embed else out.logits[:, :0]
        each = run.scorer.values(opinions)  # [n, K, C]
        variance = each.var(1, correction=0) if each.size(1) > 1 else each[:, 0] * torch.nan
        gate = batch.asked_rows(out.gate if run.experts else out.logits[:, :0]).cpu().double()
        values, vectors = run.scorer.values(batch.asked_rows(out.logits)), batch.asked_rows(vectors)
        parts.append((values, gate, each.mean(1), variance, vectors.cpu().float()))
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def _no_answers(run: TrainedRun, rows: int, errors: dict[int, str]) -> Answers:
    outputs = run.schema.targets.num_outputs
    table = torch.full((rows, 2 * outputs + len(run.experts)), torch.nan, dtype=torch.float64)
    values, spread, gate = table.tensor_split([outputs, 2 * outputs], 1)
    return Answers(values, gate, spread, table[:, :0], dict(sorted(errors.items())))


def predicted_labels(targets: Targets, values: Tensor) -> list[Any]:
    classes = [_typed(names) for names in targets.classes]
    if targets.task == "classification":
        return [classes[0][i] for i in values.argmax(1).tolist()]
    rows = values.tolist()
    if targets.task == "multilabel":
        rows = [[pair[p > 0.5] for pair, p in zip(classes, row, strict=True)] for row in rows]
    return rows if len(targets.names) > 1 else [row[0] for row in rows]


def positive_classes(targets: Targets) -> list[Any] | None:
    return [_typed(pair)[1] for pair in targets.classes] if targets.task == "multilabel" else None


def output_names(targets: Targets) -> list[Any]:
    """What a model's outputs stand for: classes, or else targets."""
    return _typed(targets.classes[0]) if targets.task == "classification" else targets.names


def _typed(names: list[str]) -> list[Any]:
    """Whole numbers as integers, so that they compare with the labels that were given."""
    return list(map(int, names)) if all(n.removeprefix("-").isdecimal() for n in names) else names
