"""Which of users' modules a run needs. Its folder names them, and opening it imports none."""

from pathlib import Path
from typing import Any

from moefast.common.registry import REGISTRIES, load_installed
from moefast.data.registered import dataset_name
from moefast.transforms import members

Modules = dict[str, dict[str, str | None]]  # by kind, and then by the registered name


def modules_of(options: dict[str, Any]) -> Modules:
    shifts = [*(options.get("transforms") or ()), *(options.get("pairs") or ())]
    used: dict[str, list[Any]] = {
        "method": [options.get("method")],
        "backbone": [options.get("backbone")],
        "dataset": [dataset_name(options.get("data"))],
        "transform": [name for shift in shifts for name in members(shift)],
    }
    found: Modules = {}
    for kind, names in used.items():
        for name in REGISTRIES[kind].own().keys() & names:
            found.setdefault(kind, {})[name] = REGISTRIES[kind].modules.get(name)
    return found


def require_registered(stored: dict[str, Any], place: Path, data_too: bool = False) -> None:
    """`stored` is a config or a study. A run has a copy of its data, which needs no module."""
    load_installed()
    for kind, modules in stored.get("modules", {}).items():
        for name, module in modules.items():
            if name in REGISTRIES[kind] or (kind == "dataset" and not data_too):
                continue
            remedy = (
                f"of the module {module}: if you trust it, pass --import {module}, or import it"
                if module
                else "of a script or notebook: register it again, or --import a module that does"
            )
            raise ValueError(f"{place} needs the {kind} {name} {remedy}")
