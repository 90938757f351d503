"""The options of the training loop."""

from dataclasses import dataclass

from moefast.common.options import check_options, option
from moefast.data.formats.descriptors import KINDS
from moefast.training.measures import METRICS

SCHEDULES = ("plateau", "constant", "step", "cosine")
PRECISIONS = ("float32", "tf32", "bfloat16")


@dataclass(frozen=True)
class TrainConfig:
    epochs: int = option(20, "rounds of training, each of which is scored", minimum=1)
    batch_size: int = option(64, "graphs in a step, over all processes", minimum=1)
    lr: float = option(1e-3, "Adam's learning rate", minimum=0)
    weight_decay: float = option(1e-4, "Adam's weight decay", minimum=0)
    schedule: str = option("plateau", "how the learning rate changes", choices=SCHEDULES)
    decay_at: float = option(
        0.75, "share of the epochs after which --schedule step divides the rate by 10", minimum=0
    )
    patience: int = option(
        10, "epochs without a gain on val before --schedule plateau halves the rate", minimum=1
    )
    burn_in: float = option(
        0.0, "share of the first epochs that cannot be chosen as the best", minimum=0, maximum=1
    )
    stop_after: int = option(None, "stop after this many epochs without a gain on val", minimum=1)
    passes: int = option(1, "passes over the training split in an epoch", minimum=1)
    drop_last: bool = option(False, "leave out a pass's last batch if it is short")
    refresh_batches: int = option(
        8, "batches that refresh BatchNorm before each evaluation; 0 turns it off", minimum=0
    )
    test_every_epoch: bool = option(
        True, "score the test splits after every epoch, and not only at a new best one"
    )
    precision: str = option("float32", "number format of matrix products", choices=PRECISIONS)
    cuda_graphs: bool = option(True, "on a GPU, replay steps as CUDA graphs")
    metric: str = option(None, "how to score a split (default: by the labels)", choices=METRICS)
    balance: bool = option(None, "draw all classes equally often (default: by the labels)")
    average_epochs: float = option(
        0.0,
        "score and save a running average of the weights over about this many epochs",
        minimum=0,
        maximum=10**9,
    )
    molecule_features: str = option(
        "none", "RDKit's descriptors or a fingerprint, read beside each molecule", choices=KINDS
    )
    finish_from_best: bool = option(
        False, "start --gate-epochs from the best model on val, and keep the last of them"
    )
    init: str = option(None, "fine-tune: start from this run's model", metavar="RUN")

    def __post_init__(self) -> None:
        check_options(self)
