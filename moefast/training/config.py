"""Everything that decides a run's result."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from moefast._checks import check_at_least, check_choice
from moefast._options import check_options, option
from moefast.data.datasets import DATASETS, SHIFTS
from moefast.models import METHODS
from moefast.training.presets import preset_options
from moefast.training.step import PRECISIONS


@dataclass(frozen=True)
class DataConfig:
    dataset: str = option(None, f"one of {', '.join(DATASETS)}")
    domain: str = option(None, "what shifts, such as basis or size for motif")
    shift: str = option("covariate", "the kind of shift", choices=SHIFTS)
    good_root: str = option(None, "a folder with GOOD's official processed files")
    data_seed: int = option(0, "seed of generated graphs and of the ID splits", minimum=0)
    num_graphs: int = option(None, "size of a generated dataset", minimum=1)

    def __post_init__(self) -> None:
        check_options(self)


@dataclass(frozen=True)
class TrainConfig:
    epochs: int = option(20, "passes over the training split", minimum=1)
    batch_size: int = option(64, "graphs in a step", minimum=1)
    lr: float = option(1e-3, "Adam's learning rate", minimum=0)
    weight_decay: float = option(1e-4, "Adam's weight decay", minimum=0)
    patience: int = option(10, "epochs without a gain on val that halve the rate", minimum=1)
    refresh_batches: int = option(
        8, "batches that refresh BatchNorm before each evaluation; 0 turns it off", minimum=0
    )
    precision: str = option("float32", "of a GPU's matrix products", choices=PRECISIONS)
    cuda_graphs: bool = option(True, "on a GPU, replay steps as CUDA graphs")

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
    def from_options(cls, given: dict[str, Any]) -> "RunConfig":
        """Take each option from `given`, else from the dataset's preset, else its default."""
        if "dataset" not in given:
            raise ValueError(f"--dataset is required; choose from {', '.join(DATASETS)}")
        check_choice("dataset", dataset := given["dataset"], DATASETS)
        domains = DATASETS[dataset].domains
        check_choice(f"{dataset} domain", domain := given.get("domain", domains[0]), domains)
        check_choice("method", method := given.get("method", "causal-moe"), METHODS)
        preset = preset_options(dataset, domain, given.get("preset", "full"))
        if given.get("good_root"):
            preset.pop("num_graphs", None)
        values = preset | given | {"domain": domain}
        seeds = tuple(dict.fromkeys(values.get("seeds", [0])))
        check_at_least(0, seeds=min(seeds))

        def build(config: type) -> Any:
            return config(**{f.name: values[f.name] for f in fields(config) if f.name in values})

        sections = build(DataConfig), build(TrainConfig), build(METHODS[method].Config)
        return cls(method, seeds, *sections)

    def options(self) -> dict[str, Any]:
        """One flat mapping, from which `from_options` gives this config again."""
        sections = asdict(self.data) | asdict(self.training) | asdict(self.model)
        return {"method": self.method, "seeds": list(self.seeds)} | sections
