"""The flags that the commands which train share."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import Field, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

from moefast.cli.command import Parser
from moefast.cli.config_file import imports_of
from moefast.cli.imports import import_extension
from moefast.cli.running import add_running_options
from moefast.common.registry import load_installed
from moefast.data.config import DataConfig
from moefast.models import METHODS
from moefast.training.config import TrainConfig

_OF_COMMANDS = {"data", "datasets", "in_distribution", "methods", "runs", "trials"}


def import_extensions(arguments: Sequence[str] | None) -> None:
    """Ahead of `training_parser`, since the options of users' methods are among its flags."""
    load_installed()
    parser = Parser(add_help=False)
    parser.add_import_option()
    parser.add_path("--config", "FILE", "", default=None)
    if path := parser.parse_known_args(arguments)[0].config:
        for name in imports_of(path):
            import_extension(name)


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
    add_running_options(parser)
    parser.add_options("data", [field for field in fields(DataConfig) if field.name != own_flag])
    parser.add_options("training", fields(TrainConfig))
    for title, group in _method_options().items():
        for field in group:
            if field.name in parser.actions.keys() | _OF_COMMANDS:
                raise ValueError(f"{field.name} is an option of moefast: rename that of {title}")
        parser.add_options(title, group)
    return parser


def _method_options() -> dict[str, list[Field[Any]]]:
    """Grouped by the methods that have them. Methods share a flag by naming a field alike."""
    declared: dict[str, dict[str, Field[Any]]] = {}
    for name, method in METHODS.items():
        for field in fields(method.Config):
            if (flag := _as_flag(field, method.Config)) is not None:
                declared.setdefault(field.name, {})[name] = flag
    groups: dict[str, list[Field[Any]]] = {}
    networks = sum(method.descends for method in METHODS.values())
    for by_method in declared.values():
        field = copy(next(iter(by_method.values())))
        if any(each.default != field.default for each in by_method.values()):
            field.default = None  # no one default to show
        title = "all networks" if len(by_method) == networks else ", ".join(by_method)
        groups.setdefault(title, []).append(field)
    return groups


def _as_flag(field: Field[Any], config: type) -> Field[Any] | None:
    """With a plain type, for users' `"float"`, `int | None` or `Literal`. Others get no flag."""
    kind: Any = field.type
    if isinstance(kind, str):
        kind = type(field.default)
        with suppress(NameError):
            kind = get_type_hints(config)[field.name]
    if len(members := set(get_args(kind)) - {type(None)}) == 1 and type(None) in get_args(kind):
        (kind,) = members
    if get_origin(kind) is Literal:
        kind = type(get_args(kind)[0])
    flag = copy(field)
    flag.type = kind
    return flag if kind in (bool, int, float, str, list) else None
