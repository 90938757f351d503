"""The analyses of `shifts.py`, each as a text, numbers and a picture."""

from dataclasses import asdict
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch

from moefast.analysis import score_figures, shifts
from moefast.analysis.markup import printable
from moefast.common.checks import check_at_least
from moefast.common.storage import JsonFormat, write_bytes
from moefast.data.formats.records import Records
from moefast.data.graphs import Dataset, Graphs
from moefast.data.loader import Loader
from moefast.data.user.reports import warn_of_problems
from moefast.runs.config import deciding_options
from moefast.runs.folder import require_same_data
from moefast.runs.report import text_table
from moefast.runs.trained import TrainedRun, chosen_split
from moefast.training.scoring import TITLES, decimals, format_scores
from moefast.transforms import IDENTITY

SHIFT_ANALYSIS = JsonFormat("shift analysis", 1)
SMALLEST_RISE = 0.05


class Report(NamedTuple):
    lines: list[str]
    numbers: dict[str, Any]
    picture: bytes

    def write(self, folder: Path, name: str) -> None:
        SHIFT_ANALYSIS.write(folder / f"{name}.json", **self.numbers)
        write_bytes(folder / f"{name}.png", self.picture)


def accuracy(
    runs: list[TrainedRun], split: str | None, strength: float, samples: int | None
) -> Report:
    dataset, metric = runs[0].open_dataset(), runs[0].metric
    split = chosen_split(dataset, split)
    for run in runs:
        if (_data_options(run), run.metric) != (_data_options(runs[0]), metric):
            raise ValueError(f"{run.folder} has other data or another metric than {runs[0].folder}")
        require_same_data(run.folder, dataset)
    samples = shifts.SAMPLES[dataset.schema.level] if samples is None else samples
    check_at_least(1, samples=samples)
    names = [run.config.method for run in runs]
    names = names if len(set(names)) == len(names) else [printable(str(r.folder)) for r in runs]
    scores = shifts.environment_scores(runs, dataset, split, strength, samples)
    by_run = zip(*scores.values(), strict=True)
    scores["mean"] = [[mean(seed) for seed in zip(*each, strict=True)] for each in by_run]
    every = [mean(each) for row in scores.values() for each in row]
    rows = [[name, *(format_scores(metric, x, every) for x in row)] for name, row in scores.items()]
    return Report(
        [f"{TITLES[metric]} on {split}:", text_table([["environment", *names], *rows])],
        {"metric": metric, "split": split, "strength": strength, "runs": names, "scores": scores},
        score_figures.environment_figure(scores, names, metric),
    )


def _data_options(run: TrainedRun) -> dict[str, Any]:
    return deciding_options(asdict(run.config.data))


def invariance(run: TrainedRun) -> Report:
    dataset, models, names = run.open_dataset(), run.models.values(), run.experts[1:]
    source = Loader(dataset.graphs, run.device), shifts.source_rows(dataset)
    samples = shifts.SAMPLES["node"] if dataset.schema.level == "node" else 1
    matrix = torch.stack([shifts.invariance(model, *source, samples) for model in models]).mean(0)
    right, noes = zip(*(shifts.gate_accuracy(model, *source) for model in models), strict=True)
    places = decimals(matrix.flatten().tolist())
    rows = [
        [name, *(f"{x:.{places}f}" for x in matrix[k].tolist())] for k, name in enumerate(names)
    ]
    own = int((matrix.argmin(0) == torch.arange(len(names))).sum())
    lines = [
        "Each expert's distance from the reference, under each transform:",
        text_table([["expert", *names], *rows]),
        f"Under {own} of {len(names)} transforms their own expert is the closest.",
        f"The gate is right in {mean(right):.1%} of its answers; always no gives {noes[0]:.1%}.",
    ]
    numbers = {"transforms": names, "distances": matrix.tolist(), "gate_accuracy": list(right)}
    return Report(lines, numbers, score_figures.invariance_figure(matrix, names))


def new_rows(
    run: TrainedRun, dataset: Dataset, records: Records | None, split: str | None
) -> tuple[Graphs, torch.Tensor]:
    """The rows of `records` that can be read, or else those of a split."""
    if records is None:
        return dataset.graphs, dataset.splits[chosen_split(dataset, split)]
    graphs, errors = records.encoded(run.schema)
    warn_of_problems(records, errors, "is left out")
    if not len(index := torch.tensor([row for row in range(len(graphs)) if row not in errors])):
        raise ValueError("no row of the file can be read")
    return graphs, index


def discover(
    run: TrainedRun, records: Records | None, split: str | None, transform: str | None
) -> Report:
    """The shifts that the gate sees in `records`, or else in a split, after any `transform`."""
    dataset = run.open_dataset()
    graphs, index = new_rows(run, dataset, records, split)
    source = shifts.shift_mixture(run, dataset.graphs, shifts.source_rows(dataset), IDENTITY)[0]
    probability, share = shifts.shift_mixture(run, graphs, index, transform or IDENTITY)
    # Transforms that are common in training get high probabilities anywhere.
    order = (rise := probability - source).argsort(descending=True, stable=True)
    names = [run.experts[k] for k in order.tolist()]
    columns = {"rise": rise, "probability": probability, "in_training": source, "share": share}
    table = {title: values[order].tolist() for title, values in columns.items()}
    rows = [[name, *(f"{x[k]:.2f}" for x in table.values())] for k, name in enumerate(names)]
    lines = [
        "The gate's mean probability of each shift, by its rise over the training data:",
        text_table([["shift", *(title.replace("_", " ") for title in table)], *rows]),
    ]
    if rise.max() < SMALLEST_RISE:
        lines.append("No shift stands out.")
    picture = score_figures.mixture_figure(names, table["in_training"], table["probability"])
    return Report(lines, {"shifts": names} | table, picture)
