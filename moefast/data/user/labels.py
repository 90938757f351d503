"""From columns of text to a task and its labels."""

import math
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from moefast.data.config import DataConfig
from moefast.data.formats.records import Records
from moefast.data.formats.table import listed
from moefast.data.schema import Targets
from moefast.data.user import label_words as words
from moefast.data.user.columns import Column, Value, spelling
from moefast.data.user.label_words import class_name
from moefast.data.user.names import find_column, is_bookkeeping, plain_name, words_of

MOST_GUESSED_CLASSES = 20
MOST_CLASSES = 1000
ODD_SHARE = 0.05  # of a column of numbers; more words than this are no slips

_LABEL_NAME = re.compile(r"(.*_)?(labels?|targets?|y|class|active)")
_UNIT_NAME = re.compile(r"(.*_)?(units?|uom)(_.*)?|(standard|activity|measurement)_(type|name)")
_RELATION = re.compile(r"['\"]?(?:(==?)|[<>]{1,2}=?|[~≤≥])['\"]?")
_SENTINELS = (-999.0, -9999.0, -99999.0)


def read_targets(
    records: Records, config: DataConfig, others: Collection[str], stored: Targets | None = None
) -> tuple[Targets, Tensor]:
    """The labels are int64 [G] with -1 for a blank, or float64 [G, T] with NaN.

    `others` are the columns that have another role. The `stored` targets of a run stand.
    """
    names = config.target
    task: str | None = config.task
    if stored:
        names, task = stored.names, stored.task
    if names:
        names = list(dict.fromkeys(find_column(records.columns, n, "--target") for n in names))
    elif records.label_problem:
        raise ValueError(records.label_problem)
    elif records.label_columns:
        names, task = records.label_columns, task or records.task
    else:
        names = _find(records, config, others)
    columns = [Column(records, name, config.decimal) for name in names]
    for column in columns:
        if not stored:
            clean_column(column, config.missing, task)
        if not column.counts:
            raise ValueError(f"the column {column.name!r} has no labels")
    task = task or _guess_task(columns)

    if task == "regression":
        if config.positive:
            raise ValueError("--positive names a class, and the task is regression")
        for column in columns:
            column.require_numbers("correct it, or name it with --missing")
        rows = [[math.nan if v is None else v for v in column.values] for column in columns]
        return Targets(task, names, []), torch.tensor(rows, dtype=torch.float64).T
    if task == "classification" and len(columns) > 1:
        raise ValueError(f"classification takes one target column, got {listed(names)}")

    classes = [_classes(column, task) for column in columns]
    _put_positive_last(classes, names, config.positive or [], task)
    codes = []
    for column, values in zip(columns, classes, strict=True):
        position = {value: i for i, value in enumerate(values)}
        codes.append([position.get(value, -1) for value in column.values])
    y = torch.tensor(codes).T
    targets = Targets(task, names, [list(map(class_name, each)) for each in classes])
    return targets, y[:, 0] if task == "classification" else y.double().where(y >= 0, math.nan)


def clean_column(column: Column, missing: Sequence[str] | None, task: str | None) -> None:
    marks = words.missing_marks(column, missing)
    words.blank_out(
        column, [None, *marks], "that are taken as missing (--missing lists such marks)"
    )
    words.merge_spellings(column)
    if task in (None, "regression") and not column.unclear:
        total, odd = column.counts.total(), sum(column.counts[word] for word in column.words)
        slips = sum(column.counts[word] for word in column.words if not words.is_bound(word))
        many = len(column.numbers) > 2 or task  # else they may be classes beside 0 and 1
        if odd < total / 2 and (slips if many else odd) <= max(1, ODD_SHARE * total):
            words.blank_out(column, column.words, "that are no plain numbers, and are not used")
    for value in _SENTINELS:
        if value in column.counts and missing is None:
            cause = f"the column {column.name!r} has {column.place_of(value)}"
            warnings.warn(f"{cause}: if it means missing, pass --missing", stacklevel=2)


def _is_binary(column: Column) -> bool:
    if column.words:
        return not column.numbers and len(column.words) == 2
    return set(column.numbers) <= {0, 1} or set(column.numbers) == {-1, 1}


def _find(records: Records, config: DataConfig, others: Collection[str]) -> list[str]:
    """The column that is named like labels, or else all that have no other role."""
    free = [name for name in records.columns if name not in others]
    named = [name for name in free if _LABEL_NAME.fullmatch(plain_name(name))]
    # A node's other columns are its features.
    possible = [name for name in free if records.inputs != "nodes" and not is_bookkeeping(name)]
    columns = {name: Column(records, name, config.decimal) for name in {*possible, *named}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # those that are chosen are cleaned again
        for column in columns.values():
            clean_column(column, config.missing, config.task)
    possible = [name for name in possible if columns[name].counts]
    if possible and all(_is_binary(columns[name]) for name in possible) and len(named) != 1:
        return possible
    if len(found := named or possible) != 1:
        cause = "several columns could hold the labels" if found else "no column holds labels"
        raise ValueError(f"{cause}: pick with --target from {listed(free, 40)}")

    chosen = columns[found[0]]
    rest = [name for name in possible if name != chosen.name and len(columns[name].counts) > 1]
    # In chemistry a "target" is also the protein that was measured against.
    protein = records.molecules and "target" in plain_name(chosen.name) and chosen.words
    if rest and protein and not any(map(words.is_negative, chosen.words)):
        raise ValueError(
            f"the column {chosen.name!r} holds words such as {chosen.words[0]!r}, and may say "
            f"what was measured against: pick with --target from {listed([*found, *rest], 40)}"
        )
    if rest:
        warnings.warn(
            f"the target is {chosen.name!r}, by its name; --target could also pick {listed(rest)}",
            stacklevel=2,
        )
    return found


def _guess_task(columns: list[Column]) -> str:
    for column in columns:
        amounts = [word for word in column.words if words.is_amount(word) or words.is_bound(word)]
        if len(column.words) > 2 and all(re.fullmatch(r"[\d.,]+ \S+", w) for w in column.words):
            amounts = column.words  # in a unit that is not known
        bins = len(column.words) <= 5 and all(map(words.is_bound, column.words))
        if amounts and not bins:
            raise ValueError(
                f"the column {column.name!r} has {column.place_of(amounts[0])}, which is no "
                "number: write amounts in one unit and without it, or pass --task classification"
            )
    if len(columns) > 1:
        if all(map(_is_binary, columns)):
            return "multilabel"
        if any(column.unclear or not column.whole for column in columns):
            return "regression"
        raise ValueError(
            f"the columns {listed(c.name for c in columns)} are not all binary: pick one with "
            "--target, name a third value with --missing, or pass --task regression"
        )
    (column,) = columns
    distinct, rows = len(column.counts), column.counts.total()
    if column.numbers or column.unclear:
        column.require_numbers("name it with --missing, or pass --task classification")
    if not column.whole:
        return "regression"
    if distinct > MOST_GUESSED_CLASSES or (distinct > 2 and distinct > rows / 2):
        if column.numbers and distinct > rows / 5:
            return "regression"
        if column.numbers or distinct > rows / 2:
            raise ValueError(
                f"the column {column.name!r} has {distinct} different values in {rows} rows: pass "
                "--task classification or --task regression, or another --target"
            )
    if column.numbers and distinct > 2 and any(re.search("[.,]", c) for c in column.distinct):
        warnings.warn(
            f"the column {column.name!r} holds only the whole numbers "
            f"{listed(map(class_name, sorted(column.numbers)))}, which are taken as classes; pass "
            "--task regression if they are amounts",
            stacklevel=2,
        )
    return "classification"


def _classes(column: Column, task: str) -> list[Value]:
    """Numbers by size, and words by the alphabet, but one like "no" first."""
    if task == "multilabel" and not column.words and set(column.numbers) <= {0, 1}:
        return [0.0, 1.0]
    ordered = sorted(column.words, key=lambda word: (not words.is_negative(word), word.casefold()))
    classes: list[Value] = [*sorted(column.numbers), *ordered]
    most = 2 if task == "multilabel" else MOST_CLASSES
    if not 2 <= len(classes) <= most:
        wanted = "2" if most == 2 else f"2 to {most}"
        raise ValueError(
            f"the column {column.name!r} needs {wanted} classes, and has {len(classes)}: "
            f"{listed(map(class_name, classes), 6)}"
        )
    others = [value for value in classes if words.answer(value) is None]
    beside_answers = len(classes) - len(others) == 2 and (column.words or others == [-1])
    doubtful = [w for w in column.words if column.counts[w] == 1 or spelling(w) == "none"]
    if len(classes) > 2 and (odd := doubtful or (others if beside_answers else [])):
        cause = f"{column.place_of(odd[0])} is a class of its own"
        warnings.warn(f"{cause}: correct it if it is a typo, or see --missing", stacklevel=2)
    return classes


def _put_positive_last(
    classes: list[list[Value]], names: list[str], positive: Sequence[str], task: str
) -> None:
    wanted, unused = set(map(spelling, positive)), set(map(spelling, positive))
    for name, values in zip(names, classes, strict=True):
        chosen = [value for value in values if spelling(class_name(value)) in wanted]
        if chosen and (len(chosen), len(values)) != (1, 2):
            raise ValueError(
                f"--positive takes one of two classes, and the column {name!r} has "
                f"{listed(map(class_name, values))}"
            )
        if chosen:
            values.sort(key=chosen.__contains__)
            unused.discard(spelling(class_name(chosen[0])))
        elif (
            task == "multilabel" and isinstance(values[0], str) and not words.is_negative(values[0])
        ):
            warnings.warn(
                f"the probability for {name!r} is that of {values[1]!r}; --positive can choose "
                f"{values[0]!r}",
                stacklevel=2,
            )
    if unused:
        known = dict.fromkeys(class_name(value) for values in classes for value in values)
        raise ValueError(f"--positive: {listed(unused)} is none of the classes {listed(known)}")


def warn_of_qualifiers(records: Records, rows: list[int], use: str = "trained on") -> None:
    """Of other columns by which the amounts in `rows` are only bounds, or not comparable."""
    for name, cells in records.columns.items():
        counts = Counter(cells[row] for row in rows if cells[row])
        relations = {cell: _RELATION.fullmatch(cell) for cell in counts}
        bounds = sum(counts[cell] for cell, match in relations.items() if match and not match[1])
        if "censored" in words_of(name):
            bounds = sum(
                count for cell, count in counts.items() if words.answer(cell) or cell == "1"
            )
        if bounds:
            warnings.warn(
                f"by the column {name!r}, {bounds} of {len(rows)} amounts are only bounds, and "
                f"they are {use} as exact: remove those rows if that is not meant",
                stacklevel=2,
            )
        elif _UNIT_NAME.fullmatch(plain_name(name)) and len(counts) > 1:
            mixed = ", ".join(f"{count} of {cell!r}" for cell, count in counts.most_common(5))
            warnings.warn(
                f"the column {name!r} mixes {mixed}, and the amounts are {use} as they are: "
                "convert or remove rows if it describes the target",
                stacklevel=2,
            )
