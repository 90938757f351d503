"""What GraphMETRO and the baselines share: a backbone, its options, and GOOD's protocol."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from torch import Tensor

from moefast.common.checks import check_at_least, check_choice, check_shape
from moefast.common.options import check_options, option
from moefast.models import tasks
from moefast.models.inputs import POOLINGS, Inputs, feature_sizes, read_batch
from moefast.models.method import Method
from moefast.models.own_backbone import is_own, reads_edge_features
from moefast.nn.backbones import BACKBONES, Backbone, Shape

# BatchNorm does not tame the padding, whose pooled sum grows in each layer and must not overflow.
MOST_PADDED_LAYERS = 6
_STUDY = {  # the settings of GraphMETRO's study of synthetic shifts
    "backbone": "gat",
    "dropout": 0.0,
    "pooling": "sum",
    "passes": 1,
    "schedule": "constant",
    "drop_last": False,
    "refresh_batches": 0,
}


@dataclass(frozen=True)
class BackboneConfig:
    backbone: str = option("gin-virtual", "the graph encoder; gcn in node tasks", choices=BACKBONES)
    hidden_channels: int = option(300, "width of every encoder", minimum=1)
    num_layers: int = option(3, "layers in every encoder", minimum=1)
    dropout: float = option(0.5, "dropout after every layer", minimum=0)
    pooling: str = option("mean", "how node vectors become a graph's", choices=POOLINGS)

    def __post_init__(self) -> None:
        check_options(self)
        if self.dropout >= 1:
            raise ValueError(f"dropout must be below 1, got {self.dropout}")


class BackboneMethod(Method):
    """A method on an encoder of the user's choice. Subclasses make their layers in `build`."""

    Config: ClassVar[type] = BackboneConfig
    presets = {
        "": {"epochs": 200, "batch_size": 32, "weight_decay": 0.0, "schedule": "step"},
        "graph": {"drop_last": True},
        "node": {"epochs": 100, "passes": 10, "schedule": "constant"},
        "own graph": {"epochs": 100},
        "motif": {"backbone": "gin"},
        "cfp-motif": {"backbone": "gin"},
        "twitter": {"lr": 1e-4, "weight_decay": 1e-4, "burn_in": 0.025},
        "hiv": {"balance": False},
        "dblp": _STUDY | {"hidden_channels": 64, "epochs": 100},
        "citeseer": _STUDY | {"hidden_channels": 32, "epochs": 200},
        "imdb-multi": _STUDY | {"hidden_channels": 128, "num_layers": 2, "epochs": 100, "lr": 1e-4},
        "reddit-binary": _STUDY | {"hidden_channels": 128, "num_layers": 2, "epochs": 100},
    }

    def __init__(
        self,
        in_channels: int | Sequence[int],
        num_classes: int,
        *,
        level: str = "graph",
        edge_channels: int | Sequence[int] | None = None,
        num_environments: int = 1,
        task: str = "classification",
        **options: Any,
    ) -> None:
        super().__init__()
        for name in options:
            check_choice("option", name, [each.name for each in fields(self.Config)])
        check_choice("level", level, self.levels)
        check_choice("task", task, self.tasks)
        check_at_least(2 if task == "classification" else 1, num_classes=num_classes)
        check_at_least(1, num_environments=num_environments)
        self.config: Any = self.Config(**self.input_defaults(level, edge_channels) | options)
        self.level, self.task = level, task
        self.num_classes, self.num_environments = num_classes, num_environments
        self.in_channels = feature_sizes("in_channels", in_channels)
        self.edge_channels = None
        if edge_channels is not None and reads_edge_features(self.config.backbone):
            self.edge_channels = feature_sizes("edge_channels", edge_channels)
        self.build()

    @classmethod
    def input_defaults(cls, level: str | None, edge_channels: Any) -> dict[str, Any]:
        return {"backbone": "gcn"} if level == "node" else {}

    @property
    def can_replay(self) -> bool:
        shallow = self.config.num_layers <= MOST_PADDED_LAYERS
        takes_padding = shallow and not is_own(self.config.backbone)
        return super().can_replay and self.level == "graph" and takes_padding

    def build(self) -> None:
        raise NotImplementedError

    def new_backbone(self, experts: int = 1, kind: str | None = None, **changes: Any) -> Backbone:
        config = self.config
        sizes = self.in_channels, config.hidden_channels, config.num_layers
        shape = Shape(experts, *sizes, config.dropout, self.edge_channels)
        return BACKBONES[kind or config.backbone](shape._replace(**changes))

    def read(self, batch: Any) -> Inputs:
        return read_batch(batch, self.in_channels, self.edge_channels, next(self.parameters()))

    def embed(
        self, backbone: Callable[..., Tensor], inputs: Inputs, edge_weight: Tensor | None = None
    ) -> Tensor:
        """Each graph's or node's vector: [K, B or N, H]."""
        h = inputs.encoded(backbone, edge_weight)
        return h if self.level == "node" else inputs.pool(h, self.config.pooling)

    def labelled_rows(self, y: Tensor, logits: Tensor, validated: bool) -> tuple[Any, Tensor]:
        """Which rows of `logits` have a label, and those labels, checked."""
        rows: Any = slice(None)
        if self.level == "node":
            check_shape("the label tensor y", y, (len(logits),), (len(logits), "T"))
            known = ~y.isnan() if y.is_floating_point() else y >= 0
            rows = (known if y.dim() == 1 else known.any(1)).nonzero()[:, 0]
        return rows, tasks.read_targets(self.task, y[rows], logits.detach()[rows], validated)

    def errors(self, logits: Tensor, y: Tensor) -> Tensor:
        """The task's loss for each row of `logits` [n, C]."""
        return tasks.errors(self.task, logits[None], y)[:, 0]


def mean_or_zero(values: Tensor) -> Tensor:
    """The mean of `values`, or 0 in place of NaN if the tensor is empty."""
    return values.sum() / max(values.numel(), 1)
