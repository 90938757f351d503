"""Dividing users' own graphs by size, by scaffold, at random, or by a column."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from moefast.data.config import DataConfig
from moefast.data.formats import molecules
from moefast.data.formats.records import Records
from moefast.data.splits import SPLITS, Shares, covariate_split, random_split, ranks, shuffled
from moefast.data.user import given_splits as given
from moefast.data.user import group_splits
from moefast.data.user.columns import Column
from moefast.data.user.label_words import missing_marks
from moefast.data.user.reports import places
from moefast.data.user.split_choice import Choice
from moefast.data.user.split_keys import alphabetical_keys, common_first, split_keys

FEWEST_GRAPHS = 10
HELD_OUT = 0.1  # for each of val and test, and of the rest for each ID split
USUAL_SHARES = Shares(0.64, HELD_OUT, HELD_OUT, 0.08, 0.08)


class Division(NamedTuple):
    splits: dict[str, Tensor]
    env_id: Tensor  # [G], -1 where the split gives none
    notes: list[str]


def split_records(
    records: Records, rows: Tensor, choice: Choice, config: DataConfig, alphabetical: bool = False
) -> Division:
    """Divide `rows`. Runs of revision 1 ranked all words as `alphabetical`, and keep that split."""
    _require_rows(records, rows)
    rng, env_id = np.random.default_rng(config.data_seed), torch.full((len(records),), -1)
    (rule, column, _), shares = choice, config.shares()
    if rule == "random" and shares:
        every = torch.arange(len(rows))
        return Division(_rows_at(rows, group_splits.group_split(every, shares, rng)), env_id, [])
    if rule == "random":
        held_out = max(1, int(HELD_OUT * len(rows)))
        return Division(random_split(rows, held_out, held_out, rng), env_id, [])
    if rule == "random-scaffold":
        groups = _domain(records, rows, rule)
        with _naming(choice, "try --split random"):
            parts = group_splits.group_split(groups, shares or USUAL_SHARES, rng)
        env_id[rows] = group_splits.group_environments(groups, parts, rng)
        return Division(_rows_at(rows, parts), env_id, [])
    if column is None:
        domain = _domain(records, rows, rule)
        splits, env_id[rows] = _ordered_splits(rows, domain, choice, shares, rng)
        others = "--split random-scaffold or --folds" if rule == "scaffold" else "--folds"
        note = f"by {rule}, val and test are the same for every --data-seed; {others} gives others"
        return Division(splits, env_id, [note] if config.data_seed else [])

    keys, named = alphabetical_keys(column) if alphabetical else split_keys(column, rule, config)
    rows, notes = _rows_with_keys(records, rows, keys, rule)
    chosen = [keys[row] for row in rows.tolist()]
    if named:
        if shares:
            raise ValueError(f"--split-sizes cannot go with {rule}, which names each row's part")
        splits, more = _named_splits(rows, chosen, rule, rng)
        return Division(splits, env_id, notes + more)

    splits, env_id[rows] = _ordered_splits(rows, ranks(chosen), choice, shares, rng)
    outcome = f"{rule} gives {_spans(splits, column, keys)}"
    if alphabetical or not given.is_split_name(column.name) or len(set(chosen)) > given.MOST_PARTS:
        return Division(splits, env_id, [*notes, outcome])
    # Numbers of folds or parts need not be meant as an order.
    if len(splits["train"]) < max(len(splits["val"]), len(splits.get("test", ()))):
        raise ValueError(f"in rising order {outcome}: name the parts with --split-values")
    warnings.warn(f"in rising order {outcome}; --split-values can name others", stacklevel=2)
    return Division(splits, env_id, notes)


def fold_records(
    records: Records, rows: Tensor, choice: Choice, config: DataConfig, classes: Tensor
) -> Division:
    """The split of one fold. Each scaffold, or each value of a column, is a group."""
    _require_rows(records, rows)
    (rule, column, _), folds, fold = choice, config.folds, config.fold
    if fold is None:
        raise ValueError(
            "only train and cross_validate take all --folds at once: pick one with --fold"
        )
    if config.split_values or config.date_format or (column is None and rule in ("size", "degree")):
        raise ValueError(
            "--folds are random, by scaffold, or by the groups in a column; they follow no order, "
            "and no --split-values"
        )
    rng, env_id = np.random.default_rng(config.data_seed), torch.full((len(records),), -1)
    shares = config.shares() or Shares(1 - HELD_OUT - 1 / folds, HELD_OUT, 1 / folds)
    notes: list[str] = []
    if column is not None:
        column.replace(dict.fromkeys(missing_marks(column, None)))
        keys = [None if v is None else (isinstance(v, str), v) for v in column.values]
        rows, notes = _rows_with_keys(records, rows, keys, rule)
        groups = ranks([keys[row] for row in rows.tolist()])
    elif rule != "random":
        groups = _domain(records, rows, rule)
    with _naming(choice, "try fewer --folds, or another --split"):
        if rule == "random":
            parts = group_splits.random_fold(classes[rows], folds, fold, shares, rng)
        else:
            parts = group_splits.group_fold(groups, folds, fold, shares, rng)
            env_id[rows] = group_splits.group_environments(groups, parts, rng)
    return Division(_rows_at(rows, parts), env_id, notes)


def _require_rows(records: Records, rows: Tensor) -> None:
    if len(rows) < FEWEST_GRAPHS:
        unit = "nodes" if records.inputs == "nodes" else "graphs"
        raise ValueError(f"training needs {FEWEST_GRAPHS} {unit} with a label, and has {len(rows)}")


def _rows_with_keys(
    records: Records, rows: Tensor, keys: list[Any], rule: str
) -> tuple[Tensor, list[str]]:
    """Those that the split's column places, and a note on the others."""
    notes = []
    if lost := [row for row in rows.tolist() if keys[row] is None]:
        cause = f"{rule} puts {len(lost)} rows in no split ({places(records, lost)})"
        if len(lost) == len(rows):
            raise ValueError(cause)
        if records.inputs == "nodes":  # where it is usual
            notes.append(f"{cause}, and they only pass messages")
        else:
            warnings.warn(f"{cause}, and they are left out", stacklevel=2)
    return rows[torch.tensor([keys[row] is not None for row in rows.tolist()])], notes


@contextmanager
def _naming(choice: Choice, advice: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot split by {choice.rule}: {error}; {advice}") from error


def _rows_at(rows: Tensor, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    if not len(parts["train"]):
        raise ValueError("the split leaves no row to train on: see --split-sizes")
    return {name: rows[index] for name, index in parts.items() if len(index)}


def _ordered_splits(
    rows: Tensor, domain: Tensor, choice: Choice, shares: Shares | None, rng: np.random.Generator
) -> tuple[dict[str, Tensor], Tensor]:
    advice = "--split random" if choice.column is None else "--split-values or --split random"
    with _naming(choice, f"try {advice}"):
        if shares is None:
            usual = 1 - 2 * HELD_OUT, HELD_OUT, HELD_OUT
            parts, env_id = covariate_split(domain, *usual, rng, fit=True)
        else:
            # Rounded, so that sums of shares cut where the same plain numbers would.
            cuts = round(shares.pool, 12), round(shares.val, 12), 0
            parts, env_id = covariate_split(domain, *cuts, rng, True, with_test=shares.test > 0)
            parts |= group_splits.with_id_splits(parts["train"], shares, rng)
    return _rows_at(rows, parts), env_id


def _spans(splits: dict[str, Tensor], column: Column, keys: list[Any]) -> str:
    """Such as "train '2001' to '2008', val '2009', test '2010'"."""
    spans = []
    for name in filter(splits.__contains__, ("train", "val", "test")):
        ends = (end(splits[name].tolist(), key=keys.__getitem__) for end in (min, max))
        spans.append(f"{name} " + " to ".join(dict.fromkeys(repr(column.cells[r]) for r in ends)))
    return ", ".join(spans)


def _domain(records: Records, rows: Tensor, rule: str) -> Tensor:
    if records.graphs.links is not None:
        return records.graphs.links.flatten().bincount(minlength=len(records))[rows]
    if rule == "size":
        return records.graphs.node_ptr.diff()[rows]
    if not records.molecules or (smiles := records.graphs.texts) is None:
        raise ValueError(f"--split {rule} needs molecules, from a table or an SDF file")
    scaffolds = records.scaffolds or molecules.featurise(smiles, with_scaffolds=True).scaffolds
    assert scaffolds is not None
    return ranks(common_first([scaffolds[row] for row in rows.tolist()]))


def _named_splits(
    rows: Tensor, names: list[str], rule: str, rng: np.random.Generator
) -> tuple[dict[str, Tensor], list[str]]:
    splits = {split: rows[torch.tensor([name == split for name in names])] for split in SPLITS}
    if len(splits["train"]) < 2:
        raise ValueError(f"{rule} must mark at least two rows with a label as 'train'")
    notes = [] if len(splits["test"]) else [f"{rule} has no test row with a label"]
    if not len(splits["val"]):
        pool = shuffled(splits["train"], rng)
        splits["val"], splits["train"] = pool.tensor_split([max(1, int(HELD_OUT * len(pool)))])
        notes.append(f"{rule} has no val rows, so a random tenth of train serves")
    return {name: index for name, index in splits.items() if len(index)}, notes


def environments(records: Records, column: str, train: Tensor) -> Tensor:
    """Each row's environment by a column's values; -1 outside the training split."""
    values = Column(records, column).values
    chosen = [values[row] for row in train.tolist()]
    if None in chosen:
        place = records.place(int(train[chosen.index(None)]))
        raise ValueError(f"the column {column!r} is blank in {place}")
    env_id = torch.full((len(records),), -1)
    first: dict[object, int] = {}
    env_id[train] = torch.tensor([first.setdefault(value, len(first)) for value in chosen])
    return env_id
