"""Records from whatever users bring: a file, a folder, or Python's objects."""

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from moefast.data.config import DataConfig
from moefast.data.formats import molecules, ogb, pyg, tu
from moefast.data.formats.records import Records
from moefast.data.formats.sdf import read_sdf
from moefast.data.formats.table import Table, listed, table_of
from moefast.data.formats.text_file import naming_file, suffix_of, uncompressed
from moefast.data.graphs import Dataset, concatenate
from moefast.data.user.graphs import collection_records, dataset_records
from moefast.data.user.names import part_named, words_of
from moefast.data.user.network import read_network
from moefast.data.user.splits_on_disk import other_parts, splits_beside
from moefast.data.user.tables import SMILES, SMILES_SUFFIXES, join_parts, read_pieces

_SDF, _TORCH = (".sdf", ".sd", ".mol"), (".pt", ".pth")
_READ = (*_SDF, *_TORCH, *SMILES_SUFFIXES, ".csv", ".tsv", ".tab", ".txt", ".xlsx", ".parquet")
_PROCESSED = ("data.pt", "geometric_data_processed.pt")  # PyG's and OGB's
_UNREAD = {
    "unpack it": ".zip .tar .tgz .7z .rar .zst",
    "save it as CSV, or give fit a DataFrame": ".json .jsonl .xls .xlsb .ods .feather .arrow .h5",
    "load it yourself, and give fit the objects": ".pkl .pickle .npy .npz .bin .graphml .gml .mat",
    "convert it to SDF": ".mol2 .pdb .xyz .cif",
}


def read_records(
    source: Any, config: DataConfig, level: str | None = None, edges: Any = None
) -> Records:
    """The data to train on, with the splits that come with it."""
    return next(Reader(config, level, training=True).pieces(source, edges))


class Reader:
    """`level` says whether graphs or nodes are predicted. By default the labels decide."""

    def __init__(
        self,
        config: DataConfig,
        level: str | None,
        training: bool = False,
        molecules: bool | None = None,
    ) -> None:
        self.config, self.level, self.training = config, level, training
        self.molecules = molecules  # whether PyG's graphs are to be molecules, if a run says so
        self.key = SMILES.called(config.smiles_column)

    def pieces(self, source: Any, edges: Any = None, size: int | None = None) -> Iterator[Records]:
        """A text table of molecules comes `size` rows at a time, and anything else whole."""
        source = _resolved(source)
        if edges is not None:
            if not all(isinstance(t, Path) or _is_frame(t) for t in (source, _resolved(edges))):
                raise TypeError("edges goes with a table of nodes; both are paths or DataFrames")
            yield read_network(source, _resolved(edges), self.config)
        elif isinstance(source, Path) and (source.is_dir() or tu.is_edge_file(source)):
            yield self._folder(source)
        elif isinstance(source, Path):
            yield from (self._beside(source, each) for each in self._file(source, size))
        elif _is_frame(source):
            yield from self._tables(source, size)
        else:
            yield self._objects(source)

    def _tables(self, source: Any, size: int | None) -> Iterator[Records]:
        if self.level == "node":
            name = source if isinstance(source, Path) else "the DataFrame"
            raise ValueError(f"{name} is taken for a table of nodes: name its edges with --edges")
        for table in read_pieces(source, self.key, self.config.encoding, size):
            yield self._molecules(table, table.columns[str(table.key_column)])

    def _molecules(self, table: Table, smiles: list[str]) -> Records:
        by_scaffold = self.config.split in ("scaffold", "random-scaffold") or (
            self.config.split is None and "split" not in table.columns
        )
        smiles = ["" if row in table.problems else text for row, text in enumerate(smiles)]
        found = molecules.featurise(smiles, self.training and by_scaffold)
        return Records(
            **vars(replace(table, problems=found.problems | table.problems)),
            graphs=found.graphs,
            node_categories=found.atoms,
            edge_categories=found.bonds,
            molecules=True,
            scaffolds=found.scaffolds,
        )

    def _objects(self, source: Any) -> Records:
        if isinstance(source, Dataset):
            return dataset_records(source)
        if isinstance(source, Mapping):
            if not source or not all(part_named(str(name)) for name in source):
                raise TypeError(
                    "a dict must hold the parts train, val and test; or use a DataFrame"
                )
            return _joined({str(name): next(self.pieces(part)) for name, part in source.items()})
        if isinstance(source, str) or hasattr(source, "GetAtoms"):
            source = [source]
        if not hasattr(source, "edge_stores") and not hasattr(source, "num_features"):
            source = list(source)
            if any(isinstance(item, str) or hasattr(item, "GetAtoms") for item in source):
                return self._listed_molecules(source)
        return collection_records(pyg.from_memory(source), self.level, self.molecules)

    def _listed_molecules(self, items: list[Any]) -> Records:
        """SMILES or RDKit's molecules, whose properties become columns."""
        rows = [
            {name: item.GetProp(name) for name in item.GetPropNames()}
            if hasattr(item, "GetPropNames")
            else {}
            for item in items
        ]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        columns["smiles"] = items
        table = table_of(list(columns), columns.values(), key_column="smiles", unit="molecule")
        return self._molecules(table, table.columns["smiles"])

    def _file(self, path: Path, size: int | None = None) -> Iterator[Records]:
        suffix = suffix_of(path)
        for advice, suffixes in _UNREAD.items():
            if suffix in suffixes.split():
                raise ValueError(f"moefast does not read {suffix} files such as {path}: {advice}")
        if suffix in _SDF:
            yield self._molecules(*read_sdf(path, self.config.encoding))
        elif suffix in _TORCH:
            with naming_file(path):
                records = collection_records(pyg.read_collection(path), self.level, self.molecules)
            yield records
        else:
            yield from self._tables(path, size)

    def _folder(self, path: Path) -> Records:
        found = tu.edge_files(path) if path.is_dir() else [path]
        if len(found) > 1:
            raise ValueError(f"{path} holds several TU datasets ({listed(f.name for f in found)})")
        if found:
            own, records = tu.files_of(found[0]), tu.read_tu(found[0], self.config.encoding)
            records = self._beside(found[0].parent, records, *own.values())
            read = {file for split in records.stored_splits.values() for file in split.files}
            others = set(found[0].parent.glob(uncompressed(found[0]).stem[:-1] + "*")) - read
            unread = sorted(file.name for file in others if file not in own.values())
            if unread and self.training:
                warnings.warn(f"the files {listed(unread)} are not read", stacklevel=2)
            return records
        saved = (path / place / name for place in ("", "processed") for name in _PROCESSED)
        if file := next(filter(Path.is_file, saved), None):
            return self._beside(path, next(self._file(file)))
        if raw := ogb.raw_folder(path):
            return self._beside(raw, self._raw_ogb(raw))
        for place in (path / "processed", path):
            if len(parts := _part_files(place)) > 1:
                return _joined({name: next(self._file(file)) for name, file in parts.items()})
        raise ValueError(
            f"{path} holds no NAME_A.txt, processed/data.pt or OGB's raw/num-node-list.csv.gz, "
            "nor one file each for train and test"
        )

    def _raw_ogb(self, raw: Path) -> Records:
        """OGB lists an undirected edge once, and its folder does not say whether they are."""
        collection = ogb.read_ogb(raw, self.config.encoding)
        with naming_file(raw):
            doubled = None if self.config.directed else ogb.with_reverse_edges(collection)
            records = collection_records(doubled or collection, self.level)
        note = "each edge also counts in reverse (see --directed)"
        return replace(records, notes=(note,) if doubled else ())

    def _beside(self, path: Path, records: Records, *own: Path) -> Records:
        if not self.training:
            return records
        if self.config.split is None and (others := other_parts(path)):
            cause = f"{listed(file.name for file in others)} beside {path.name} are not read"
            warnings.warn(f"{cause}: to use that split, pass their folder as --data", stacklevel=2)
        found = splits_beside(path, own, self.config.encoding)
        return replace(records, stored_splits=records.stored_splits | found)


def _resolved(source: Any) -> Any:
    """A Path that exists, a DataFrame for any kind of frame, or the object itself."""
    if hasattr(source, "to_pandas"):
        return source.to_pandas()
    if not isinstance(source, (str, os.PathLike)):
        return source
    if os.path.exists(path := os.path.expanduser(source)):  # noqa: PTH110, PTH111 (they never raise)
        return Path(path)
    if isinstance(source, str) and suffix_of(Path(source)) not in _READ:
        try:
            molecules.parse(source.strip())
        except (ValueError, ImportError) as error:
            raise FileNotFoundError(f"{source} does not exist, and is no SMILES") from error
        return source
    raise FileNotFoundError(f"{source} does not exist")


def _is_frame(source: Any) -> bool:
    return hasattr(source, "iloc") and hasattr(source, "columns")


def _part_files(folder: Path) -> dict[str, Path]:
    """Such as train.csv and test.csv, by their parts; none if a part has two files."""
    parts: dict[str, Path] = {}
    for file in sorted(folder.glob("[!.]*")):
        words = words_of(uncompressed(file).stem)
        named = ("_".join(words[i : i + n]) for n in (2, 1) for i in range(len(words)))
        part = next(filter(None, map(part_named, named)), None)
        if part and suffix_of(file) in _READ and parts.setdefault(part, file) != file:
            return {}
    return dict(sorted(parts.items(), key=lambda pair: pair[0] != "train"))


def _joined(parts: dict[str, Records]) -> Records:
    records = list(parts.values())
    shapes = {
        (each.inputs, each.graphs.x.size(1), each.node_categories.size(1), *each.label_columns)
        for each in records
        if each.label_columns or not records[0].label_columns
    }
    if len(shapes) > 1 or records[0].inputs == "nodes":
        raise ValueError(f"the parts {listed(parts)} must be graphs with the same kind of features")
    numbered = {name: replace(r, numbers=r.numbers or range(len(r))) for name, r in parts.items()}
    return replace(
        records[0],
        **vars(join_parts(numbered)),
        graphs=concatenate([each.graphs for each in records]),
        node_categories=torch.cat([each.node_categories for each in records]),
        edge_categories=torch.cat([each.edge_categories for each in records]),
        scaffolds=None,
        stored_splits={},
    )
