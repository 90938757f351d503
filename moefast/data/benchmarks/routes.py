"""The routes to a benchmark dataset. Each gives its graphs, its splits and its source in words."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from pickle import PickleError
from zipfile import BadZipFile

import numpy as np

from moefast.common.storage import cache_folder
from moefast.data.benchmarks import good, hiv, motif, pinned, sentences, twitch, webkb
from moefast.data.benchmarks.at_hand import require_leave_to_fetch
from moefast.data.cache import cached
from moefast.data.formats.text_file import read_bytes, required
from moefast.data.graphs import Built
from moefast.data.splits import covariate_split

Builder = Callable[[dict[str, bytes], int], Built]  # from raw files and a seed


@dataclass(frozen=True)
class Request:
    name: str
    domain: str
    shift: str
    seed: int
    num_graphs: int | None
    num_classes: int


def generate_motif(request: Request) -> tuple[Built, str]:
    cfp = request.name == "cfp-motif"
    size = (3000 if cfp else 30_000) if request.num_graphs is None else request.num_graphs
    generate = motif.generate_cfp if cfp else motif.generate
    variant = request.shift if cfp else request.domain
    key = f"{request.name}-{request.domain}-{request.shift}-{size}-seed{request.seed}"
    built = cached(key, len(motif.MOTIFS), lambda: generate(variant, size, request.seed))
    return built, f"generated ({size} graphs)"


def _raw_file(dataset: str, name: str) -> Path | None:
    if not (raw := os.environ.get("MOEFAST_RAW")):
        return None
    root = Path(raw).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"MOEFAST_RAW names {root}, which is not a folder")
    folder = root / dataset.replace("-", "_")
    return required(folder / name) if folder.is_dir() else None


def embed_sentences(request: Request) -> tuple[Built, str] | None:
    if (path := _raw_file(request.name, "trees.jsonl")) is None:
        return None
    labels = (-1, 0, 1) if request.name == "twitter" else (0, 1)
    trees = sentences.read_trees(path, labels)
    key = f"{request.name}-trees-{_digest(trees)}"

    def embedded() -> Built:
        require_leave_to_fetch()
        return sentences.sentence_graphs(trees), {}

    graphs, _ = cached(key, len(labels), embedded)
    rng = np.random.default_rng(request.seed)
    splits, env_id = covariate_split(graphs.node_ptr.diff(), 0.5, 0.25, 0.15, rng)
    graphs = replace(graphs, env_id=env_id, texts=[tree.tokens for tree in trees])
    return (graphs, splits), "rebuilt from raw trees with BERT features (not the official graphs)"


def read_hiv(request: Request) -> tuple[Built, str] | None:
    if (path := _raw_file(request.name, "HIV.csv")) is None:
        return None
    key = f"hiv-{request.domain}-seed{request.seed}-{_digest(read_bytes(path))}"
    built = cached(key, 2, lambda: hiv.build(path, request.domain, request.seed))
    return built, "rebuilt from MoleculeNet's table with RDKit"


def _raw_files(request: Request, names: Iterable[str]) -> dict[str, bytes]:
    return {name: read_bytes(path) for name in names if (path := _raw_file(request.name, name))}


def _build_once(request: Request, files: dict[str, bytes], build: Builder) -> Built:
    def checked() -> Built:
        try:
            return build(files, request.seed)
        except (ValueError, LookupError, RuntimeError, EOFError, BadZipFile, PickleError) as error:
            raise ValueError(f"cannot read {request.name}'s raw files: {error}") from error

    digest = _digest([hashlib.sha256(content).hexdigest() for content in files.values()])
    return cached(f"{request.name}-seed{request.seed}-{digest}", request.num_classes, checked)


def read_webkb(request: Request) -> tuple[Built, str] | None:
    if not (files := _raw_files(request, webkb.FILES)):
        return None
    source = f"rebuilt from Geom-GCN's files, with {webkb.version(files)}"
    return _build_once(request, files, webkb.build), source


def read_twitch(request: Request) -> tuple[Built, str] | None:
    files = _raw_files(request, twitch.FILES)
    source = "rebuilt from MUSAE's files (not the official features)"
    return (_build_once(request, files, twitch.build), source) if files else None


def from_pinned(pins: pinned.Pins, build: Builder, request: Request) -> tuple[Built, str]:
    files = _raw_files(request, pins) or pinned.fetch(pins, cache_folder() / "raw" / request.name)
    return _build_once(request, files, build), "from its public files"


def official(
    folder: str | None, nodes: bool, request: Request, good_root: str | os.PathLike[str] | None
) -> tuple[Built, str]:
    if folder is None:
        raise ValueError(f"{request.name} is not one of GOOD's datasets: leave out --good-root")
    key, classes = f"{request.name}-{request.domain}-{request.shift}", request.num_classes
    paths = good.network_paths if nodes else good.split_paths
    members = paths(folder, request.domain, request.shift)
    read = partial(good.read_network if nodes else good.read_splits, num_classes=classes)
    if good_root is None:

        def download() -> Built:
            require_leave_to_fetch()
            return good.download_splits(folder, members, read)

        built = cached(f"{key}-hub-{good.REVISION[:12]}", classes, download)
        return built, "GOOD's official archive, downloaded"
    root = Path(good_root).expanduser().resolve()
    files = {split: required(root / member) for split, member in members.items()}
    stamps = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files.values()]
    built = cached(f"{key}-files-{_digest(stamps)}", classes, lambda: read(files))
    return built, "GOOD's official files"


def _digest(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:12]
