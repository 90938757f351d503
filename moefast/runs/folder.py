"""A run folder's config.json and metrics.json, and the data that they name."""

import json
import warnings
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from moefast.common import VERSION
from moefast.common.checks import check_choice
from moefast.common.log import logger
from moefast.common.storage import JsonFormat, checksum
from moefast.data import load_dataset
from moefast.data.cache import read_built, write_built
from moefast.data.config import IN_MEMORY, DataConfig
from moefast.data.formats.split_files import ROWS
from moefast.data.graphs import Dataset
from moefast.data.registered import OWN_DATASETS, dataset_name
from moefast.data.schema import REVISION, Schema
from moefast.data.splits import SPLITS
from moefast.data.user.dataset import EarlierRun, own_dataset
from moefast.data.user.sources import read_records
from moefast.runs.config import LENGTH, LOCATIONS, RunConfig, deciding_options, normalised
from moefast.runs.extensions import modules_of, require_registered
from moefast.runs.inherited import CONFIG

METRICS, FOLDS = JsonFormat("run metrics", 1), JsonFormat("folds", 1)
GRAPHS_FILE = "graphs.safetensors"
PROGRAM_FILE = "model.pt2"  # where `export` writes by default


def read_config(folder: Path) -> dict[str, Any] | None:
    return CONFIG.read(path) if (path := folder / "config.json").exists() else None


def require_config(folder: Path) -> dict[str, Any]:
    if (stored := read_config(folder)) is None:
        if read_folds(folder):
            raise ValueError(f"{folder} holds a run for each fold: name one, as {folder}/fold-0")
        raise FileNotFoundError(f"{folder} is no run folder: it has no config.json")
    return stored


def require_options(folder: Path, config: RunConfig) -> None:
    """A job may leave a cluster's queue after its folder was given to another run."""
    stored, own = require_config(folder)["options"], json.loads(json.dumps(config.options()))
    if deciding_options(stored) != deciding_options(own):
        raise ValueError(f"{folder} has other options than when this worker was sent")


def read_folds(folder: Path) -> dict[str, Any] | None:
    """What the parent folder of a cross-validation says of itself."""
    return FOLDS.read(path) if (path := folder / "folds.json").exists() else None


def write_folds(folder: Path, given: dict[str, Any]) -> None:
    for name in ("config.json", "rows.json", GRAPHS_FILE) if read_config(folder) else ():
        (folder / name).unlink(missing_ok=True)  # of a single run that failed at its start
    FOLDS.write(folder / "folds.json", given=given)


def write_config(folder: Path, config: RunConfig, dataset: Dataset, copy_data: bool) -> None:
    """With `copy_data`, users' own graphs are kept too, since their file may move."""
    require_same_data(folder, dataset)
    stored, is_new, copy = read_config(folder), not has_trained(folder), folder / GRAPHS_FILE
    if read_folds(folder):  # which failed at their start
        (folder / "folds.json").unlink()
    if stored and is_new and stored["data"] != description(dataset):  # an attempt that failed
        (folder / "config.json").unlink()
        copy.unlink(missing_ok=True)
    if copy_data and config.data.data and (is_new or not copy.exists()):
        write_built(copy, dataset.graphs, dataset.splits)
    given = config.given if is_new else (stored or {}).get("given", config.given)
    length = {name: getattr(config.training, name) for name in LENGTH}
    if stored and not is_new and length != {name: stored["options"].get(name) for name in LENGTH}:
        (folder / "metrics.json").unlink(missing_ok=True)  # no seed is finished any more
        given = normalised(given | length)
    ROWS.write(folder / "rows.json", splits=_listed_rows(dataset))
    modules = modules_of(config.options())
    CONFIG.write(
        folder / "config.json",
        options=config.options(),
        given=given,
        modules=({} if is_new else (stored or {}).get("modules", {})) | modules,
        data=description(dataset),
        outline=_outline(dataset),
        schema=dataset.schema.to_json(),
        moefast=VERSION,
        torch=torch.__version__,
    )


def split_rows(folder: Path, data: DataConfig) -> dict[str, list[int]]:
    """The rows of each split. A folder from before rows.json has them in its data."""
    if (path := folder / "rows.json").exists():
        return ROWS.read(path)["splits"]
    has_copy = (folder / GRAPHS_FILE).exists()
    return _listed_rows(kept_dataset(folder) if has_copy else dataset_of_run(data, folder))


def _listed_rows(dataset: Dataset) -> dict[str, list[int]]:
    return {
        name: sorted(dataset.splits[name].tolist()) for name in SPLITS if name in dataset.splits
    }


def read_metrics(folder: Path) -> dict[str, Any]:
    return METRICS.read(path) if (path := folder / "metrics.json").exists() else {"runs": []}


def finished_seeds(folder: Path, expected: Iterable[int] = ()) -> dict[int, dict[str, Any]]:
    """Their summaries. Warns of `expected` seeds that are not among them."""
    finished = {run["seed"]: run for run in read_metrics(folder)["runs"]}
    if unfinished := sorted(set(expected) - finished.keys()):
        message = f"the seeds {unfinished} of {folder} have not finished training"
        warnings.warn(message, stacklevel=4)
    return finished


def has_trained(folder: Path) -> bool:
    """Until an epoch has been saved there is nothing to lose, and the folder may be used anew."""
    saved = chain(folder.glob("seed-*/[!.]*"), folder.glob("fold-*/seed-*/[!.]*"))
    return (folder / "metrics.json").exists() or any(saved)


def require_unused(folder: Path) -> None:
    if has_trained(folder):
        raise FileExistsError(f"{folder} holds a run: pass --resume, or another --out")
    read_config(folder)  # refuses a config.json of another program


def description(dataset: Dataset) -> dict[str, Any]:
    """The source of users' own data names a digest of its content, and no path."""
    sizes = {name: len(dataset.splits[name]) for name in SPLITS if name in dataset.splits}
    return {"source": dataset.source, "sizes": sizes}


def _outline(dataset: Dataset) -> str:
    """A checksum of the labels, the graphs' sizes and the splits, which tells benchmarks' files
    apart. Features are left out, since computing them again may round otherwise."""
    graphs = dataset.graphs
    parts = {"y": graphs.y, "nodes": graphs.node_ptr, "edges": graphs.edge_ptr} | dataset.splits
    return checksum({name: values.double().nan_to_num() for name, values in parts.items()})


def require_same_data(folder: Path, dataset: Dataset) -> None:
    if (stored := read_config(folder)) is None or not has_trained(folder):
        return
    if stored["data"] != description(dataset):
        raise ValueError(f"the data of {folder} was {stored['data']}, not {description(dataset)}")
    if "outline" in stored and stored["outline"] != _outline(dataset):
        raise ValueError(f"the data of {folder} had other graphs, labels or splits")


def dataset_of_run(data: DataConfig, folder: Path | None, graphs: Any = None) -> Dataset:
    """The data of an existing `folder`, or of a new run. The copy stands in for moved files."""
    if folder is None or (stored := read_config(folder)) is None:
        return open_dataset(data, folder, graphs)
    paths = {name: getattr(data, name) for name in LOCATIONS}
    gone = [name for name, p in paths.items() if p not in (None, IN_MEMORY) and _is_gone(p)]
    if not gone or any(path != stored["options"].get(name) for name, path in paths.items()):
        dataset = open_dataset(data, folder, graphs)
    elif (folder / GRAPHS_FILE).exists():
        state = "not registered" if dataset_name(paths[gone[0]]) else "gone"
        logger.info(f"{paths[gone[0]]} is {state}, so the copy in {folder} is used")
        dataset = kept_dataset(folder)
    else:
        require_registered(stored, folder, data_too=True)
        flag = "--" + gone[0].replace("_", "-")
        raise FileNotFoundError(f"{paths[gone[0]]} is gone: name its new place with {flag}")
    require_same_data(folder, dataset)
    return dataset


def _is_gone(path: str) -> bool:
    return name not in OWN_DATASETS if (name := dataset_name(path)) else not Path(path).exists()


def open_dataset(data: DataConfig, folder: Path | None, graphs: Any = None) -> Dataset:
    """The dataset that the options name, or one of `graphs`, the records that `fit` was given."""
    if data.data is None:
        return load_dataset(
            data.dataset,
            domain=data.domain,
            shift=data.shift,
            good_root=data.good_root,
            seed=data.data_seed,
            num_graphs=data.num_graphs,
        )
    if data.data == IN_MEMORY and graphs is None:
        return kept_dataset(folder or Path())
    if isinstance(graphs, Dataset):
        return graphs
    records = read_records(_source(data.data), data, edges=data.edges) if graphs is None else graphs
    return own_dataset(records, data, _earlier_run(folder))


def _source(data: str) -> Any:
    if (name := dataset_name(data)) is None:
        return Path(data)
    check_choice("dataset", name, OWN_DATASETS)
    if (graphs := OWN_DATASETS[name].load()) is None:
        raise TypeError(f"the function of the dataset {name} returned None, and no graphs")
    return graphs


def _earlier_run(folder: Path | None) -> EarlierRun | None:
    """If the folder's run read its data by earlier rules, which then stand."""
    if folder is None or not has_trained(folder) or (stored := read_config(folder)) is None:
        return None
    schema = Schema.from_json(stored["schema"])
    return EarlierRun(schema, stored["data"]["source"]) if schema.revision < REVISION else None


def training_molecules(folder: Path) -> set[str]:
    """Their SMILES; none if the folder has no copy of its data."""
    if not (folder / GRAPHS_FILE).exists():
        return set()
    dataset = kept_dataset(folder)
    texts = dataset.graphs.texts
    return {texts[row] for row in dataset.splits["train"].tolist()} if texts else set()


def kept_dataset(folder: Path) -> Dataset:
    stored = require_config(folder)
    schema, options = Schema.from_json(stored["schema"]), stored["options"]
    outputs = schema.targets.num_outputs
    built = read_built(folder / GRAPHS_FILE, outputs)
    source = stored["data"]["source"]
    return Dataset(*built, outputs, source, schema, options["metric"], options["balance"])
