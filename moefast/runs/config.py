"""Everything that decides a run's result."""

import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from moefast.common.checks import check_at_least, check_choice
from moefast.common.registry import load_installed
from moefast.data.benchmarks.datasets import DATASETS, SHIFTS
from moefast.data.config import IN_MEMORY, DataConfig, share_numbers
from moefast.data.graphs import Dataset
from moefast.data.registered import OWN_DATASETS, as_data, dataset_name
from moefast.data.schema import level_of
from moefast.models import DEFAULT_METHODS, METHODS, check_fit
from moefast.runs.inherited import inherited_options
from moefast.runs.molecular import molecular_defaults
from moefast.runs.presets import preset_of
from moefast.training.config import TrainConfig
from moefast.training.scoring import Scorer

LOCATIONS = ("data", "edges", "good_root")  # the options that are paths
LENGTH = ("epochs", "stop_after")  # the options that resuming may raise
NEUTRAL = ("test_every_epoch",)  # the options that change no reported number


@dataclass(frozen=True)
class RunConfig:
    method: str
    seeds: tuple[int, ...]
    data: DataConfig
    training: TrainConfig
    model: Any  # the method's Config
    given: dict[str, Any]  # the options that were chosen, and not left to their defaults

    @classmethod
    def from_options(
        cls,
        given: dict[str, Any],
        dataset: Dataset | None = None,
        level: str | None = None,
        newer_defaults: bool = True,
    ) -> "RunConfig":
        """Resolve every option. The first of these that has a value for it wins:

        1. `given`: the flags, or the arguments of `fit`; then the model's options of their `init`
        2. for users' own molecules, the `molecular` defaults, and otherwise the preset of the
           method for this dataset
        3. the data: the kind of graphs (`Method.input_defaults`), the labels (`metric` and
           `balance`), and whatever the method concludes from them (`Method.implied_options`)
        4. the method's recipe, with which its Config fills the fields that are still None
        5. the default of the field

        Defaults added since release 0.1 need `dataset` and `newer_defaults`, so that the options
        of a stored run, which are completed without its data, keep their meaning.
        """
        load_installed()
        given = normalised(given)
        level = dataset.schema.level if dataset else level or _level(given)
        inherited = inherited_options(given) if dataset or "method" not in given else {}
        method = inherited.get("method", DEFAULT_METHODS[level or "graph"])
        method = given.setdefault("method", method)
        check_choice("method", method, METHODS)
        if dataset is not None:
            schema = dataset.schema
            check_fit(method, schema.level, schema.targets.task, dataset.num_environments)
        elif level is not None:
            check_fit(method, level)
        known = option_names(method)
        for name in given:
            if name not in known and (owners := [m for m in METHODS if name in option_names(m)]):
                raise ValueError(f"{name} is no option of {method}, but of {', '.join(owners)}")
            check_choice("option", name, known)
        edge_channels = dataset.schema.edges.channels if dataset else None
        values = METHODS[method].input_defaults(level, edge_channels)
        values |= preset_of(inherited | given, level, is_new=dataset is not None and newer_defaults)
        if dataset is not None and newer_defaults:
            values |= molecular_defaults(inherited | given, dataset)
        if given.get("average_epochs") and values.get("refresh_batches") == 0:
            del values["refresh_batches"]  # averaged weights need statistics of their own
        if (own := dataset_name(given.get("data"))) and own in OWN_DATASETS:
            values |= normalised(OWN_DATASETS[own].options)
        values |= inherited | given
        if dataset is not None:
            values = _label_defaults(values, dataset) | values
            values = METHODS[method].implied_options(values, dataset) | values
        seeds = tuple(dict.fromkeys(values.get("seeds", [0])))
        check_at_least(0, seeds=min(seeds, default=-1))
        given["seeds"] = list(seeds)

        def build(config: type) -> Any:
            return config(**{f.name: values[f.name] for f in fields(config) if f.name in values})

        data, training, model = map(build, _sections(method))
        return cls(method, seeds, data, training, model, given)

    def options(self) -> dict[str, Any]:
        """One flat mapping, from which `from_options` gives this config again."""
        sections = asdict(self.data) | asdict(self.training) | asdict(self.model)
        return {"method": self.method, "seeds": list(self.seeds)} | sections

    def sees_even_classes(self) -> bool:
        return bool(self.training.balance) or METHODS[self.method].evens_classes(self.model)


def normalised(given: dict[str, Any]) -> dict[str, Any]:
    """Options in the one spelling that a run stores, without those that are None."""
    given = {name: value for name, value in given.items() if value is not None}
    if given.get("dataset") in OWN_DATASETS and "data" not in given:
        given["data"] = as_data(given.pop("dataset"))
    for name in LOCATIONS:
        if given.get(name, IN_MEMORY) != IN_MEMORY and not dataset_name(given[name]):
            given[name] = str(Path(given[name]).expanduser().resolve())
    if "init" in given:  # a folder, or a run
        folder = getattr(given["init"], "folder", given["init"])
        given["init"] = str(Path(folder).expanduser().resolve())
    if str(given.get("shift")).upper() in SHIFTS:
        given["shift"] = given["shift"].upper()
    for name in given.keys() & {"transforms", "pairs"}:
        given[name] = _as_list(given[name])
    if isinstance(parts := given.get("split_values"), dict):
        given["split_values"] = [f"{part}={v}" for part in parts for v in _as_list(parts[part])]
    for name in given.keys() & {"target", "split_values", "positive", "missing", "features"}:
        given[name] = list(map(str, _as_list(given[name])))
    if "split_sizes" in given:
        given["split_sizes"] = share_numbers(_as_list(given["split_sizes"]))
    for name in given.keys() & {"smiles_column", "id_column", "environment"}:
        given[name] = str(given[name])  # a DataFrame may number its columns
    if {"/", "."} & set(split := given.get("split", "")) and os.path.lexists(split):
        given["split"] = str(Path(split).resolve())
    return given


def _as_list(values: Any) -> list[Any]:
    is_one = isinstance(values, str) or not isinstance(values, Iterable)
    return [values] if is_one else list(values)


def deciding_options(options: dict[str, Any]) -> dict[str, Any]:
    """Of a stored run's options, those that decide a seed's result on given data."""
    method = options.get("method", "")
    sections = _sections(method) if method in METHODS else (DataConfig, TrainConfig)
    added_since = {field.name: field.default for section in sections for field in fields(section)}
    left_out = {"seeds", *LOCATIONS, *NEUTRAL}
    return {name: value for name, value in (added_since | options).items() if name not in left_out}


def option_names(method: str) -> list[str]:
    names = (field.name for section in _sections(method) for field in fields(section))
    return ["method", "preset", "seeds", *names]


def _sections(method: str) -> tuple[type, ...]:
    return DataConfig, TrainConfig, METHODS[method].Config


def _level(given: dict[str, Any]) -> str | None:
    """Whether the task is of graphs or of nodes, if the options alone tell it."""
    if given.get("dataset") in DATASETS:
        return level_of(DATASETS[given["dataset"]].inputs)
    return "node" if "edges" in given else None


def _label_defaults(values: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    task, metric = dataset.schema.targets.task, dataset.metric
    if values.get("balance") and task != "classification":
        raise ValueError(f"--balance needs one column of classes, and the task is {task}")
    if values.get("balance") and dataset.schema.level == "node":
        raise ValueError("--balance cannot go with a node task, whose network is trained whole")
    val_labels = dataset.graphs.y[dataset.splits["val"]]
    if metric == "roc_auc" and not Scorer(metric, task).can_score(val_labels):
        metric = "accuracy"
    return {"metric": metric, "balance": dataset.imbalanced}
