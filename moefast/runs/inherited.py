"""The options that a run takes over from the run of its --init."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from moefast.common.storage import JsonFormat
from moefast.models import GRAPH_INPUT_METHODS, METHODS, UnfitMethod
from moefast.runs.extensions import require_registered

CONFIG = JsonFormat("run config", 1)
_OF_THE_DATA = {"logit_adjustment", "task_weight", "training_nodes", "eval_mask"}
_OF_ANY_METHOD = {"backbone", "hidden_channels", "num_layers", "num_experts", "pooling", "dropout"}


def inherited_options(given: dict[str, Any]) -> dict[str, Any]:
    """Its method and its model's options. It may be gone, once the new run has started."""
    if "init" not in given or not (path := Path(given["init"], "config.json")).exists():
        return {}
    require_registered(config := CONFIG.read(path), path.parent)
    stored = config["options"]
    method = given.get("method", stored["method"])
    names = {field.name for field in fields(METHODS[method].Config)} if method in METHODS else set()
    names = names - _OF_THE_DATA if method == stored["method"] else names & _OF_ANY_METHOD
    options = {"method": method, "molecule_features": stored.get("molecule_features", "none")}
    if options["molecule_features"] != "none" and method in METHODS.keys() - GRAPH_INPUT_METHODS:
        raise UnfitMethod(
            f"cannot start from {path.parent}: it reads molecule features, and {method} does not"
        )
    return options | {name: stored[name] for name in names if stored.get(name) is not None}
