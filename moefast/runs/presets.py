"""A run's preset: the method's published settings, and `small` for a quick look at a task."""

from typing import Any

from moefast.common.checks import check_choice
from moefast.data.benchmarks.datasets import DATASETS
from moefast.data.registered import OWN_DATASETS
from moefast.models import METHODS
from moefast.models.method import Presets

SMALL: Presets = {
    "motif basis": {"num_graphs": 9000, "hidden_channels": 64, "batch_size": 64, "epochs": 25}
    | {"warm_up_epochs": 5, "gate_epochs": 0},
    "own": {"hidden_channels": 64},
}


def preset_of(given: dict[str, Any], level: str | None, is_new: bool = False) -> dict[str, Any]:
    """Join the rows of the method's `presets` whose keys describe the run. Later rows win.

    The word `authors` describes a new run of the recipe `released` on a benchmark.
    """
    words, preset = {level, given.get("recipe")}, {}
    if "data" in given:
        words.add("own")
    elif "dataset" in given:
        check_choice("dataset", dataset := given["dataset"], [*DATASETS, *OWN_DATASETS])
        domains = DATASETS[dataset].domains
        preset["domain"] = given.get("domain", domains[0])
        check_choice(f"{dataset} domain", preset["domain"], domains)
        words |= {dataset, preset["domain"], given.get("shift")}
        recipe = given.get("recipe", getattr(METHODS[given["method"]].Config, "recipe", None))
        if is_new and recipe == "released":
            words.add("authors")
    else:
        raise ValueError(f"--data PATH or --dataset is required; choose from {', '.join(DATASETS)}")

    def matching(presets: Presets) -> dict[str, Any]:
        rows = (row for key, row in presets.items() if words.issuperset(key.split()))
        return {option: value for row in rows for option, value in row.items()}

    name = given.get("preset", "full")
    check_choice("preset for this data", name, ["full", "small"] if matching(SMALL) else ["full"])
    for cls in reversed(METHODS[given["method"]].__mro__):
        preset |= matching(vars(cls).get("presets", {}))
    if name == "small":
        preset |= matching(SMALL)
    if given.get("good_root"):
        preset.pop("num_graphs", None)
    if "transforms" in given:
        preset.pop("pairs", None)
    return preset
