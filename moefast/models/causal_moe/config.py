from dataclasses import dataclass
from typing import Any

from moefast.common.options import check_options, option
from moefast.models.inputs import POOLINGS
from moefast.nn.edge_masker import EVAL_MASKS, NOISES
from moefast.ops.edge_mask import SMALLEST_TAU

# A recipe fills the options that are left as None.
RECIPES: dict[str, dict[str, Any]] = {
    "released": {
        "gate_features": "outputs",
        "pool_nodes": "all",
        "self_weight": 2.0,
        "keep_weight": 5.0,
        "keep_average": "load",
        "diversity_weight": 0.5,
        "diversity_hinge": "mean",
        "balance_weight": 0.5,
        "entropy_weight": 0.1,
        "spread_weight": 0.1,
    },
    "paper": {
        "gate_features": "full",
        "pool_nodes": "kept",
        "self_weight": 1.0,
        "keep_weight": 1.0,
        "keep_average": "uniform",
        "diversity_weight": 1.0,
        "diversity_hinge": "pair",
        "balance_weight": 1.0,
        "entropy_weight": 1.0,
        "spread_weight": 0.0,
    },
}
# Our own. What sets them apart are a run's defaults: see runs/molecular.py, and PRESETS.
RECIPES["molecular"] = RECIPES["robust"] = RECIPES["released"]

PRESETS: dict[str, dict[str, Any]] = {
    "": {"epochs": 30, "keep_rate": 0.7},  # where the authors give none
    "twitter": {"batch_size": 512, "lr": 1e-4, "epochs": 20, "keep_rate": 0.55},
    "motif basis": {"batch_size": 128, "epochs": 25, "gate_epochs": 5, "keep_rate": 0.55},
    "motif size": {"batch_size": 64, "epochs": 70, "gate_epochs": 5, "keep_rate": 0.8},
    "cfp-motif": {"batch_size": 64, "lr": 5e-4, "epochs": 30, "keep_rate": 0.85},
    "sst2": {"batch_size": 64, "epochs": 30, "keep_rate": 0.2, "pooling": "sum", "alpha": 1.0},
    "hiv scaffold": {"batch_size": 64, "epochs": 50, "keep_rate": 0.7, "pooling": "sum"},
    "hiv size": {"batch_size": 512, "epochs": 70, "keep_rate": 0.6, "pooling": "sum"},
    "authors": {"warm_up_epochs": 9, "gate_lr_share": 0.1, "finish_from_best": True},
    "hiv authors": {"teacher_temperature": 0.075, "shared_edge_encoder": True},
    # Chosen on val: docs/results.md has the measurements.
    "robust": {"num_experts": 4, "hidden_channels": 64, "dropout": 0.1, "keep_rate": 0.95}
    | {"batch_size": 64, "lr": 2e-3, "schedule": "constant", "gate_lr_share": 0.1}
    | {"epochs": 20, "warm_up_epochs": 5, "gate_epochs": 0}
    | {"average_epochs": 1.0, "eval_mask": "expected"},
    "motif size robust": {"pooling": "max", "normalise_sums": True, "self_weight": 0.67}
    | {"epochs": 6, "warm_up_epochs": 1, "average_epochs": 0.2},
    "cfp-motif robust": {"num_graphs": 30_000, "pooling": "max"}
    | {"epochs": 3, "warm_up_epochs": 1, "average_epochs": 0.2},
    "hiv robust": {"pooling": "mean", "dropout": 0.2, "keep_rate": 0.9, "batch_size": 128}
    | {"task_weight": 10.0, "teacher_temperature": 0.075, "shared_edge_encoder": True}
    | {"epochs": 4, "warm_up_epochs": 2, "average_epochs": 2.0},
    "twitter robust": {"dropout": 0.5, "keep_rate": 0.9, "batch_size": 128, "lr": 1e-3}
    | {"epochs": 8, "warm_up_epochs": 4, "average_epochs": 2.0},
}


@dataclass(frozen=True)
class CausalMoEConfig:
    num_experts: int = option(8, "number of experts", minimum=1)
    hidden_channels: int = option(300, "width of every encoder", minimum=1)
    num_layers: int = option(3, "layers in every encoder", minimum=1)
    dropout: float = option(0.5, "dropout after every layer", minimum=0)
    keep_rate: float = option(0.55, "share of the edges that an expert should keep", minimum=0)
    recipe: str = option(
        "released", "the authors' code, their paper, or one of ours", choices=RECIPES
    )

    self_weight: float = option(None, "a node's own weight in GIN's sum, before epsilon", minimum=0)
    pooling: str = option("mean", "how node vectors become a graph's", choices=POOLINGS)
    pool_nodes: str = option(None, "the nodes that an expert pools", choices=("all", "kept"))

    tau: float = option(0.1, "temperature of the edge mask", minimum=SMALLEST_TAU)
    noise: str = option("gumbel", "noise with which the edge mask is drawn", choices=NOISES)
    symmetric: bool = option(False, "keep or drop an edge's two directions together")
    eval_mask: str = option("sample", "the edge mask in evaluation", choices=EVAL_MASKS)
    eval_samples: int = option(1, "draws that --eval-mask sample averages", minimum=1)

    gate_features: str = option(None, "the inputs of the gate", choices=("outputs", "full"))
    alpha: float = option(1.38, "the gate's entmax: 1 is softmax, 2 sparsemax", minimum=1)
    warm_up_epochs: int = option(10, "first epochs, in which all experts weigh the same", minimum=0)
    gate_epochs: int = option(0, "extra last epochs that train only the gate", minimum=0)

    task_weight: float = option(1.0, "weight of the loss on the labels", minimum=0)
    keep_weight: float = option(None, "weight of the loss for missing --keep-rate", minimum=0)
    keep_average: str = option(
        None, "each expert's share in the loss for missing --keep-rate", choices=("load", "uniform")
    )
    diversity_weight: float = option(None, "weight of the loss for correlated masks", minimum=0)
    diversity_margin: float = option(0.1, "correlation of masks that goes unpunished", minimum=0)
    diversity_hinge: str = option(
        None, "apply --diversity-margin to the mean, or each pair", choices=("mean", "pair")
    )
    gate_weight: float = option(0.1, "weight of the gate's own loss", minimum=0)
    align: str = option(
        "gate-teacher",
        "order in the KL divergence of the gate and its teacher, a softmax of the experts' losses",
        choices=("gate-teacher", "teacher-gate"),
    )
    teacher_temperature: float = option(0.75, "temperature of the gate's teacher", minimum=1e-6)
    balance_weight: float = option(None, "in the gate's loss, weight of uneven load", minimum=0)
    entropy_weight: float = option(None, "in the gate's loss, weight of its entropy", minimum=0)
    spread_weight: float = option(None, "in the gate's loss, weight of uneven top picks", minimum=0)

    logit_adjustment: bool = option(False, "in the loss, add the log class shares to the logits")

    gate_lr_share: float = option(1.0, "the gate's learning rate, as a share of --lr", minimum=0)
    shared_edge_encoder: bool = option(False, "one embedding of the bonds for an encoder's layers")
    mask_messages: bool = option(True, "apply the edge mask to messages, and not only to nodes")
    gate_statistics: str = option(
        "running",
        "what standardises the gate's inputs in evaluation; with batch, an answer depends on it",
        choices=("running", "batch"),
    )
    normalise_sums: bool = option(False, "scale the experts' messages by their ends' degrees")

    def __post_init__(self) -> None:
        check_options(self)
        if self.dropout >= 1:
            raise ValueError(f"dropout must be below 1, got {self.dropout}")
        if self.keep_rate > 1:
            raise ValueError(f"keep_rate must be at most 1, got {self.keep_rate}")
        for name, value in RECIPES[self.recipe].items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
