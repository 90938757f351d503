"""GOOD's rules for dividing a dataset."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

SPLITS = ("train", "id_val", "id_test", "val", "test")
MAX_ENVIRONMENTS = 10


class Shares(NamedTuple):
    """Each split's share of all rows."""

    train: float
    val: float
    test: float
    id_val: float = 0.0
    id_test: float = 0.0

    @property
    def pool(self) -> float:
        """The rows that are like the training rows."""
        return self.train + self.id_val + self.id_test


def carve(pool: Tensor, held_out: int, rng: np.random.Generator) -> dict[str, Tensor]:
    """Shuffle the training pool and set `held_out` items aside for each ID split."""
    parts = shuffled(pool, rng).split([len(pool) - 2 * held_out, held_out, held_out])
    return {name: part.clone() for name, part in zip(SPLITS[:3], parts, strict=True)}


def random_split(rows: Tensor, val: int, test: int, rng: np.random.Generator) -> dict[str, Tensor]:
    parts = shuffled(rows, rng).split([len(rows) - val - test, val, test])
    return dict(zip(("train", "val", "test"), parts, strict=True))


def shuffled(rows: Tensor, rng: np.random.Generator) -> Tensor:
    return rows[torch.from_numpy(rng.permutation(len(rows)))]


def ranks(values: Sequence[Any]) -> Tensor:
    """Each value's place, from 0, among the distinct values in sorted order."""
    rank = {value: i for i, value in enumerate(sorted(set(values)))}
    return torch.tensor([rank[value] for value in values])


def covariate_split(
    domain: Tensor,
    pool_share: float,
    val_share: float,
    id_size: float,
    rng: np.random.Generator,
    fit: bool = False,
    with_test: bool = True,
) -> tuple[dict[str, Tensor], Tensor]:
    """Train on low domain values and test on high ones, never dividing a value.

    `id_size` is a number of items, or a float that is a share of the pool. With `fit`, a cut moves
    down if the last values are too common to leave one for `val` and one for `test`.

    Returns the splits and each item's training environment (-1 outside the pool).
    """
    values, order = domain.sort(stable=True)
    total = len(order)
    changes = (values.diff().nonzero().flatten() + 1).tolist()

    def next_change(position: int) -> int:
        return next((change for change in changes if change >= position), total)

    val_start = next_change(int(pool_share * total))
    if fit and len(changes) > 1:
        val_start = min(val_start, changes[-2 if with_test else -1])
    elif not with_test and changes:
        val_start = changes[0]
    test_start = next_change(max(int((pool_share + val_share) * total), val_start + 1))
    if fit and len(changes) > 1:
        test_start = min(test_start, changes[-1])
    test_start = test_start if with_test else total
    if (test_start if with_test else val_start) == total:
        raise ValueError(
            f"{total} graphs with {len(changes) + 1} distinct domain values are too few for "
            "a covariate split"
        )

    env_id = torch.full((total,), -1)
    start = 0
    for environment in range(MAX_ENVIRONMENTS):
        env_id[order[start:val_start]] = environment
        start = next_change(max((environment + 1) * (val_start // MAX_ENVIRONMENTS), start + 1))

    held_out = id_size if isinstance(id_size, int) else int(id_size * val_start)
    splits = carve(order[:val_start], held_out, rng)
    return splits | {"val": order[val_start:test_start], "test": order[test_start:]}, env_id
