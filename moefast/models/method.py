"""What the training loop needs from a method."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from moefast.data.schema import Schema
from moefast.nn.norm import statistics_momentum


class Method(nn.Module):
    """A module built as `cls(in_channels, num_classes, **options)`.

    `forward(batch)` returns an object with `.logits`. The other members are hooks.
    """

    Config: ClassVar[type]  # a dataclass of the options; each field becomes a flag

    @classmethod
    def implied_options(cls, chosen: dict[str, Any], schema: Schema) -> dict[str, Any]:
        """Defaults that follow from the data, and from the run's other options."""
        return {}

    @classmethod
    def evens_classes(cls, config: Any) -> bool:
        """Whether its loss leaves the classes' prior out of the logits."""
        return False

    def loss(self, out: Any, y: Tensor) -> Any:
        """A named tuple of scalars, of which `.total` is minimised."""
        raise NotImplementedError

    def total_epochs(self, epochs: int) -> int:
        """`epochs` and those of any further stage."""
        return epochs

    def start_epoch(self, epoch: int, epochs: int) -> str:
        """Enter the stage of this epoch, counted from 0, and return the stage's name."""
        return ""

    def diagnostics(self, out: Any) -> dict[str, Tensor]:
        """Values [B, ...] to report as means over a split's graphs; NaN is left out."""
        return {}

    @torch.no_grad()
    def refresh_batch_norm(self, batches: Iterable[Any]) -> None:
        """Recompute the running statistics as the plain average over some training batches.

        Everything else runs as in evaluation. On featureless graphs, moving averages lag the
        weights so much that accuracy swings by tens of points.
        """
        was_training = self.training
        self.eval()
        try:
            with statistics_momentum(self, None) as trackers:
                for tracker in trackers:
                    tracker.train()
                for batch in batches:
                    self(batch)
        finally:
            self.train(was_training)
