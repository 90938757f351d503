"""Training methods x datasets, each pair in a run folder of its own."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from moefast.models import METHODS, UnfitMethod
from moefast.runs.cells import Cell
from moefast.runs.config import NEUTRAL, RunConfig
from moefast.runs.folder import dataset_of_run, has_trained, require_config, require_same_data
from moefast.runs.resuming import resumed_options
from moefast.runs.run import FolderInUse, Job, start_run
from moefast.runs.runner import Runner, Work
from moefast.runs.search import Search
from moefast.runs.search_space import SPACES


def train_grid(cells: dict[Path, Cell], trials: int, runner: Runner) -> Work[list[Path]]:
    """Start or resume every run, after `trials` of tuning, and return their folders."""
    for folder, cell in cells.items():
        _require_no_leftovers(folder, cell, trials)
        resumed_options(folder, cell.options, may_lengthen=False)  # a table holds whole runs
    if len(cells) > 1:
        _check_against_data(cells, runner)
    yield from runner.together(_train_cell(*each, trials, runner) for each in cells.items())
    return [folder for folder in cells if (folder / "config.json").exists()]


def _train_cell(folder: Path, cell: Cell, trials: int, runner: Runner) -> Work[None]:
    try:
        tunes = trials and METHODS[cell.options["method"]].descends
        tuned = (yield from _tuned(cell.options, folder, trials, runner)) if tunes else {}
        cell.write_labels(folder)
        yield from start_run(cell.options | tuned, folder, runner, resume=True)
    except (UnfitMethod, FolderInUse, FloatingPointError) as error:
        warnings.warn(f"{folder} is passed over: {error}", stacklevel=2)


def _require_no_leftovers(folder: Path, cell: Cell, trials: int) -> None:
    """A resumed run keeps its options, so its name would stand for some that the config lacks."""
    if not (cell.row or cell.column) or not has_trained(folder):
        return
    searched = METHODS[cell.options["method"]].search_space | SPACES["graph"] if trials else {}
    for name, value in require_config(folder).get("given", {}).items():
        if name not in {*cell.options, *searched, *NEUTRAL, "seeds"}:
            raise ValueError(
                f"{folder} was trained with {name} = {value}, which is no longer given: give it, "
                "delete that folder, or pass another --out"
            )


def _check_against_data(cells: dict[Path, Cell], runner: Runner) -> None:
    """Refuse now what would otherwise end the comparison after hours, and without a table."""
    data = None
    for folder, cell in cells.items():
        options = resumed_options(folder, cell.options)
        with warnings.catch_warnings(), _naming(folder, cell), suppress(UnfitMethod):
            warnings.simplefilter("ignore")  # the run itself warns
            if (wanted := RunConfig.from_options(options).data) != data:
                data, dataset = wanted, dataset_of_run(wanted, folder)
            require_same_data(folder, dataset)
            Job(RunConfig.from_options(options, dataset), dataset, runner)


@contextmanager
def _naming(folder: Path, cell: Cell) -> Iterator[None]:
    """Among several files, a refusal is of no use without the file's name."""
    try:
        yield
    except ValueError as error:
        place = f"{cell.row or cell.options['method']} on {cell.column or folder.parent.name}"
        is_shared = "--target" in str(error) and not cell.column
        hint = ". To give each file its own target, make it a column in --config" * is_shared
        raise ValueError(f"{place}: {error}{hint}") from error


def _tuned(options: dict[str, Any], run: Path, trials: int, runner: Runner) -> Work[dict[str, Any]]:
    """The best settings of a search on the first seed."""
    folder = run.with_name(f"{run.name}-study")
    search = Search(folder, options | {"seeds": options.get("seeds", [0])[:1]}, runner)
    yield from search.work(trials, to_the_end=True)
    if all(trial.value is None for trial in search.trials()):
        raise FloatingPointError("every trial diverged")
    return search.study.best_params
