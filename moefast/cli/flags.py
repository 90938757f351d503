"""The flags that the commands which train share."""

from copy import copy
from dataclasses import Field, fields
from typing import Any

from moefast.cli.command import Parser
from moefast.data.config import DataConfig
from moefast.models import METHODS
from moefast.training.config import TrainConfig


def training_parser(name: str, description: str | None, out: str, own_flag: str = "") -> Parser:
    """`out` is the help of --out. The command declares `own_flag` itself."""
    usage = "%(prog)s (--dataset NAME | --data PATH) [options]"
    parser = Parser(prog=f"moefast {name}", usage=usage, description=description)
    parser.add_path("--out", "DIR", out)
    parser.add_path("--config", "FILE", "options in TOML, or a run's config.json; flags win")
    add = parser.add_argument
    resume = "continue the run in --out, or the data's last one; tune and compare always do"
    add("--resume", action="store_true", help=resume)
    methods = f"one of {', '.join(METHODS)} (default: causal-moe, or graphmetro for nodes)"
    add("--method", metavar="NAME", help=methods)
    add("--preset", metavar="full|small", help="published settings, or quick ones (default: full)")
    parser.add_number("--seeds", "train one model from each of these seeds (default: 0)", nargs="+")
    parser.add_device_options()
    parser.add_options("data", [field for field in fields(DataConfig) if field.name != own_flag])
    parser.add_options("training", fields(TrainConfig))
    for title, group in _method_options().items():
        parser.add_options(title, group)
    return parser


def _method_options() -> dict[str, list[Field[Any]]]:
    """Grouped by the methods that have them. Methods share a flag by naming a field alike."""
    declared: dict[str, dict[str, Field[Any]]] = {}
    for name, method in METHODS.items():
        for field in fields(method.Config):
            declared.setdefault(field.name, {})[name] = field
    groups: dict[str, list[Field[Any]]] = {}
    networks = sum(method.descends for method in METHODS.values())
    for by_method in declared.values():
        field = copy(next(iter(by_method.values())))
        if any(each.default != field.default for each in by_method.values()):
            field.default = None  # no one default to show
        title = "all networks" if len(by_method) == networks else ", ".join(by_method)
        groups.setdefault(title, []).append(field)
    return groups
