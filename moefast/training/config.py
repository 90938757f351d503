"""Everything that decides a run's result."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from moefast._checks import check_at_least, check_choice
from moefast._options import check_options, option
from moefast.data.datasets import DATASETS, SHIFTS
from moefast.data.graphs import Dataset
from moefast.data.schema import TASKS
from moefast.models import METHODS
from moefast.training.presets import preset_options
from moefast.training.scoring import METRICS, Scorer
from moefast.training.step import PRECISIONS

IN_MEMORY = "<graphs>"  # as `data`: graphs given to `fit`, of which the run folder has a copy
_BENCHMARK_ONLY = ("dataset", "domain", "good_root", "num_graphs")
_OWN_ONLY = ("split", "target", "task", "smiles_column", "id_column")


@dataclass(frozen=True)
class DataConfig:
    dataset: str = option(None, f"one of {', '.join(DATASETS)}")
    domain: str = option(None, "what shifts, such as basis or size for motif")
    shift: str = option("covariate", "the kind of shift", choices=SHIFTS)
    good_root: str = option(None, "a folder with GOOD's official processed files")
    data_seed: int = option(0, "seed of generated graphs and of the splits", minimum=0)
    num_graphs: int = option(None, "size of a generated dataset", minimum=1)

    data: str = option(None, "your own graphs: a CSV, SDF or PyG file, or a TU folder")
    split: str = option(None, "size, scaffold, random or a column (default: by the data)")
    target: list = option(None, "the columns that hold the labels (default: by name)")
    task: str = option(None, "default: by the labels", choices=TASKS)
    smiles_column: str = option(None, "default: by name")
    id_column: str = option(None, "a column that names the rows, and so is no target")

    def __post_init__(self) -> None:
        check_options(self)
        own = self.data is not None
        for name in _BENCHMARK_ONLY if own else _OWN_ONLY:
            if getattr(self, name) is not None:
                raise ValueError(
                    f"--{name.replace('_', '-')} cannot go with --data{'' if own else 'set'}"
                )
        if own and self.shift != "covariate":
            raise ValueError("--shift cannot go with --data: see --split")


@dataclass(frozen=True)
class TrainConfig:
    epochs: int = option(20, "passes over the training split", minimum=1)
    batch_size: int = option(64, "graphs in a step, over all processes", minimum=1)
    lr: float = option(1e-3, "Adam's learning rate", minimum=0)
    weight_decay: float = option(1e-4, "Adam's weight decay", minimum=0)
    patience: int = option(10, "epochs without a gain on val that halve the rate", minimum=1)
    refresh_batches: int = option(
        8, "batches that refresh BatchNorm before each evaluation; 0 turns it off", minimum=0
    )
    precision: str = option("float32", "of a GPU's matrix products", choices=PRECISIONS)
    cuda_graphs: bool = option(True, "on a GPU, replay steps as CUDA graphs")
    metric: str = option(None, "default: by the labels", choices=tuple(METRICS))
    balance: bool = option(None, "draw all classes equally often (default: by the labels)")

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True)
class RunConfig:
    method: str
    seeds: tuple[int, ...]
    data: DataConfig
    training: TrainConfig
    model: Any  # the method's Config

    @classmethod
    def from_options(cls, given: dict[str, Any], dataset: Dataset | None = None) -> "RunConfig":
        """Take each option from `given`, the preset, what `dataset` implies, or its default."""
        given = normalised(given)
        check_choice("method", method := given.get("method", "causal-moe"), METHODS)
        sections = DataConfig, TrainConfig, METHODS[method].Config
        known = ["method", "preset", "seeds", *(f.name for each in sections for f in fields(each))]
        for name in given:
            check_choice("option", name, known)
        values = preset_of(given) | given
        seeds = tuple(dict.fromkeys(values.get("seeds", [0])))
        check_at_least(0, seeds=min(seeds, default=-1))
        if dataset is not None:
            values = _implied(values, dataset) | values
            values = METHODS[method].implied_options(values, dataset.schema) | values

        def build(config: type) -> Any:
            return config(**{f.name: values[f.name] for f in fields(config) if f.name in values})

        return cls(method, seeds, *map(build, sections))

    def options(self) -> dict[str, Any]:
        """One flat mapping, from which `from_options` gives this config again."""
        sections = asdict(self.data) | asdict(self.training) | asdict(self.model)
        return {"method": self.method, "seeds": list(self.seeds)} | sections

    def sees_even_classes(self) -> bool:
        return bool(self.training.balance) or METHODS[self.method].evens_classes(self.model)


def normalised(given: dict[str, Any]) -> dict[str, Any]:
    """Options in the one spelling that a run stores, without those that are None."""
    given = {name: value for name, value in given.items() if value is not None}
    for name in ("good_root", "data"):
        if given.get(name, IN_MEMORY) != IN_MEMORY:
            given[name] = str(Path(given[name]).expanduser().resolve())
    if str(given.get("shift")).upper() in SHIFTS:
        given["shift"] = given["shift"].upper()
    if "target" in given:
        given["target"] = (
            [given["target"]] if isinstance(given["target"], str) else list(given["target"])
        )
    return given


def preset_of(given: dict[str, Any]) -> dict[str, Any]:
    name = given.get("preset", "full")
    if "data" in given:
        return preset_options(None, None, name)
    if "dataset" not in given:
        raise ValueError(f"--data PATH or --dataset is required; choose from {', '.join(DATASETS)}")
    check_choice("dataset", dataset := given["dataset"], DATASETS)
    domains = DATASETS[dataset].domains
    check_choice(f"{dataset} domain", domain := given.get("domain", domains[0]), domains)
    preset = preset_options(dataset, domain, name)
    if given.get("good_root"):
        preset.pop("num_graphs", None)
    return preset | {"domain": domain}


def _implied(values: dict[str, Any], dataset: Dataset) -> dict[str, Any]:
    task, metric = dataset.schema.targets.task, dataset.metric
    if values.get("balance") and task != "classification":
        raise ValueError(f"--balance needs one column of classes, and the task is {task}")
    if metric == "roc_auc" and not Scorer(metric, task).can_score(
        dataset.graphs.y[dataset.splits["val"]]
    ):
        metric = "accuracy"
    return {"metric": metric, "balance": dataset.imbalanced}
