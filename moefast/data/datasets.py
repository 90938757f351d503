"""The table of datasets, and the order of the routes by which one is obtained."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from moefast._checks import check_at_least, check_choice
from moefast.data import good, motif, sentences
from moefast.data.cache import cached
from moefast.data.graphs import Dataset
from moefast.data.splits import covariate_split

SHIFTS = ("covariate", "concept", "no_shift")


@dataclass(frozen=True)
class Request:
    name: str
    domain: str
    shift: str
    seed: int
    num_graphs: int | None


@dataclass(frozen=True)
class Entry:
    good_folder: str
    domains: tuple[str, ...]  # the first is the default
    num_classes: int
    build: Callable[[Request], Dataset | None]  # from what is on this machine, if that suffices
    generated: bool = False


def _generate_motif(request: Request) -> Dataset:
    _require_covariate(request)
    size = 30_000 if request.num_graphs is None else request.num_graphs
    graphs, splits = cached(
        f"motif-{request.domain}-{request.shift}-{size}-seed{request.seed}",
        len(motif.MOTIFS),
        lambda: motif.generate(request.domain, size, request.seed),
    )
    return Dataset(graphs, splits, len(motif.MOTIFS), f"generated ({size} graphs)")


def _embed_tweets(request: Request) -> Dataset | None:
    if not (raw := os.environ.get("MOEFAST_RAW")):
        return None
    root = Path(raw).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"MOEFAST_RAW names {root}, which is not a folder")
    if not (root / request.name).is_dir():
        return None
    _require_covariate(request)
    path = _plain_or_gzipped(root / request.name / "trees.jsonl")
    labels = (-1, 0, 1)
    trees = sentences.read_trees(path, labels)
    graphs, _ = cached(
        f"{request.name}-trees-{_digest(trees)}",
        len(labels),
        lambda: (sentences.sentence_graphs(trees), {}),
    )
    rng = np.random.default_rng(request.seed)
    splits, env_id = covariate_split(graphs.node_ptr.diff(), 0.5, 0.25, 0.15, rng)
    source = "rebuilt from raw trees with BERT features (not the official graphs)"
    return Dataset(replace(graphs, env_id=env_id), splits, len(labels), source)


DATASETS = {
    "motif": Entry("GOODMotif", ("basis", "size"), 3, _generate_motif, generated=True),
    "twitter": Entry("GOODTwitter", ("length",), 3, _embed_tweets),
}


def load_dataset(
    name: str,
    *,
    domain: str | None = None,
    shift: str = "covariate",
    good_root: str | os.PathLike[str] | None = None,
    seed: int = 0,
    num_graphs: int | None = None,
) -> Dataset:
    """Open a dataset from `good_root`, a generator, `$MOEFAST_RAW` or the hub, in that order.

    `seed` fixes generated graphs and the choice of ID splits; `num_graphs` sizes a generated set.
    """
    check_choice("dataset", name, DATASETS)
    entry = DATASETS[name]
    domain = entry.domains[0] if domain is None else domain
    check_choice(f"{name} domain", domain, entry.domains)
    check_choice("shift", shift, SHIFTS)
    check_at_least(0, data_seed=seed)
    if num_graphs is not None and (good_root is not None or not entry.generated):
        raise ValueError("num_graphs applies only to generated datasets")

    members = good.split_paths(entry.good_folder, domain, shift)
    key, classes = f"{name}-{domain}-{shift}", entry.num_classes
    if good_root is not None:
        root = Path(good_root).expanduser().resolve()
        files = {split: _plain_or_gzipped(root / member) for split, member in members.items()}
        stamps = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files.values()]
        built = cached(
            f"{key}-files-{_digest(stamps)}", classes, lambda: good.read_splits(files, classes)
        )
        return Dataset(*built, classes, "GOOD's official files")
    if (dataset := entry.build(Request(name, domain, shift, seed, num_graphs))) is not None:
        return dataset
    built = cached(
        f"{key}-hub-{good.REVISION[:12]}",
        classes,
        lambda: good.download_splits(entry.good_folder, members, classes),
    )
    return Dataset(*built, classes, "GOOD's official archive, downloaded")


def _require_covariate(request: Request) -> None:
    if request.shift != "covariate":
        raise ValueError(
            f"moefast builds only the covariate shift of {request.name}; for {request.shift}, "
            "pass GOOD's official files with --good-root DIR"
        )


def _plain_or_gzipped(path: Path) -> Path:
    for candidate in (path, path.with_name(path.name + ".gz")):
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"{path} is missing")


def _digest(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:12]
