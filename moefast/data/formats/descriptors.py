"""Numbers that describe a whole molecule: RDKit's descriptors, and a count fingerprint.

Stored models depend on the columns here and on their order. Others need a new name in `KINDS`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moefast.data.formats.molecules import chem, in_parts, parse
from moefast.data.graphs import Graphs

# Of those that RDKit computes in C++, and so quickly, the ones that need no stereochemistry.
_PROPERTIES = """amw lipinskiHBA lipinskiHBD NumRotatableBonds NumHBD NumHBA NumHeavyAtoms NumAtoms
    NumHeteroatoms NumAmideBonds FractionCSP3 NumRings NumAromaticRings NumAliphaticRings
    NumSaturatedRings NumHeterocycles NumAromaticHeterocycles NumSaturatedHeterocycles
    NumAliphaticHeterocycles NumSpiroAtoms NumBridgeheadAtoms labuteASA tpsa CrippenClogP CrippenMR
    chi0v chi1v chi0n chi1n hallKierAlpha kappa1 kappa2""".split()  # noqa: SIM905
_FAMILIES = {"SlogP_VSA_": 12, "SMR_VSA_": 10, "PEOE_VSA_": 14, "MQNs_": 42}
DESCRIPTORS = len(_PROPERTIES) + sum(_FAMILIES.values())
FINGERPRINT_BITS, FINGERPRINT_RADIUS = 2048, 2

Describer = Callable[[Any], Sequence[float]]


def _descriptors() -> Describer:
    rd = chem("Chem.rdMolDescriptors")
    parts = [rd.Properties(_PROPERTIES).ComputeProperties, *(getattr(rd, f) for f in _FAMILIES)]
    return lambda molecule: [value for part in parts for value in part(molecule)]


def _fingerprint() -> Describer:
    rd = chem("Chem.rdFingerprintGenerator")
    morgan = rd.GetMorganGenerator(radius=FINGERPRINT_RADIUS, fpSize=FINGERPRINT_BITS)
    return morgan.GetCountFingerprintAsNumPy


_DESCRIPTORS, _FINGERPRINT = (DESCRIPTORS, _descriptors), (FINGERPRINT_BITS, _fingerprint)
KINDS = {  # each part's width, and what makes its describer
    "none": (),
    "descriptors": (_DESCRIPTORS,),
    "fingerprint": (_FINGERPRINT,),
    "both": (_DESCRIPTORS, _FINGERPRINT),
}


def width(kind: str) -> int:
    return sum(columns for columns, _ in KINDS[kind])


def described(graphs: Graphs, kind: str) -> Graphs:
    """The molecules, with these columns after any that `graph_attr` has."""
    if not KINDS[kind]:
        return graphs
    table = describe(graphs.texts or (), kind)
    own = graphs.graph_attr
    return replace(graphs, graph_attr=table if own is None else torch.cat([own, table], 1))


def describe(smiles: Sequence[str], kind: str) -> Tensor:
    """[molecules, width(kind)]. A blank SMILES, and a value that RDKit cannot give, are zeros."""
    parts = in_parts(partial(_describe_part, kind), smiles, "describing molecules")
    return torch.from_numpy(np.concatenate(list(parts))).nan_to_num_(0, 0, 0)


def describe_molecules(molecules: Sequence[Any], kind: str) -> Tensor:
    """The same for RDKit's molecules."""
    return torch.from_numpy(_table(kind, molecules, len(molecules))).nan_to_num_(0, 0, 0)


def _describe_part(kind: str, smiles: Sequence[str]) -> np.ndarray:
    molecules = (parse(text, check_valence=False) if text else None for text in smiles)
    return _table(kind, molecules, len(smiles))


def _table(kind: str, molecules: Iterable[Any], count: int) -> np.ndarray:
    table = np.zeros((count, width(kind)), np.float32)
    parts = [make() for _, make in KINDS[kind]]
    with chem("rdBase").BlockLogs():
        for row, molecule in enumerate(molecules if parts else ()):
            if molecule is not None:
                table[row] = np.concatenate([part(molecule) for part in parts])
    return table
