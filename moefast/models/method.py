"""What the training loop needs from a method."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from moefast.data.graphs import Dataset, GraphBatch
from moefast.data.loader import Loader
from moefast.data.schema import TASKS
from moefast.models.graph_encoder import GraphEncoder
from moefast.models.inputs import read_graph_attr
from moefast.nn.norm import RunningMoments, plain_batch_norms_averaging, statistics_momentum

Presets = dict[str, dict[str, Any]]
SearchSpace = dict[str, tuple[float, float] | list[Any]]  # a range, or a choice


def merged(*tables: Presets) -> Presets:
    """One table of presets from several. Rows with the same key are joined."""
    joined: Presets = {}
    for table in tables:
        for key, row in table.items():
            joined[key] = joined.get(key, {}) | row
    return joined


class Method(nn.Module):
    """A module built as `cls(in_channels, num_classes, **options)`.

    `forward(batch)` returns an object with `.logits`. The other members are hooks.
    """

    Config: ClassVar[type]  # a dataclass of the options; each field becomes a flag
    # Options by the words that must all describe a run: its dataset (or "own"), domain, shift,
    # level and recipe. Later entries win, and so do a subclass's.
    presets: ClassVar[Presets] = {}
    search_space: ClassVar[SearchSpace] = {}  # what `tune` tries, beside lr and batch_size
    levels: ClassVar[tuple[str, ...]] = ("graph",)
    tasks: ClassVar[tuple[str, ...]] = TASKS
    needs_environments: ClassVar[bool] = False
    phases: ClassVar[int] = 1  # optimiser steps on each batch
    static: ClassVar[bool] = False  # whether every step reaches all that trains
    # Whether it leaves a batch's padding out, and then never waits for the device. A subclass
    # does not inherit this, since its own code may do neither.
    takes_padding: ClassVar[bool] = False
    descends: ClassVar[bool] = True  # whether it learns by gradients, so that `tune` has work

    graph_channels = 0  # the inputs for whole graphs that it reads
    molecule_features = "none"  # the last of those
    graph_encoder: GraphEncoder  # if there are any

    # Set by the training loop. `epoch` is negative during `lead_epochs`; `progress` ends at 1.
    epoch, epochs, progress = 0, 1, 0.0

    @classmethod
    def input_defaults(cls, level: str | None, edge_channels: Any) -> dict[str, Any]:
        """Defaults that follow from the kind of graphs, in a run and in the constructor alike."""
        return {}

    @classmethod
    def implied_options(cls, chosen: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
        """Defaults that follow from the data, and from the run's other options."""
        return {}

    @classmethod
    def evens_classes(cls, config: Any) -> bool:
        """Whether its loss leaves the classes' prior out of the logits."""
        return False

    @property
    def expert_names(self) -> list[str]:
        """A name for each column of the output's `.gate`; empty for a method without experts."""
        return []

    @property
    def can_replay(self) -> bool:
        """Whether its steps on padded batches can be replayed as CUDA graphs."""
        return vars(type(self)).get("takes_padding", False)

    def prepare_step(self, collate: Callable[[], GraphBatch]) -> dict[str, Tensor]:
        """What the host decides anew for each replayed step, which finds it in `batch.prepared`.

        The names and shapes may depend only on the padded batch's shapes.
        """
        return {}

    def loss(self, out: Any, y: Tensor) -> Any:
        """A named tuple of scalars, of which `.total` is minimised."""
        raise NotImplementedError

    def training_loss(self, batch: Any, phase: int = 0) -> Any:
        """The loss of one optimiser step. Parameters that it does not reach are left alone."""
        return self.loss(self(batch), batch.y)

    def own_rates(self) -> dict[str, float]:
        """Learning rates other than the run's, by the name of the submodule or parameter."""
        return {}

    def rate_shares(self) -> dict[str, float]:
        """As `own_rates`, but as shares of the run's rate."""
        return {}

    def lead_epochs(self, epochs: int) -> int:
        """The number of unscored epochs that come first, such as those of an assistant model."""
        return 0

    def total_epochs(self, epochs: int) -> int:
        """The number of scored epochs: `epochs`, plus those of any stage that follows."""
        return epochs

    def start_epoch(self, epoch: int, epochs: int) -> str:
        """Enter the stage of this epoch, and return the stage's name."""
        self.epoch, self.epochs = epoch, epochs
        return ""

    def prepare_epoch(self, loader: Loader, train: Tensor, val: Tensor) -> Tensor:
        """The rows to train on. Whatever this keeps must follow from the weights and the seed,
        since no checkpoint holds it."""
        if self.graph_channels and (graph_attr := loader.graphs.graph_attr) is not None:
            self.graph_encoder.standardise_by(graph_attr[train])
        return train

    def accept_graph_inputs(self, channels: int) -> None:
        """From now on read this many columns of a batch's `graph_attr`."""
        config: Any = self.config
        sizes = getattr(config, "num_experts", 1), channels, config.hidden_channels
        self.graph_channels, self.graph_encoder = channels, GraphEncoder(*sizes, config.dropout)

    def graph_term(self, batch: Any) -> Tensor | None:
        """What the inputs for whole graphs add to the pooled vectors, [K, B, H]."""
        if not self.graph_channels:
            return None
        return self.graph_encoder(self.graph_inputs(batch, self.graph_encoder.center))

    def graph_inputs(self, batch: Any, like: Tensor) -> Tensor:
        return read_graph_attr(batch, self.graph_channels, self.molecule_features, like)

    def diagnostics(self, out: Any) -> dict[str, Tensor]:
        """Values [B, ...] to report as means over a split's graphs; NaN is left out."""
        return {}

    def embedding_of(self, out: Any) -> Tensor:
        """What the heads read of each graph or node, [n, D]. Experts' vectors lie side by side."""
        return getattr(out, "embedding", out.logits)

    def opinions_of(self, out: Any) -> Tensor:
        """The logits that each expert would give alone, [K, n, C]; K is 1 without experts."""
        return getattr(out, "expert_logits", out.logits[None])

    def refresh_batch_norm(self, batches: Iterable[Any]) -> None:
        """Recompute the running statistics as the plain average over some training batches.

        Everything else runs as in evaluation. On featureless graphs, moving averages lag the
        weights so much that accuracy swings by tens of points.
        """
        with self.refreshing():
            for batch in batches:
                self(batch)

    @contextmanager
    def refreshing(self) -> Iterator[list[RunningMoments]]:
        """Inside, every forward pass enters the average of `refresh_batch_norm`."""
        was_training = self.training
        self.eval()
        try:
            with torch.no_grad(), statistics_momentum(self, None) as trackers:
                for tracker in trackers:
                    tracker.train()
                with plain_batch_norms_averaging(self):
                    yield trackers
        finally:
            self.train(was_training)
