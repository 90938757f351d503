"""--config FILE: flags in a TOML file, or the options of a run in its config.json."""

import os
import sys
from argparse import Action
from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from moefast.cli.command import Parser
from moefast.data.config import IN_MEMORY, DataConfig
from moefast.models import METHODS
from moefast.runs.config import LOCATIONS, RunConfig, normalised, option_names
from moefast.runs.extensions import require_registered
from moefast.runs.folder import CONFIG, read_folds
from moefast.runs.folds import fold_folder

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

TABLES = {"columns": 1, "rows": 1, "cells": 2}  # of `compare`, with the names that lead to options
_ONLY_FLAGS = {"help", "config", "runs"}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text in quotes"}


def with_config(parser: Parser, flags: dict[str, Any]) -> dict[str, Any]:
    """The flags, over the options of the file that they name."""
    stored = read_config_file(parser, flags)
    if tables := [name for name in TABLES if name in stored]:
        raise ValueError(f"the config has {tables[0]}, which only `moefast compare` takes")
    return _without_replaced(stored, flags) | flags


def read_config_file(parser: Parser, flags: dict[str, Any]) -> dict[str, Any]:
    """Take --config out of `flags`, and return what its file holds."""
    if (path := flags.pop("config", None)) is None:
        return {}
    folder = path.parent if path.name == "folds.json" else path
    if folder.is_dir() and read_folds(folder):
        first = _options_of_run(fold_folder(folder, 0) / "config.json", flags, is_repeat=False)
        return {name: value for name, value in first.items() if name != "fold"}
    if _is_of_run(path):
        is_repeat = parser.prog.endswith("train") and not flags.keys() & _deciding_names()
        return _options_of_run(path / "config.json" if path.is_dir() else path, flags, is_repeat)
    stored = _read_toml(path)
    stored.pop("import", None)  # done before the flags were declared
    actions = {name: action for name, action in parser.actions.items() if name not in _ONLY_FLAGS}
    of_runs = {name: actions[name] for name in _deciding_names() | {"seeds"} if name in actions}
    tables = {
        name: _checked_tables(stored.pop(name), depth, of_runs, f"{path}: {name}")
        for name, depth in TABLES.items()
        if name in stored
    }
    return _checked(stored, actions, f"{path}: ") | tables


def imports_of(path: Path) -> list[str]:
    """The modules under the key `import`. Those that a run's config names are never imported."""
    names = [] if _is_of_run(path) else _read_toml(path).get("import", [])
    names = names if isinstance(names, list) else [names]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"{path}: import must be {_KINDS[str]}, got {names!r}")
    return names


def _is_of_run(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() == ".json"


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not TOML in UTF-8, as in `lr = 0.01`: {error}") from error


def _deciding_names() -> set[str]:
    return {name for method in METHODS for name in option_names(method)} - {"seeds"}


def _options_of_run(path: Path, flags: dict[str, Any], is_repeat: bool) -> dict[str, Any]:
    """To repeat a run, all its options. Otherwise those that were chosen, so that a new flag
    such as --recipe moves the defaults that depend on it."""
    try:
        stored = CONFIG.read(path)
    except ValueError as error:
        raise ValueError(f"{error}; a config of your own is a .toml file") from error
    require_registered(stored, path, data_too=not flags.keys() & {"data", "dataset", "datasets"})
    options = RunConfig.from_options(stored["options"]).options()
    if not is_repeat:
        options = stored.get("given", options) | {"seeds": options["seeds"]}
    if options.get("data") == IN_MEMORY and not flags.keys() & {"data", "dataset", "datasets"}:
        raise ValueError(f"the run of {path} got its graphs from Python: name some with --data")
    return normalised(options)


def _without_replaced(stored: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """Without the options of a method, or of a kind of data, that a flag replaces."""
    gone: set[str] = set()
    if stored.get("method") in METHODS and flags.get("method") in METHODS:
        gone |= set(option_names(stored["method"])) - set(option_names(flags["method"]))
    if ("data" in flags and "dataset" in stored) or ("dataset" in flags and "data" in stored):
        gone |= {field.name for field in fields(DataConfig)} - {"data_seed"}
    return {name: value for name, value in stored.items() if name not in gone}


def _checked_tables(stored: Any, depth: int, actions: dict[str, Action], where: str) -> Any:
    if not isinstance(stored, dict):
        raise TypeError(f'{where} must be a table, as in [rows.ROW] or [cells.COLUMN."A ROW"]')
    if not depth:
        return _checked(stored, actions, f"{where}.")
    return {
        name: _checked_tables(table, depth - 1, actions, f"{where}.{name}")
        for name, table in stored.items()
    }


def _checked(stored: dict[str, Any], actions: dict[str, Action], where: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in stored.items():
        if (name := key.replace("-", "_")) not in actions:
            close = get_close_matches(name.lower(), actions, n=1)
            hint = f"did you mean {close[0]}?" if close else "--help lists them"
            hint = 'a name with a dot needs "quotes"' if isinstance(value, dict) else hint
            raise ValueError(f"{where}{key} is no option here; {hint}")
        if name in options:
            raise ValueError(f"{where}{key} is given twice")
        action = actions[name]
        if action.nargs == "+":
            values = value if isinstance(value, list) and value else [value]
            options[name] = [_typed(each, action, where + key) for each in values]
        else:
            options[name] = _typed(value, action, where + key)
    return options


def _typed(value: Any, action: Action, where: str) -> Any:
    """The value as the flag would give it."""
    convert: Any = bool if action.nargs == 0 else action.type or str
    kind = convert if convert in _KINDS else str
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise TypeError(f"{where} must be {_KINDS[kind]}, got {value!r}")
    is_path = action.dest in (*LOCATIONS, "out")
    return convert(os.path.expandvars(value) if is_path else value)
