"""How much a score would move with another sample of the same kind of rows."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moefast.training.scoring import Scorer

RESAMPLES, CONFIDENCE = 1000, 0.95
COUNTS_AT_ONCE = 1 << 22


class Score(NamedTuple):
    """A metric, and the ends of its bootstrap interval. All are NaN where it is not defined."""

    value: float
    low: float
    high: float


def resamples(rows: int) -> Iterator[Tensor]:
    """How often each row is drawn [B, rows], in blocks. Every call gives the same draws."""
    generator, block = torch.Generator().manual_seed(0), max(1, COUNTS_AT_ONCE // rows)
    for start in range(0, RESAMPLES, block):
        drawn = torch.randint(rows, (min(block, RESAMPLES - start), rows), generator=generator)
        yield torch.zeros(drawn.shape, dtype=torch.float64).scatter_(1, drawn, 1, reduce="add")


def bootstrap(scorer: Scorer, values: Tensor, y: Tensor) -> tuple[Score, list[Score]]:
    """The mean over the scorer's columns, and each of them, with percentile intervals.

    A resample in which a column's metric is not defined is left out for that column.
    """
    blocks = [scorer.by_column(values, y, counts) for counts in resamples(len(y))]
    table = torch.cat([scorer.by_column(values, y), *blocks])
    table = torch.cat([table.nanmean(1, keepdim=True), table], 1)
    ends = table[1:].nanquantile(table.new_tensor([1 - CONFIDENCE, 1 + CONFIDENCE]) / 2, dim=0)
    mean, *columns = (Score(*each) for each in torch.cat([table[:1], ends]).T.tolist())
    return mean, columns
