"""Which split a run takes: the one that is asked for, the data's own, or one of moefast's."""

import warnings
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from moefast.data.config import DataConfig
from moefast.data.formats.records import Records, StoredSplit
from moefast.data.formats.table import Table, listed
from moefast.data.user import given_splits as given
from moefast.data.user.columns import Column
from moefast.data.user.names import find_column, plain_name
from moefast.data.user.splits_on_disk import split_at

# The first of each is the default.
RULES = {
    "molecules": ("scaffold", "size", "random", "random-scaffold"),
    "graphs": ("size", "scaffold", "random", "random-scaffold"),
    "nodes": ("random", "degree"),
}


class Choice(NamedTuple):
    rule: str  # one of RULES, or in words where the split comes from
    column: Column | None  # each row's value, unless it is one of RULES
    reserved: list[str]  # the columns that hold splits, and so neither labels nor features


def choose_split(records: Records, config: DataConfig, taken: Collection[str]) -> Choice:
    """The split that was asked for, or else the data's own; ours only if it has none."""
    rules, asked = RULES[records.inputs], config.split
    columns, masks = given.splits_in_columns(records, taken)
    reserved, stored = [*columns, *masks], dict(records.stored_splits)
    if masks and not config.split_values:
        stored[next(iter(masks))] = StoredSplit(partial(given.rows_of_masks, records, masks))
    offered = [*columns, *(name for name in stored if _may_belong(name, stored[name], records))]
    offered += [name for name in masks if config.split_values]

    if asked is None and config.folds:
        asked = "scaffold" if records.molecules else "random"
    elif asked is None and offered:
        asked = _the_one(offered, stored, rules[0])
    elif asked in masks and not config.split_values:
        asked = next(iter(masks))
    asked = asked or rules[0]
    asked = next((name for name in (f"split/{asked}", f"splits/{asked}") if name in stored), asked)

    column = None
    if asked in stored or (asked not in (*rules, *records.columns) and _is_path(asked)):
        split = stored.get(asked) or split_at(Path(asked).expanduser(), config.encoding)
        named = asked if asked in stored else Path(asked).name
        rule = listed(masks if asked in masks else [named])
        try:
            cells = _cells(split, records)
        except ValueError as error:
            advice = f"--split {rules[0]} would take moefast's own"
            raise ValueError(f"cannot split by {rule}: {error}; {advice}") from error
        column = Column(replace(records, columns={"split": cells}), "split")
        offered = [name for name in offered if Path(name).name != Path(asked).name]
    elif (rule := asked) not in rules:
        flag = f"--split takes {', '.join([*rules, *stored])}, a path or a column"
        asked = find_column(records.columns, asked, flag)
        rule, column = f"the column {asked!r}", Column(records, asked, config.decimal)
        reserved.append(asked)
        offered = [name for name in offered if name != asked]
    if offered:
        message = f"the split is by {rule}, and the data's {listed(offered)} is not used"
        warnings.warn(message, stacklevel=2)
    if column is None and (config.split_values or config.date_format):
        raise ValueError("--split-values and --date-format need a column as --split")
    return Choice(rule, column, reserved)


def _the_one(offered: list[str], stored: dict[str, StoredSplit], default: str) -> str:
    usual = [name for name in offered if plain_name(name) == "split"] or offered
    if len(usual) == 1 and (usual[0] not in stored or stored[usual[0]].certain):
        return usual[0]
    found = "several splits" if len(usual) > 1 else "what may be its split"
    raise ValueError(
        f"the data comes with {found}: pass --split with one of {listed(usual)}, or with {default} "
        "for moefast's own"
    )


def _is_path(name: str) -> bool:
    try:
        return Path(name).expanduser().exists()
    except (OSError, RuntimeError):  # no name of a file
        return False


def _cells(split: StoredSplit, records: Records) -> list[str]:
    if isinstance(content := split.read(), Table):
        return given.cells_by_key(content, records)
    # TU's files number the graphs from 1, and the splits that people add do either.
    of_tu = records.unit == "graph" and isinstance(records.numbers, range)
    return given.split_cells(content, len(records), from_one=of_tu)


def _may_belong(name: str, split: StoredSplit, records: Records) -> bool:
    """A file beside the data is another's if it does not fit the rows."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return split.certain or bool(_cells(split, records))
    except ValueError as error:
        warnings.warn(f"{name!r} beside the data is not taken for its split: {error}", stacklevel=2)
        return False
