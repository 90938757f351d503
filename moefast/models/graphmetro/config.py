from dataclasses import dataclass
from typing import Any

from moefast.common.options import option
from moefast.models.method import merged
from moefast.models.shift_options import STUDY_PRESETS, ShiftConfig

# A recipe fills the options that are left as None.
RECIPES: dict[str, dict[str, Any]] = {
    "paper": {"alignment_weight": 1.0, "identity": True, "plain_gate": False},
    "released": {"alignment_weight": 0.0, "identity": False, "plain_gate": True},
}

PRESETS = merged(
    STUDY_PRESETS,
    {
        "": {"schedule": "constant", "passes": 1, "drop_last": False},
        "own node": {"epochs": 200, "classifier_lr": 1e-3},
        "own graph": {"epochs": 30, "classifier_lr": 1e-3},
        "webkb": {"lr": 1e-2, "refresh_batches": 0},
        "twitch": {"lr": 1e-2, "refresh_batches": 0},
        "twitter": {"lr": 1e-3, "weight_decay": 0.0, "burn_in": 0.0},
        **{name: {"classifier_lr": 1e-3} for name in ("dblp", "citeseer", "reddit-binary")},
        "released": {"refresh_batches": 0},
        "authors": {"clean_statistics": True},
        "twitch released": {"hidden_channels": 128, "epochs": 300},
        "twitter released": {"epochs": 100},
        "sst2 released": {"epochs": 20},
        "imdb-multi released": {"epochs": 200},
    },
)


@dataclass(frozen=True)
class GraphMETROConfig(ShiftConfig):
    recipe: str = option("paper", "follow the paper or the released code", choices=tuple(RECIPES))
    shared_encoder: bool = option(False, "one encoder, with a small correction per expert")
    plain_gate: bool = option(None, "the published gate: BatchNorm, no graph statistics")
    aggregation: str = option("sum", "mix the experts, or use the top one", choices=("sum", "max"))
    alignment_weight: float = option(None, "weight of the distance from the reference", minimum=0)
    positive_weight: float = option(4.0, "weight of a present shift in the gate's loss", minimum=0)
    draws: int = option(3, "transformed copies of the batch in each step", minimum=1)
    classifier_lr: float = option(1e-4, "learning rate of the classifier", minimum=0)
    gate_warm_up: int = option(0, "extra first epochs that train only the gate", minimum=0)
    clean_statistics: bool = option(
        False, "take half of every expert's BatchNorm updates from the unchanged graphs"
    )

    def __post_init__(self) -> None:
        for name, value in RECIPES.get(self.recipe, {}).items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        super().__post_init__()
