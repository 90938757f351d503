"""Molecules as PyG graphs, and such graphs as molecules again."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from moefast.common.checks import check_choice
from moefast.data.formats import descriptors, molecules
from moefast.data.formats.records import Records
from moefast.data.formats.table import Table, cell_text
from moefast.data.user.reports import warn_of_problems


def from_smiles(smiles: Any, molecule_features: str = "both") -> Any:
    """The PyG graph that a run makes of a molecule, or a list of them for several molecules.

    A graph has the categories `x` [N, 9] and `edge_attr` [E, 3], `edge_index`, `graph_attr` [1, D]
    and the canonical `smiles`, whose order its atoms have.

    Args:
        smiles: SMILES or RDKit's molecules. A single one that cannot be read is an error; among
            several, it gives None and a warning.
        molecule_features: what `graph_attr` holds, as the option of that name says for a run.

    Example:
        >>> from_smiles("OCC")
        Data(x=[3, 9], edge_index=[2, 4], edge_attr=[4, 3], graph_attr=[1, 2158], smiles='CCO')
    """
    from torch_geometric.data import Data  # slow to import

    check_choice("molecule_features", molecule_features, descriptors.KINDS)
    is_single = isinstance(smiles, str) or hasattr(smiles, "GetAtoms")
    if hasattr(smiles, "columns") or not (is_single or isinstance(smiles, Iterable)):
        raise TypeError(f"pass SMILES, or a list or column of them; got {type(smiles).__name__}")
    found = molecules.featurise([cell_text(each) for each in ([smiles] if is_single else smiles)])
    if is_single and found.problems:
        raise ValueError(found.problems[0])
    warn_of_problems(Table(columns={}, unit="molecule"), found.problems, "has no graph")
    flat, texts = found.graphs, found.graphs.texts or []
    atoms, edges = flat.node_ptr.diff().tolist(), flat.edge_ptr.diff().tolist()
    parts = {
        "x": found.atoms.long().split(atoms),
        "edge_index": flat.edge_index.split(edges, 1),
        "edge_attr": found.bonds.long().split(edges),
        "graph_attr": descriptors.describe(texts, molecule_features).split(1),
    }
    graphs = [  # of copies, or saving one graph would save them all
        Data(**{name: parts[name][row].clone() for name in parts}, smiles=text) if text else None
        for row, text in enumerate(texts)
    ]
    return graphs[0] if is_single else graphs


def as_molecules(records: Records) -> Records:
    """Graphs that are just those of their column `smiles`; or an error that names another."""
    given, found = records.graphs, molecules.featurise(records.columns["smiles"])
    ours = found.graphs

    def parts(graphs: Any, atoms: Any, bonds: Any) -> Iterable[list[Any]]:
        nodes, edges = graphs.node_ptr.diff().tolist(), graphs.edge_ptr.diff().tolist()
        tables = atoms.split(nodes), graphs.edge_index.T.split(edges), bonds.split(edges)
        return ([table.tolist() for table in each] for each in zip(*tables, strict=True))

    theirs = parts(given, records.node_categories, records.edge_categories)
    for row, (a, b) in enumerate(zip(theirs, parts(ours, found.atoms, found.bonds), strict=True)):
        if a != b or row in found.problems:
            raise ValueError(f"{records.place(row)} is not what from_smiles makes of its smiles")
    categories: Any = {"node_categories": found.atoms, "edge_categories": found.bonds}
    return replace(records, graphs=ours, molecules=True, key_column="smiles", **categories)


def describes(graph_attr: Any, smiles: list[str]) -> bool:
    """Whether the graphs' attribute is what `from_smiles` gave them, which a run makes anew."""
    rows = list(graph_attr)
    kinds = {descriptors.width(kind): kind for kind in descriptors.KINDS}
    widths = {row.numel() if isinstance(row, torch.Tensor) else None for row in rows}
    if len(rows) != len(smiles) or len(widths) > 1 or (width := widths.pop()) not in kinds:
        return False
    table = torch.stack([row.flatten().float().cpu() for row in rows])
    return torch.allclose(table, descriptors.describe(smiles, kinds[width]))
