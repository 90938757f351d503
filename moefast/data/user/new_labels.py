"""The labels of a new file, in the terms of a trained run."""

import math
import warnings
from dataclasses import replace

import torch
from torch import Tensor

from moefast.data.config import DataConfig
from moefast.data.formats.records import Records
from moefast.data.formats.table import Table, listed
from moefast.data.schema import Targets
from moefast.data.user import label_words as words
from moefast.data.user.columns import Column, Value
from moefast.data.user.labels import clean_column
from moefast.data.user.names import find_column, plain_name


def read_new_labels(records: Records, targets: Targets, config: DataConfig) -> Tensor:
    """[rows, targets]: the number of a class, or an amount in its own unit. NaN is a blank."""
    y = torch.full((len(records), len(targets.names)), math.nan, dtype=torch.float64)
    for position, name in _label_columns(records, targets.names, config.target).items():
        column = Column(records, name, config.decimal)
        if targets.task == "regression":
            clean_column(column, config.missing, targets.task)
            column.require_numbers("correct it, or name it with --missing")
        else:
            _number_classes(column, targets.classes[position], config)
        y[:, position] = y.new_tensor([math.nan if v is None else v for v in column.values])
    return y


def _label_columns(records: Records, names: list[str], given: list[str] | None) -> dict[int, str]:
    """The file's column for each target that it has, by the target's position."""
    if given and len(given) != len(names):
        raise ValueError(f"--target needs one column for each of {listed(names)}, in that order")
    if given:
        return dict(enumerate(find_column(records.columns, name, "--target") for name in given))
    present = {plain_name(name) for name in records.columns}
    found = {
        position: find_column(records.columns, name, "the target")
        for position, name in enumerate(names)
        if present & {plain_name(name), plain_name(f"{name} (1)")}
    }
    if not found and records.label_problem:
        raise ValueError(records.label_problem)
    if not found and len(records.label_columns) == len(names):  # the format's own labels
        return dict(enumerate(records.label_columns))
    if not found:
        raise ValueError(
            f"the run predicts {listed(names)}, and the columns are {listed(records.columns, 40)}: "
            "name those with the labels with --target"
        )
    if absent := [name for position, name in enumerate(names) if position not in found]:
        warnings.warn(f"no column is called {listed(absent)}, so it is not scored", stacklevel=2)
    return found


def _number_classes(column: Column, names: list[str], config: DataConfig) -> None:
    """Replace each value by the number of its class. A class wins over a mark for "missing"."""
    classes = Column(Table(columns={"": names}), "", "point").values
    numbers: dict[Value, Value] = {_plain(value): float(i) for i, value in enumerate(classes)}
    marks = words.missing_marks(column, config.missing)
    marks = [mark for mark in marks if _plain(mark) not in numbers]
    words.blank_out(
        column, [None, *marks], "that are taken as missing (--missing lists such marks)"
    )
    changes: dict[Value, Value] = {}
    for value in column.counts:
        number = numbers.get(_plain(value))
        changes[value] = _synonym(column, value, classes) if number is None else number
    column.replace(changes)


def _plain(value: Value) -> Value:
    return words.stem(value) if isinstance(value, str) else value


def _synonym(column: Column, value: Value, classes: list[Value]) -> float:
    """Such as "yes" or 1 for "active". After --positive, 1 could as well mean the other class."""
    said = words.answer(value)
    if said is None or list(map(words.answer, classes)) != [False, True]:
        raise ValueError(
            f"the column {column.name!r} has {column.place_of(value)}, and the run's classes are "
            f"{listed(map(words.class_name, classes))}: correct it, or name it with --missing"
        )
    written, meant = words.class_name(value), words.class_name(classes[said])
    warnings.warn(f"in the column {column.name!r}, {written!r} is read as {meant!r}", stacklevel=2)
    return float(said)


def with_numbered_classes(targets: Targets, records: Records) -> Targets:
    """A benchmark's classes have names, but PyG's graphs of it hold their numbers."""
    (classes,) = targets.classes
    cells = {cell for name in records.label_columns for cell in records.columns[name] if cell}
    if not cells or not all(map(str.isdecimal, cells)):
        return targets
    return replace(targets, classes=[list(map(str, range(len(classes))))])
