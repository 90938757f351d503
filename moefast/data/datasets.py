"""The table of datasets, and the order of the routes by which one is obtained."""

import hashlib
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from pickle import PickleError
from zipfile import BadZipFile

import numpy as np
from filelock import FileLock

from moefast._checks import check_at_least, check_choice, check_range, check_shape
from moefast.data import citations, good, hiv, motif, pinned, sentences, social, twitch, webkb
from moefast.data.cache import Built, cache_folder, cached
from moefast.data.graphs import Dataset, Graphs
from moefast.data.molecules import ATOM_CATEGORIES, BOND_CATEGORIES, CODINGS
from moefast.data.schema import Coding, Schema, Targets, class_shares
from moefast.data.splits import covariate_split
from moefast.data.text_file import read_bytes, required

GOOD_SHIFTS = ("covariate", "concept", "no_shift")
SHIFTS = (*GOOD_SHIFTS, "FIIF", "PIIF")


@dataclass(frozen=True)
class Request:
    name: str
    domain: str
    shift: str
    seed: int
    num_graphs: int | None


@dataclass(frozen=True)
class Entry:
    good_folder: str | None  # None: not of GOOD, and split at random
    domains: tuple[str, ...]  # the first is the default
    classes: tuple[str, ...]
    inputs: str
    # From what is on this machine, if that suffices; with the route in words.
    build: Callable[[Request], tuple[Built, str] | None]
    built_shifts: tuple[str, ...] = ("covariate",)
    shifts: tuple[str, ...] = GOOD_SHIFTS
    generated: bool = False
    imbalanced: bool = False
    metric: str = "accuracy"
    # (domain, shift): the sizes of train, each ID split, val and test
    published: dict[tuple[str, str], tuple[int, int, int, int]] = field(default_factory=dict)


def _generate_motif(request: Request) -> tuple[Built, str]:
    cfp = request.name == "cfp-motif"
    size = (3000 if cfp else 30_000) if request.num_graphs is None else request.num_graphs
    generate, variant = (
        (motif.generate_cfp, request.shift) if cfp else (motif.generate, request.domain)
    )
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


def _embed_sentences(request: Request) -> tuple[Built, str] | None:
    if (path := _raw_file(request.name, "trees.jsonl")) is None:
        return None
    labels = (-1, 0, 1) if request.name == "twitter" else (0, 1)
    trees = sentences.read_trees(path, labels)
    graphs, _ = cached(
        f"{request.name}-trees-{_digest(trees)}",
        len(labels),
        lambda: (sentences.sentence_graphs(trees), {}),
    )
    rng = np.random.default_rng(request.seed)
    splits, env_id = covariate_split(graphs.node_ptr.diff(), 0.5, 0.25, 0.15, rng)
    graphs = replace(graphs, env_id=env_id, texts=[tree.tokens for tree in trees])
    return (graphs, splits), "rebuilt from raw trees with BERT features (not the official graphs)"


def _read_hiv(request: Request) -> tuple[Built, str] | None:
    if (path := _raw_file(request.name, "HIV.csv")) is None:
        return None
    key = f"hiv-{request.domain}-seed{request.seed}-{_digest(read_bytes(path))}"
    built = cached(key, 2, lambda: hiv.build(path, request.domain, request.seed))
    return built, "rebuilt from MoleculeNet's table with RDKit"


def _from_raw(
    request: Request, names: Sequence[str], build: Callable[[dict[str, bytes], int], Built]
) -> tuple[Built, dict[str, bytes]] | None:
    paths = {name: _raw_file(request.name, name) for name in names}
    files = {name: read_bytes(path) for name, path in paths.items() if path}
    return (_built_from(request, files, build), files) if files else None


def _built_from(
    request: Request, files: dict[str, bytes], build: Callable[[dict[str, bytes], int], Built]
) -> Built:
    def checked() -> Built:
        try:
            return build(files, request.seed)
        except (ValueError, LookupError, RuntimeError, EOFError, BadZipFile, PickleError) as error:
            raise ValueError(f"cannot read {request.name}'s raw files: {error}") from error

    digest = _digest([hashlib.sha256(content).hexdigest() for content in files.values()])
    classes = len(DATASETS[request.name].classes)
    return cached(f"{request.name}-seed{request.seed}-{digest}", classes, checked)


def _read_webkb(request: Request) -> tuple[Built, str] | None:
    found = _from_raw(request, webkb.FILES, webkb.build)
    return found and (found[0], f"rebuilt from Geom-GCN's files, with {webkb.version(found[1])}")


def _read_twitch(request: Request) -> tuple[Built, str] | None:
    found = _from_raw(request, twitch.FILES, twitch.build)
    return found and (found[0], "rebuilt from MUSAE's files (not the official features)")


def _study_set(
    classes: int,
    inputs: str,
    files: Sequence[pinned.Pinned],
    build: Callable[[dict[str, bytes], int], Built],
) -> Entry:
    def read(request: Request) -> tuple[Built, str]:
        if found := _from_raw(request, [file.name for file in files], build):
            return found[0], "from its public files"
        folder = cache_folder() / "raw" / request.name
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            contents = {file.name: pinned.fetch(file, folder) for file in files}
        return _built_from(request, contents, build), "from its public files"

    return Entry(None, ("random",), _numbered(classes), inputs, read, shifts=("covariate",))


def _numbered(classes: int) -> tuple[str, ...]:
    return tuple(map(str, range(classes)))


_SHAPES = ("house", "cycle", "crane")
_MOTIF_SIZES = {"covariate": (18_000, 3000, 3000, 3000), "concept": (12_600, 2700, 6000, 6000)}

DATASETS = {
    "motif": Entry(
        "GOODMotif",
        ("basis", "size"),
        _SHAPES,
        "graphs",
        _generate_motif,
        generated=True,
        published={(d, s): n for d in ("basis", "size") for s, n in _MOTIF_SIZES.items()},
    ),
    "cfp-motif": Entry(
        "FPIIFMotif",
        ("basis",),
        _SHAPES,
        "graphs",
        _generate_motif,
        built_shifts=motif.CFP_SHIFTS,
        shifts=(*motif.CFP_SHIFTS, "concept"),
        generated=True,
        published={("basis", shift): (1800, 300, 300, 300) for shift in motif.CFP_SHIFTS},
    ),
    "twitter": Entry(
        "GOODTwitter",
        ("length",),
        ("negative", "neutral", "positive"),
        "sentences",
        _embed_sentences,
        published={("length", "covariate"): (2590, 554, 1785, 1457)},
    ),
    "sst2": Entry(
        "GOODSST2",
        ("length",),
        ("negative", "positive"),
        "sentences",
        _embed_sentences,
        published={
            ("length", "covariate"): (24_744, 5301, 17_206, 17_490),
            ("length", "concept"): (27_270, 5843, 15_142, 15_944),
        },
    ),
    "hiv": Entry(
        "GOODHIV",
        ("scaffold", "size"),
        ("inactive", "active"),
        "molecules",
        _read_hiv,
        imbalanced=True,
        metric="roc_auc",
        published={
            ("scaffold", "covariate"): (24_682, 4112, 4113, 4108),
            ("scaffold", "concept"): (15_209, 3258, 9365, 10_037),
            ("size", "covariate"): (26_169, 4112, 2773, 3961),
            ("size", "concept"): (14_454, 3096, 9956, 10_525),
        },
    ),
    "webkb": Entry(
        "GOODWebKB",
        ("university",),
        _numbered(5),
        "nodes",
        _read_webkb,
        published={
            ("university", "covariate"): (244, 61, 125, 126),
            ("university", "concept"): (282, 60, 106, 109),
        },
    ),
    "twitch": Entry(
        "GOODTwitch",
        ("language",),
        ("not mature", "mature"),
        "nodes",
        _read_twitch,
        metric="roc_auc",
        published={
            ("language", "covariate"): (14_448, 3412, 6551, 6297),
            ("language", "concept"): (13_605, 2914, 6762, 7925),
        },
    ),
    "citeseer": _study_set(6, "nodes", citations.CITESEER, citations.build_citeseer),
    "dblp": _study_set(4, "nodes", citations.DBLP, citations.build_dblp),
    "imdb-multi": _study_set(3, "graphs", social.IMDB_MULTI, social.build_imdb_multi),
    "reddit-binary": _study_set(2, "graphs", social.REDDIT_BINARY, social.build_reddit_binary),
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
    check_choice(f"{name} shift", shift, entry.shifts)
    check_at_least(0, data_seed=seed)
    can_build = good_root is None and shift in entry.built_shifts
    if num_graphs is not None and not (can_build and entry.generated):
        raise ValueError("num_graphs applies only to generated datasets")

    request = Request(name, domain, shift, seed, num_graphs)
    found = entry.build(request) if can_build else None
    (graphs, splits), source = found or _official(entry, request, good_root)
    published = entry.published.get((domain, shift))
    if published and num_graphs is None:
        sizes = tuple(len(splits[split]) for split in ("train", "id_val", "val", "test"))
        if sizes != published:
            unit = "nodes" if entry.inputs == "nodes" else "graphs"
            warnings.warn(
                f"{name}'s train, ID, val and test splits have {sizes} {unit}, and the published "
                f"ones {published}",
                stacklevel=2,
            )

    classes = list(entry.classes)
    if name in ("twitter", "twitch") and found is None:
        classes = list(_numbered(len(classes)))  # the official numbering is not documented
    prior = class_shares(graphs.y[splits["train"]], len(classes))
    targets = Targets("classification", ["label"], [classes])
    schema = Schema(entry.inputs, *_codings(entry, graphs), targets, prior)
    return Dataset(graphs, splits, len(classes), source, schema, entry.metric, entry.imbalanced)


def _official(
    entry: Entry, request: Request, good_root: str | os.PathLike[str] | None
) -> tuple[Built, str]:
    if (folder := entry.good_folder) is None:
        raise ValueError(f"{request.name} is not one of GOOD's datasets: leave out --good-root")
    key, classes = f"{request.name}-{request.domain}-{request.shift}", len(entry.classes)
    nodes = entry.inputs == "nodes"
    members = (good.network_paths if nodes else good.split_paths)(
        folder, request.domain, request.shift
    )
    read = partial(good.read_network if nodes else good.read_splits, num_classes=classes)
    if good_root is None:
        built = cached(
            f"{key}-hub-{good.REVISION[:12]}",
            classes,
            lambda: good.download_splits(folder, members, read),
        )
        return built, "GOOD's official archive, downloaded"
    root = Path(good_root).expanduser().resolve()
    files = {split: required(root / member) for split, member in members.items()}
    stamps = [(str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in files.values()]
    built = cached(f"{key}-files-{_digest(stamps)}", classes, lambda: read(files))
    return built, "GOOD's official files"


def _codings(entry: Entry, graphs: Graphs) -> tuple[Coding, Coding]:
    if entry.inputs != "molecules":
        featureless = graphs.x.size(1) == 1 and bool((graphs.x == 1).all())
        return Coding(0 if featureless else graphs.x.size(1)), Coding()
    for name, sizes in (("x", ATOM_CATEGORIES), ("edge_attr", BOND_CATEGORIES)):
        check_shape(f"the molecules' {name}", values := getattr(graphs, name), ("rows", len(sizes)))
        for column, size in enumerate(sizes):
            check_range(f"column {column} of the molecules' {name}", values[:, column], size)
    return CODINGS


def _digest(content: object) -> str:
    return hashlib.sha256(ascii(content).encode()).hexdigest()[:12]
