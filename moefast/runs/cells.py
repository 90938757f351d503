"""The cells of a comparison: which methods train on which data, with what options, and where."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from moefast.common.checks import check_choice
from moefast.common.storage import JsonFormat
from moefast.data.benchmarks.datasets import DATASETS, SHIFTS
from moefast.data.config import DataConfig, fits_source
from moefast.data.registered import OWN_DATASETS
from moefast.models import METHODS, UnfitMethod
from moefast.runs.config import RunConfig, normalised, option_names
from moefast.runs.names import data_name, is_run_of

Options = dict[str, Any]
LABELS = JsonFormat("table labels", 1)
_AXES = ("method", "methods", "dataset", "datasets", "data", "columns", "rows", "cells")


class Heading(NamedTuple):
    """Of a row or a column. Only those of a config have a name."""

    name: str | None
    options: Options


class Cell(NamedTuple):
    column: str | None
    row: str | None
    options: Options

    def write_labels(self, folder: Path) -> None:
        if self.column or self.row:
            LABELS.write(folder / "labels.json", column=self.column, row=self.row)


def read_labels(folder: Path) -> tuple[str | None, str | None]:
    """The names that a config gave to a run's column and row."""
    stored = LABELS.read(path) if (path := folder / "labels.json").exists() else {}
    return stored.get("column"), stored.get("row")


def planned_cells(config: Options, flags: Options, out: Path) -> dict[Path, Cell]:
    """Each cell by its folder, out/COLUMN/ROW. Different cells of the same name are numbered."""
    placed: dict[Path, Cell] = {}
    for cell in _cells(config, flags):
        column = _as_folder(cell.column) if cell.column else data_name(cell.options)
        row = _as_folder(cell.row or cell.options["method"])
        if not cell.column and is_run_of(earlier := out / column.partition(".")[0] / row, column):
            column = earlier.parent.name
        folders = (out / (f"{column}-{n}" if n > 1 else column) / row for n in count(1))
        placed[next(f for f in folders if placed.get(f, cell) == cell)] = cell
    return placed


def _as_folder(name: str) -> str:
    return "-".join(re.findall(r"\w+", name.casefold()))[:60] or "unnamed"


def _cells(config: Options, flags: Options) -> Iterator[Cell]:
    """Of the config's shared options, the column's, the row's, the cell's and the flags, the later
    win. A shared option or a flag goes to each cell that takes it, and so does a column's."""
    columns, rows, singles = _columns(config, flags), _rows(config, flags), config.get("cells", {})
    for kind in ("columns", "rows"):
        if len({_as_folder(name) for name in config.get(kind, {})}) < len(config.get(kind, {})):
            raise ValueError(f"the names of two {kind} differ only in letter case or signs")
    for name, by_row in singles.items():
        check_choice("column in cells", name, config.get("columns", {}))
        for row_name in by_row:
            check_choice("row in cells", row_name, config.get("rows", {}))
    shared, given = ({n: v for n, v in each.items() if n not in _AXES} for each in (config, flags))
    pairs = [(column, row) for column in columns for row in rows]
    for name in given:
        if not any(name in option_names(row.options["method"]) for row in rows):
            raise ValueError(f"none of the methods has the option {name}")
    for column, row in pairs:
        method = row.options["method"]
        options = _taken(shared, method, column, columns) | _taken(column.options, method, column)
        options |= row.options | singles.get(column.name, {}).get(row.name, {})
        options |= _taken(given, method, column, columns)
        options = normalised(options if column.name else options | column.options)  # motif:size
        try:
            RunConfig.from_options(options)
            yield Cell(column.name, row.name, options)
        except UnfitMethod as error:
            warnings.warn(str(error).partition(";")[0], stacklevel=2)
        except (ValueError, TypeError) as error:
            if not (column.name or row.name):
                raise
            raise ValueError(f"{row.name or method} on {column.name}: {error}") from error


def _taken(
    options: Options, method: str, column: Heading, columns: list[Heading] | None = None
) -> Options:
    """An option that fits no column's data is kept, and so refused with its cause."""

    def fits(name: str, data: Options) -> bool:
        if name == "num_graphs" and data.get("dataset") in DATASETS:
            return DATASETS[data["dataset"]].generated
        is_of_data = name in {field.name for field in fields(DataConfig)}
        own = "data" in data or data.get("dataset") in OWN_DATASETS
        return not is_of_data or fits_source(name, own)

    return {
        name: value
        for name, value in options.items()
        if name in option_names(method)
        and (fits(name, column.options) or not any(fits(name, c.options) for c in columns or []))
    }


def _rows(config: Options, flags: Options) -> list[Heading]:
    """--methods chooses among the config's rows, and may add methods."""
    named = config.get("rows", {})
    names = _listed(flags, "method") or [*_listed(config, "method"), *named]
    if not names:
        raise ValueError("pass --methods, or give the config rows")
    rows = []
    for name in METHODS if names == ["all"] else dict.fromkeys(names):
        options = {"method": name} | named.get(name, {})
        if name in named and options["method"] == name not in METHODS:
            raise ValueError(f'the row {name} needs a method, as in method = "erm"')
        check_choice("method", options["method"], METHODS if name in named else METHODS | named)
        rows.append(Heading(name if name in named else None, options))
    return rows


def _columns(config: Options, flags: Options) -> list[Heading]:
    """--datasets chooses among the config's columns, and may add benchmarks."""
    named = config.get("columns", {})
    source = flags if flags.keys() & {"dataset", "datasets", "data"} else config
    columns, known = [], [*DATASETS, *OWN_DATASETS]
    for name in dict.fromkeys([*_listed(source, "dataset"), *(named if source is config else ())]):
        options = dict(named.get(name, {}))
        if "data" in options:
            options["data"], *others = options["data"]
            if others:
                raise ValueError(f"the column {name} has several files, and takes one")
        elif "dataset" not in options:
            if name in named and name.partition(":")[0] not in known:
                raise ValueError(f'the column {name} needs dataset = "NAME", or data = "PATH"')
            check_choice("dataset", name.partition(":")[0], [*known, *named])
            options = _data_options(name) | options
        columns.append(Heading(name if name in named else None, options))
    files = source.get("data", [])
    columns += [Heading(None, {"data": f}) for f in (files if isinstance(files, list) else [files])]
    return columns or [Heading(None, {})]  # which is refused for its lack of data


def _listed(options: Options, name: str) -> list[str]:
    """Those of --method and --methods, or of --dataset and --datasets."""
    return [*([options[name]] if name in options else []), *options.get(f"{name}s", [])]


def _data_options(name: str) -> Options:
    """From a name such as motif:size:concept."""
    dataset, *details = name.split(":")
    shifts = {shift.casefold(): shift for shift in SHIFTS}
    options = {"dataset": dataset}
    for detail in details:
        is_shift = detail.casefold() in shifts
        options |= {"shift": shifts[detail.casefold()]} if is_shift else {"domain": detail}
    return options
