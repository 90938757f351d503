"""Finished runs as a table of methods by datasets."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from filelock import FileLock

from moefast.analysis.markup import LATEX, MARKDOWN, Markup, printable
from moefast.analysis.score_figures import comparison_figure
from moefast.common.csv_output import write_csv
from moefast.common.storage import write_bytes
from moefast.runs import folder as run_folder
from moefast.runs.cells import read_labels
from moefast.runs.config import deciding_options
from moefast.runs.names import data_name
from moefast.training.scoring import TITLES, format_scores, merit


@dataclass
class Cell:
    options: dict[str, Any]  # those that decide its result
    runs: dict[int, dict[str, Any]] = field(default_factory=dict)  # by seed
    in_distribution: bool = False

    @property
    def split(self) -> str:
        if self.in_distribution:
            return "id_test"
        return "test" if all("test" in run for run in self.runs.values()) else "val"

    @property
    def scores(self) -> list[float]:
        return [run[self.split] for run in self.runs.values()]

    @property
    def minutes(self) -> float:
        return mean(run["seconds"] for run in self.runs.values()) / 60


@dataclass
class Column:
    identity: Any  # equal for runs on the same data, under the same metric
    metric: str
    cells: dict[str, Cell] = field(default_factory=dict)  # by method

    @cached_property
    def ranks(self) -> dict[str, float]:
        """Each method's, from 1. Methods that tie share their places."""
        from scipy.stats import rankdata  # slow to import

        costs = [round(-merit(self.metric, mean(c.scores)), 12) for c in self.cells.values()]
        return dict(zip(self.cells, rankdata(costs).tolist(), strict=True))

    def in_distribution(self) -> "Column":
        """The same models on `id_test`, for the cells that have it."""
        cells = {
            method: replace(cell, in_distribution=True)
            for method, cell in self.cells.items()
            if all("id_test" in run for run in cell.runs.values())
        }
        return replace(self, cells=cells)


class Comparison:
    def __init__(self, folders: Sequence[Path], in_distribution: bool = False) -> None:
        self.columns: dict[str, Column] = {}
        for folder in folders:
            self._add(folder)
        if not self.columns:
            raise ValueError("no run has finished a seed")
        methods = dict.fromkeys(m for column in self.columns.values() for m in column.cells)
        self.methods = sorted(methods, key=lambda method: self.mean_rank(method) or float("inf"))
        self.shown: list[tuple[str, str, Column]] = []  # with the data's title, and a heading
        for title, column in self.columns.items():
            if in_distribution and (unshifted := column.in_distribution()).cells:
                self.shown.append((title, f"{title}, ID", unshifted))
            elif in_distribution:
                warnings.warn(f"{title} has no in-distribution test split", stacklevel=2)
            self.shown.append((title, title, column))

    def _add(self, folder: Path) -> None:
        stored = run_folder.require_config(folder)
        if not (runs := run_folder.finished_seeds(folder, stored["options"]["seeds"])):
            return
        options, name = deciding_options(stored["options"]), printable(data_name(stored["options"]))
        metric, place = run_folder.read_metrics(folder)["metric"], printable(str(folder))
        # Users' data is known by its content, whatever its file is called.
        benchmark, (label, row) = options["dataset"] and name, read_labels(folder)
        name = printable(label or name)
        identity = label, benchmark, stored["data"], options["data_seed"], metric
        title = next((t for t, column in self.columns.items() if column.identity == identity), name)
        if title in self.columns and self.columns[title].identity != identity:
            title = f"{title} ({place})"
        cells = self.columns.setdefault(title, Column(identity, metric)).cells
        method = printable(row or options["method"])
        if method in cells and cells[method].options != options:
            method = f"{method} ({place})"
        cells.setdefault(method, Cell(options)).runs |= runs

    def mean_rank(self, method: str) -> float | None:
        """Only for a method that has every column, since ranks of different columns differ."""
        if all(method in column.cells for column in self.columns.values()):
            return mean(column.ranks[method] for column in self.columns.values())
        return None

    def table(self, markup: Markup) -> str:
        """A row for each method, with the winner of each column in bold."""
        titles = [f"{heading}, {TITLES[column.metric]}" for _, heading, column in self.shown]
        rows = [list(map(markup.escape, ["method", *titles, "mean rank", "minutes a run"]))]
        for method in self.methods:
            scores = [self._score(column, method, markup) for *_, column in self.shown]
            cells = [column.cells.get(method) for column in self.columns.values()]
            minutes = " / ".join(f"{cell.minutes:.1f}" if cell else "-" for cell in cells)
            rank = self.mean_rank(method)
            rows.append([markup.escape(method), *scores, f"{rank:.1f}" if rank else "-", minutes])
        return markup.table(rows)

    def _score(self, column: Column, method: str, markup: Markup) -> str:
        if (cell := column.cells.get(method)) is None:
            return "-"
        alike = (each for each in self.columns.values() if each.metric == column.metric)
        others = [mean(other.scores) for each in alike for other in each.cells.values()]
        text = format_scores(column.metric, cell.scores, others).replace("+-", markup.plus_minus)
        text += " (val)" if cell.split == "val" else ""
        wins = column.ranks[method] == min(column.ranks.values())
        return markup.bold.format(text) if wins else text

    def write(self, out: Path) -> None:
        panels = {
            heading: (column.metric, {method: cell.scores for method, cell in column.cells.items()})
            for _, heading, column in self.shown
        }
        out.mkdir(parents=True, exist_ok=True)
        with FileLock(out / ".table.lock"):  # so that the four files agree
            write_bytes(out / "table.md", self.table(MARKDOWN).encode())
            write_bytes(out / "table.tex", self.table(LATEX).encode())
            write_bytes(out / "table.png", comparison_figure(self.methods, panels))
            write_csv(out / "table.csv", self.records())

    def records(self) -> list[list[Any]]:
        """A header, and a row for each method, dataset and split."""
        names = "method data metric split seeds mean deviation rank mean_rank minutes"
        table: list[list[Any]] = [names.split()]
        for title, _, column in self.shown:
            for method, cell in column.cells.items():
                scores, ranks = cell.scores, (column.ranks[method], self.mean_rank(method))
                spread = stdev(scores) if len(scores) > 1 else None
                figures = len(scores), mean(scores), spread, *ranks, cell.minutes
                table.append([method, title, column.metric, cell.split, *figures])
        return table


def holds_runs(path: Path) -> bool:
    return path.is_dir() and any(path.rglob("config.json"))


def runs_under(path: Path) -> list[Path]:
    """The run at `path`, or those below it that are no trials of a study."""
    if (path / "config.json").exists() or not path.is_dir():
        run_folder.require_config(path)
        return [path]
    found = (config.parent for config in sorted(path.rglob("config.json")))
    return [folder for folder in found if not (folder.parent / "study.json").exists()]
