"""Random splits that never divide a group, and the folds of a cross-validation."""

import heapq
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moefast.data.splits import MAX_ENVIRONMENTS, SPLITS, Shares, shuffled

LARGE_GROUP = 0.25  # of the smallest part


def deal(groups: Tensor, shares: Sequence[float], rng: np.random.Generator) -> Tensor:
    """Each row's part. A group goes to the part that is furthest below its share of the rows.

    Large groups go first, since nothing could even them out later, and the rest in random order.
    No part stays empty while there are groups enough.
    """
    _, member, sizes = groups.unique(return_inverse=True, return_counts=True)
    wanted = [share / sum(shares) * len(groups) for share in shares]
    order = shuffled(torch.arange(len(sizes)), rng)
    large = sizes[order].where(sizes[order] > LARGE_GROUP * min(wanted), 0)
    order = order[large.argsort(descending=True, stable=True)]
    surplus = sorted((-rows, part) for part, rows in enumerate(wanted))
    empty, parts = set(range(len(shares))), list[int]()
    for size in sizes[order].tolist():
        if len(order) - len(parts) == len(empty):
            surplus = sorted(entry for entry in surplus if entry[1] in empty)
        rows, part = surplus[0]
        heapq.heapreplace(surplus, (rows + size, part))
        empty.discard(part)
        parts.append(part)
    return torch.tensor(parts)[order.argsort()][member]


def group_split(groups: Tensor, shares: Shares, rng: np.random.Generator) -> dict[str, Tensor]:
    """Positions in `groups`. The ID splits are rows of the training groups."""
    wanted = {"train": shares.pool, "val": shares.val, "test": shares.test}
    wanted = {name: share for name, share in wanted.items() if share}
    _require_groups(groups, len(wanted))
    part = deal(groups, list(wanted.values()), rng)
    splits = {name: _where(part == i) for i, name in enumerate(wanted)}
    return splits | with_id_splits(splits["train"], shares, rng)


def with_id_splits(pool: Tensor, shares: Shares, rng: np.random.Generator) -> dict[str, Tensor]:
    """The pool as `train`, and as those ID splits that have a share."""
    held = [round(len(pool) * share / shares.pool) for share in (shares.id_val, shares.id_test)]
    parts = shuffled(pool, rng).split([max(len(pool) - sum(held), 0), *held])
    return {name: part.clone() for name, part in zip(SPLITS[:3], parts, strict=True)}


def group_fold(
    groups: Tensor, folds: int, fold: int, shares: Shares, rng: np.random.Generator
) -> dict[str, Tensor]:
    """With as many groups as folds, fold i tests on group i."""
    count = _require_groups(groups, max(folds, 3))
    part = groups.unique(return_inverse=True)[1]
    tested = (part if count == folds else deal(groups, [1] * folds, rng)) == fold
    rest = _where(~tested)
    _require_groups(groups[rest], 2, f"outside fold {fold} ")
    rng = rng.spawn(folds)[fold]  # or all folds would choose much the same val
    splits = group_split(groups[rest], shares._replace(test=0), rng)
    return {name: rest[index] for name, index in splits.items()} | {"test": _where(tested)}


def random_fold(
    classes: Tensor, folds: int, fold: int, shares: Shares, rng: np.random.Generator
) -> dict[str, Tensor]:
    """Each class is spread evenly over the folds, and over train and val."""
    _require_groups(torch.arange(len(classes)), 2 * folds, unit="rows")
    order = shuffled(torch.arange(len(classes)), rng)
    order = order[classes[order].argsort(stable=True)]
    tested = torch.arange(len(order)) % folds == fold
    rest = order[~tested]
    size = min(max(1, round(shares.val * len(order))), len(rest) - 1)
    is_val = torch.zeros(len(rest), dtype=torch.bool)
    is_val[((torch.arange(size) * folds + fold) * len(rest)) // (size * folds)] = True
    return with_id_splits(rest[~is_val], shares, rng) | {"val": rest[is_val], "test": order[tested]}


def group_environments(
    groups: Tensor, splits: dict[str, Tensor], rng: np.random.Generator
) -> Tensor:
    """Sets of whole training groups, of like sizes; -1 for the other rows."""
    env_id, train = torch.full((len(groups),), -1), splits["train"]
    count = min(MAX_ENVIRONMENTS, len(groups[train].unique()))
    env_id[train] = deal(groups[train], [1] * count, rng) if count else 0
    return env_id


def _require_groups(groups: Tensor, fewest: int, where: str = "", unit: str = "groups") -> int:
    if (count := len(groups.unique())) < fewest:
        raise ValueError(f"it needs {fewest} {unit}, and {where}there are {count}")
    return count


def _where(mask: Tensor) -> Tensor:
    return mask.nonzero().flatten()
