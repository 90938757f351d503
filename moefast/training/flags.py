"""The flags that the commands which train share."""

from moefast._command import Parser
from moefast.models import METHODS
from moefast.training.config import DataConfig, TrainConfig


def add_run_options(parser: Parser) -> None:
    add = parser.add_argument
    add("--method", metavar="|".join(METHODS), help="default: causal-moe")
    add("--preset", metavar="full|small", help="default: full; small is a quick run")
    add("--seeds", type=int, nargs="+", metavar="N", help="one model for each (default: 0)")
    parser.add_device_options()
    parser.add_options("data", DataConfig)
    parser.add_options("training", TrainConfig)
    for name, method in METHODS.items():
        parser.add_options(name, method.Config)
