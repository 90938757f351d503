"""How far graphs or nodes lie from those of a training split, judged without a model.

Stored calibrations depend on these distances: a change here needs a new version of that format.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moefast.data import traits
from moefast.data.graphs import Graphs
from moefast.data.schema import Schema

MOST_KEPT, MOST_PROBES, ROWS_AT_ONCE = 5000, 1000, 250
NEIGHBOURS = 5
USUAL_SHARE = 0.95  # of the training-like rows, those that are not called novel
WEIGHTS = {"fragments": 1.0, "counts": 1.0, "features": 0.5, "size": 0.5}
# Where most rows have a twin, the distance to the nearest one is no measure of anything.
LEAST_SHARE_OF_MEAN, LEAST_UNIT = 0.1, 1e-3


class Profile(NamedTuple):
    size: Tensor  # [n], the logarithm of the nodes, or of a node's degree
    features: Tensor  # [n, F]
    counts: Tensor  # [n, fragments]; a network's nodes have none

    def select(self, index: Tensor) -> "Profile":
        return Profile(*(part[index] for part in self))


class Nearest(NamedTuple):
    novelty: Tensor  # [n], beyond 1 for a row that is unlike the training rows
    rows: Tensor  # [n, k], the most similar training rows


def sample(rows: Tensor, most: int) -> Tensor:
    """The same rows each time, and no draw from the caller's generator."""
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return rows.sort().values[order[:most]]


def profiles(graphs: Graphs, rows: Tensor, schema: Schema) -> Iterator[Profile]:
    """In pieces, since the fragments of a whole file would not fit in memory."""
    if graphs.links is not None:
        size, features = traits.degrees(graphs).log1p(), traits.features_of(graphs, schema)
        whole = Profile(size, features, features[:, :0])
        yield from map(whole.select, rows.split(ROWS_AT_ONCE))
        return
    for part in map(graphs.select, rows.split(ROWS_AT_ONCE)):
        size = part.node_ptr.diff().log1p()
        yield Profile(size, traits.features_of(part, schema), traits.fragments_of(part))


class Likeness:
    """A sample of the training rows, and how far apart such rows usually lie."""

    def __init__(self, graphs: Graphs, train: Tensor, schema: Schema) -> None:
        self.schema, self.rows = schema, sample(train, MOST_KEPT)
        kept = Profile(*map(torch.cat, zip(*profiles(graphs, self.rows, schema), strict=True)))
        low, high = kept.features.double().aminmax(dim=0)
        self.low, self.range = low, (high - low).where(high > low, 1)
        self.size, self.features = kept.size.median(), self._scaled(kept.features)
        self.counts = kept.counts.T.contiguous()
        self.present = self.counts.sign()
        self.totals = self.present.sum(0), self.counts.square().sum(0)

        # No model has seen these rows, so leaving one out of the sample holds it out.
        own = torch.arange(min(len(self.rows), MOST_PROBES))
        squares = self._squares(kept.select(own))
        itself = torch.zeros(len(own), len(self.rows)).fill_diagonal_(torch.inf)
        self.units = {name: _unit(each, itself) for name, each in squares.items()}
        self.limit = _unit(joined := self._joined(squares), itself)
        self.held_out = ((joined + itself).amin(1) / self.limit).sqrt().double()  # their novelty

    def nearest(self, graphs: Graphs, rows: Tensor) -> Nearest:
        novelty, neighbours = [], []
        for profile in profiles(graphs, rows, self.schema):
            joined = self._joined(self._squares(profile))
            novelty.append((joined.amin(1) / self.limit).sqrt().double())
            # Adding 1 drops the rounding errors that would break ties otherwise in each batch.
            closest = (joined + 1).topk(min(NEIGHBOURS, len(self.rows)), largest=False)
            neighbours.append(self.rows[closest.indices])
        return Nearest(torch.cat(novelty), torch.cat(neighbours))

    def _scaled(self, features: Tensor) -> Tensor:
        return (features.double() - self.low) / self.range

    def _squares(self, new: Profile) -> dict[str, Tensor]:
        """Each respect's squared distances from the sample, [n, kept] or [n, 1]."""
        squares = {"size": (new.size - self.size).square()[:, None]}
        if new.features.size(1):
            distances = torch.cdist(self._scaled(new.features), self.features)
            squares["features"] = distances.square().float()
        if new.counts.size(1):
            counts, present = new.counts, new.counts.sign()
            shared = present.to_sparse() @ self.present
            either = present.sum(1, keepdim=True) + self.totals[0] - shared
            squares["fragments"] = (1 - shared / either.clamp(min=1)).square()
            lengths = counts.square().sum(1, keepdim=True) + self.totals[1]
            squares["counts"] = (lengths - 2 * (counts.to_sparse() @ self.counts)).clamp(min=0)
        return squares

    def _joined(self, squares: dict[str, Tensor]) -> Tensor:
        total = torch.zeros(len(squares["size"]), len(self.rows))
        for name, each in squares.items():
            total.add_(each, alpha=WEIGHTS[name] ** 2 / self.units[name])
        return total


def _unit(squares: Tensor, itself: Tensor) -> float:
    """The squared distance within which most training rows have another."""
    usual = (squares + itself).amin(1).quantile(USUAL_SHARE, interpolation="higher")
    return max(float(usual), LEAST_SHARE_OF_MEAN**2 * float(squares.mean()), LEAST_UNIT**2)
