"""GOOD's official processed files, from a folder or from its archives on the Hugging Face hub."""

import gzip
import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch

from moefast.data.cache import Built
from moefast.data.graphs import Graphs, concatenate, offsets
from moefast.data.splits import SPLITS
from moefast.data.torch_file import Inert, read_torch_file

REPOSITORY = "citrinegui/GOOD"
REVISION = "29cf40c24604cefaf95f9bd8eb055608ad09da86"  # the one that GOOD itself pins


def split_paths(folder: str, domain: str, shift: str) -> dict[str, str]:
    """Each split's file, relative to GOOD's root."""
    names = [name for name in SPLITS if shift != "no_shift" or not name.startswith("id_")]
    return {name: f"{folder}/{domain}/processed/{shift}_{name}.pt" for name in names}


def read_split(path: Path, num_classes: int) -> Graphs:
    """Read one graph-level file, plain or gzipped."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            graphs = _graphs(read_torch_file(file))  # type: ignore[arg-type]
        graphs.validate(num_classes)
    except (ValueError, TypeError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    return graphs


def _graphs(saved: object) -> Graphs:
    match saved:
        case (Inert(state={"_store": Inert(state={"_mapping": dict(data)})}), slices, *_):
            pass
        case _:
            raise ValueError("it does not hold PyG's pair (data, slices)")
    for name in ("x", "edge_index", "y"):
        if not isinstance(data.get(name), torch.Tensor):
            raise ValueError(f"it has no tensor {name}")
    x, edge_index, y = data["x"], data["edge_index"], data["y"].flatten()
    if slices is None:  # PyG writes none for a single graph
        slices = {"x": offsets([len(x)]), "edge_index": offsets([edge_index.size(-1)])}
    if not isinstance(slices, dict) or not slices.keys() >= {"x", "edge_index"}:
        raise ValueError("it has no slices for x and edge_index")
    if (y != y.long()).any():
        raise ValueError("its labels are not whole numbers")
    env_id = data.get("env_id")
    return Graphs(
        x=x.float() if x.is_floating_point() else x,
        edge_index=edge_index.long(),
        node_ptr=slices["x"],
        edge_ptr=slices["edge_index"],
        y=y.long(),
        edge_attr=data.get("edge_attr"),
        edge_gt=data.get("edge_gt"),
        env_id=torch.full((len(y),), -1) if env_id is None else torch.as_tensor(env_id).long(),
    )


def read_splits(files: Mapping[str, Path], num_classes: int) -> Built:
    parts = [read_split(path, num_classes) for path in files.values()]
    widths = {part.x.size(1) for part in parts}
    if len(widths) > 1:
        raise ValueError(f"the splits' node features differ in width: {sorted(widths)}")
    ptr = offsets([len(part) for part in parts]).tolist()
    splits = {name: torch.arange(ptr[i], ptr[i + 1]) for i, name in enumerate(files)}
    return concatenate(parts), splits


def download_splits(folder: str, members: Mapping[str, str], num_classes: int) -> Built:
    """Fetch the official archive, and unpack only `members`."""
    from huggingface_hub import hf_hub_download

    try:
        archive_path = hf_hub_download(
            REPOSITORY,
            f"{folder}.zip",
            repo_type="dataset",
            revision=REVISION,
            endpoint=os.environ.get("HF_ENDPOINT"),
        )
    except Exception as error:  # the hub's errors share no base class
        raise ConnectionError(
            f"cannot download {folder}.zip from the Hugging Face dataset {REPOSITORY} "
            f"({type(error).__name__}); unpack it by hand and pass --good-root DIR, or set "
            "MOEFAST_RAW to a folder of raw files (see docs/data.md)"
        ) from error

    with tempfile.TemporaryDirectory(dir=Path(archive_path).parent) as scratch:
        files = {split: Path(scratch, Path(member).name) for split, member in members.items()}
        try:
            with zipfile.ZipFile(archive_path) as archive:
                for split, member in members.items():
                    with archive.open(member) as source, files[split].open("wb") as target:
                        shutil.copyfileobj(source, target)
        except (zipfile.BadZipFile, zlib.error, KeyError) as error:
            raise ValueError(
                f"{os.path.realpath(archive_path)} is damaged or incomplete ({error}); "
                "delete it to download it again"
            ) from error
        return read_splits(files, num_classes)
