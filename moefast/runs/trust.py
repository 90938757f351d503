"""Predictions, with how far each can be trusted."""

import math
import sys
import warnings
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from moefast.data.benchmarks.at_hand import without_fetching
from moefast.data.formats.records import Records
from moefast.data.graphs import Dataset, Graphs
from moefast.data.likeness import Likeness, sample
from moefast.data.user.reports import warn_of_problems
from moefast.runs.calibration import Calibration, read_calibration, write_calibration
from moefast.runs.predictions import Answers, Predictions, predict_graphs, predicted_labels
from moefast.runs.trained import TrainedRun
from moefast.runs.uncertainty import TrainingRows, by_target

COVERAGE = 0.9
MOST_CALIBRATED = 2000  # rows of val


class Trust:
    """Of a run's present models. It only reads the folder, which may be read-only."""

    def __init__(self, run: TrainedRun) -> None:
        self.run, self.task, self.models = run, run.scorer.task, dict(run.models)
        self.embedding_width = 0  # which only a model's output shows

    @cached_property
    def dataset(self) -> Dataset | None:
        try:
            # What there is to say of this data was said in training, and stdout may be the table.
            with warnings.catch_warnings(), redirect_stdout(sys.stderr), without_fetching():
                warnings.simplefilter("ignore")
                return self.run.kept_dataset()
        except (OSError, ValueError, ImportError) as error:
            warnings.warn(
                "without the training data there is no novelty, and the uncertainty is only the "
                f"spread over experts and seeds: {error}",
                stacklevel=2,
            )
            return None

    @cached_property
    def training_rows(self) -> TrainingRows | None:
        if (dataset := self.dataset) is None:
            return None
        likeness = Likeness(dataset.graphs, dataset.splits["train"], self.run.schema)
        return TrainingRows(dataset, likeness, self.run.scorer)

    @cached_property
    def calibration(self) -> Calibration | None:
        found = read_calibration(self.run.folder, self.models) or self.calibrate()
        if found is None:
            lacking = "intervals" if self.task == "regression" else "calibrated probabilities"
            cause = "the run stores none for these models, and they cannot be fitted on val"
            warnings.warn(f"there are no {lacking}: {cause}", stacklevel=2)
        return found

    def calibrate(self) -> Calibration | None:
        if (dataset := self.dataset) is None:
            return None
        drawn = sample(dataset.splits["val"], MOST_CALIBRATED)
        graphs, rows = self.run.described_rows(dataset.graphs, drawn)
        with torch.random.fork_rng(devices=[]):
            answers = predict_graphs(self.run, graphs, rows.tolist(), {})
        if not len(good := answers.answered()):
            return None
        answers, rows = answers.select(good), rows[good]
        if self.task != "regression":
            return Calibration.of_probabilities(answers.values, graphs.y[rows], self.task)
        assert self.training_rows is not None
        errors = answers.values - self.run.scorer.amounts(graphs.y[rows].double())
        return Calibration.of_amounts(errors, self.training_rows.compare(graphs, rows, answers)[1])

    def predict(self, records: Records, coverage: float | None, embed: bool = False) -> Predictions:
        coverage = checked_coverage(coverage, self.task)
        graphs, errors = self.run.encoded(records)
        warn_of_problems(records, errors, "has no prediction")
        answers = predict_graphs(self.run, graphs, range(len(graphs)), errors, embed)
        targets, values = self.run.schema.targets, answers.values
        novelty, uncertainty = self._compared(graphs, answers)
        calibrated = intervals = None
        if self.task != "regression":
            calibrated = torch.full_like(values, math.nan)
            if self.calibration:
                calibrated = self.calibration.probabilities(values, self.task)
        else:
            margins = torch.full_like(values, math.nan)
            if self.calibration:
                widths = uncertainty if self.training_rows else None
                margins = self.calibration.margins(widths, coverage, targets.names)
            intervals = torch.stack([values - margins, values + margins], 2).squeeze(1)
        labels = predicted_labels(targets, values)
        return Predictions(
            labels=[None if row in answers.errors else each for row, each in enumerate(labels)],
            probabilities=None if self.task == "regression" else values,
            gate=answers.gate,
            errors=answers.errors,
            uncertainty=uncertainty.squeeze(1),
            novelty=novelty,
            novel=~(novelty <= 1),  # so that what cannot be judged is not trusted
            calibrated=calibrated,
            intervals=intervals,
            embeddings=self._embeddings(answers) if embed else None,
        )

    def _embeddings(self, answers: Answers) -> Tensor:
        rows, width = answers.embeddings.shape
        self.embedding_width = width or self.embedding_width
        if not self.embedding_width:
            raise ValueError("no row can be read, so there is nothing to embed")
        return answers.embeddings if width else torch.full((rows, self.embedding_width), math.nan)

    def _compared(self, graphs: Graphs, answers: Answers) -> tuple[Tensor, Tensor]:
        novelty = answers.values.new_full((len(graphs),), math.nan)
        uncertainty = by_target(answers.spread, self.task)
        if self.training_rows and len(rows := answers.answered()):
            found = self.training_rows.compare(graphs, rows, answers.select(rows))
            novelty[rows], uncertainty[rows] = found
        return novelty, uncertainty


def checked_coverage(coverage: float | None, task: str) -> float:
    if coverage is None:
        return COVERAGE
    if task != "regression":
        raise ValueError(f"coverage is for the intervals of amounts, and the task is {task}")
    if not 0 < coverage < 1:
        raise ValueError(f"coverage must lie between 0 and 1, as 0.95 does; got {coverage}")
    return coverage


def store_calibration(folder: Path, dataset: Dataset, device: torch.device) -> None:
    """At the end of training, so that `predict` needs neither the time nor the data for it."""
    trust = Trust(TrainedRun(folder, device))
    trust.dataset = dataset
    if calibration := trust.calibrate():
        write_calibration(folder, trust.models, calibration)
