"""A run folder: its config, a subfolder for each seed, and metrics.json."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

import moefast
from moefast._storage import check_format, write_json
from moefast.data import load_dataset
from moefast.data.graphs import Dataset
from moefast.data.loader import Loader
from moefast.data.splits import SPLITS
from moefast.training import metrics
from moefast.training.checkpoints import Blueprint
from moefast.training.config import RunConfig
from moefast.training.loop import Trainer

CONFIG_KIND, METRICS_KIND, VERSION = "run config", "run metrics", 1


def read_config(folder: Path) -> dict[str, Any] | None:
    path = folder / "config.json"
    if not path.exists():
        return None
    try:
        stored = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or damaged ({error})") from error
    check_format(path, stored, CONFIG_KIND, VERSION)
    return stored


def resumed_config(folder: Path, given: dict[str, Any]) -> RunConfig:
    """The folder's config, with which `given` must agree; it may add seeds."""
    if (stored := read_config(folder)) is None:
        return RunConfig.from_options(given)
    before = RunConfig.from_options(stored["options"]).options()
    asked = given
    if "preset" in given:
        place = {name: before[name] for name in ("dataset", "domain", "method", "good_root")}
        asked = RunConfig.from_options(place | given).options() | {"seeds": given.get("seeds", [])}
    for name, value in asked.items():
        if name != "seeds" and value != before.get(name):
            raise ValueError(
                f"cannot resume {folder} with {name} = {value}: it has {before.get(name)}"
            )
    return RunConfig.from_options(before | {"seeds": before["seeds"] + asked.get("seeds", [])})


def train(config: RunConfig, folder: Path, device: torch.device, resume: bool) -> list[Any]:
    """Train every seed that is not finished, and return the seeds' summaries."""
    backend = moefast.backend_for(torch.empty(0, device=device))
    if config.training.precision != "float32" and device.type != "cuda":
        raise ValueError(f"--precision {config.training.precision} needs --device cuda")
    if not resume:
        _require_unused(folder)
    data = config.data
    dataset = load_dataset(
        data.dataset,
        domain=data.domain,
        shift=data.shift,
        good_root=data.good_root,
        seed=data.data_seed,
        num_graphs=data.num_graphs,
    )
    sizes = {name: len(dataset.splits[name]) for name in SPLITS if name in dataset.splits}
    print(f"data: {data.dataset} ({data.domain}, {data.shift}), {dataset.source}")
    print("graphs: " + ", ".join(f"{name} {size}" for name, size in sizes.items()))
    print(f"back end: {backend} on {device}, {torch.get_num_threads()} threads")
    print(f"run folder: {folder}", flush=True)

    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", timeout=0):
            if not resume:
                _require_unused(folder)  # again, now that no other process can start here
            _write_config(folder, config, {"source": dataset.source, "sizes": sizes})
            return _train_seeds(config, dataset, folder, device, backend.name)
    except Timeout as error:
        raise RuntimeError(f"another process is training in {folder}") from error


def _require_unused(folder: Path) -> None:
    if (folder / "config.json").exists() or any(folder.glob("seed-*")):
        raise FileExistsError(f"{folder} holds a run: pass --resume, or another --out")


def _write_config(folder: Path, config: RunConfig, data: dict[str, Any]) -> None:
    if (stored := read_config(folder)) is not None and stored["data"] != data:
        raise ValueError(f"cannot resume {folder}: its data was {stored['data']}, not {data}")
    content = {
        "format": CONFIG_KIND,
        "version": VERSION,
        "options": config.options(),
        "data": data,
        "moefast": moefast.__version__,
        "torch": torch.__version__,
    }
    write_json(folder / "config.json", content)


def _train_seeds(
    config: RunConfig, dataset: Dataset, folder: Path, device: torch.device, backend: str
) -> list[Any]:
    shapes = {
        "in_channels": dataset.graphs.x.size(1),
        "num_classes": dataset.num_classes,
        "num_environments": dataset.num_environments,
    }
    blueprint = Blueprint(config.method, shapes | asdict(config.model))
    loader, runs = Loader(dataset.graphs, device), []
    for seed in config.seeds:
        trainer = Trainer(
            blueprint, loader, dataset.splits, config.training, seed, folder / f"seed-{seed}"
        )
        runs.append(metrics.summarise(seed, trainer.run()))
        content = {
            "format": METRICS_KIND,
            "version": VERSION,
            "metric": metrics.METRIC,
            "backend": backend,
            "source": dataset.source,
            "runs": runs,
        }
        write_json(folder / "metrics.json", content)
    return runs
