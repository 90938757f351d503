"""Molecules as graphs, in GOOD's coding, which is neither today's PyG's nor OGB's."""

import multiprocessing
import re
import sys
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from moefast.common.log import hides_bars
from moefast.common.optional import optional_import
from moefast.data.graphs import Graphs, offsets
from moefast.data.schema import Coding

ATOM_CATEGORIES = (119, 4, 11, 12, 9, 5, 8, 2, 2)
BOND_CATEGORIES = (5, 6, 2)
CODINGS = Coding.of_sizes(ATOM_CATEGORIES), Coding.of_sizes(BOND_CATEGORIES)
# RDKit recurses over atoms, and would overflow its stack on far larger ones.
MOST_ATOMS, LONGEST_SMILES = 2000, 20_000
MOLECULES_PER_TASK = 500
FEWEST_TASKS_PER_PROCESS = 2

CHIRALITY = ("CHI_UNSPECIFIED", "CHI_TETRAHEDRAL_CW", "CHI_TETRAHEDRAL_CCW")
HYBRIDISATION = ("UNSPECIFIED", "S", "SP", "SP2", "SP3", "SP3D", "SP3D2")
BOND_TYPES = ("SINGLE", "DOUBLE", "TRIPLE", "AROMATIC")
STEREO = ("STEREONONE", "STEREOZ", "STEREOE", "STEREOCIS", "STEREOTRANS")
_DONORS = (1, 5, 6, 7, 8, 9, 15, 16, 17, 33, 34, 35, 53)  # where a dative bond starts


def chem(module: str = "Chem") -> Any:
    return optional_import(f"rdkit.{module}", "chem")


def parse(smiles: str, check_valence: bool = True) -> Any:
    """The molecule as it is written, or a ValueError that says what is wrong with it."""
    if not smiles:
        raise ValueError("the SMILES is blank")
    if len(smiles) > LONGEST_SMILES:
        raise ValueError(f"the SMILES is longer than {LONGEST_SMILES} characters")
    rd, molecule, cause = chem(), None, ""
    options = rd.SmilesParserParams()
    options.parseName = False  # or "CC O" would be ethane
    readable = smiles.isascii() and smiles.isprintable()  # RDKit would stop at anything else
    with chem("rdBase").BlockLogs():
        if readable and (molecule := rd.MolFromSmiles(smiles, options)) is None:
            options.sanitize = options.removeHs = False
            if (raw := rd.MolFromSmiles(smiles, options)) and not check_valence:
                raw.UpdatePropertyCache(strict=False)
                rd.SanitizeMol(raw, rd.SANITIZE_ALL ^ rd.SANITIZE_PROPERTIES)
                return raw
            problems = rd.DetectChemistryProblems(raw) if raw else ()
            cause = f" ({problems[0].Message().strip()})" if problems else ""
    if molecule is None or not molecule.GetNumAtoms():
        raise ValueError(f"invalid SMILES {smiles[:60]!r}{cause}")
    return molecule


def canonical(molecule: Any) -> str:
    if molecule.GetNumAtoms() > MOST_ATOMS:
        raise ValueError(f"the molecule has more than {MOST_ATOMS} atoms")
    smiles = chem().MolToSmiles(molecule)
    if not re.search(r":\d+\]", smiles):
        return smiles
    for atom in molecule.GetAtoms():
        atom.SetAtomMapNum(0)
    return canonical(parse(chem().MolToSmiles(molecule)))  # the numbers may have made stereocentres


def scaffold(molecule: Any) -> str:
    """The SMILES of the Bemis-Murcko scaffold, without chirality; empty without a ring."""
    rd = chem()
    # RDKit's own MurckoScaffoldSmiles would check the valences again.
    core = rd.MurckoDecompose(molecule)
    core.ClearComputedProps()
    core.UpdatePropertyCache(strict=False)
    rd.GetSymmSSSR(core)
    return rd.MolToSmiles(core, isomericSmiles=False)


class Molecules(NamedTuple):
    graphs: Graphs  # without features; its texts are the SMILES that were featurised
    atoms: Tensor  # [V, 9] categories
    bonds: Tensor  # [E, 3] categories
    scaffolds: list[str] | None
    problems: dict[int, str]  # these rows are graphs without nodes


def read_canonical(smiles: str) -> tuple[str, Any]:
    """The molecule of the canonical SMILES, so that its spelling cannot matter."""
    text = canonical(molecule := parse(smiles))
    return text, molecule if text == smiles else parse(text)


def read_as_written(smiles: str) -> tuple[str, Any]:
    """As GOOD does, whose RDKit took a few valences that later ones refuse."""
    return smiles, parse(smiles, check_valence=False)


def in_parts(work: Callable[[Any], Any], smiles: Sequence[str], title: str) -> Iterable[Any]:
    """Each part's result, from as many cores as PyTorch has threads, where processes can fork."""
    chem()  # imported once, ahead of the fork
    starts = range(0, max(len(smiles), 1), MOLECULES_PER_TASK)
    tasks: Any = [smiles[start : start + MOLECULES_PER_TASK] for start in starts]
    workers = min(torch.get_num_threads(), len(tasks) // FEWEST_TASKS_PER_PROCESS)
    fork = workers > 1 and sys.platform == "linux" and not multiprocessing.current_process().daemon
    results = DataLoader(  # an ordered map whose processes end with this one
        tasks,
        batch_size=None,
        collate_fn=work,
        num_workers=workers if fork else 0,
        multiprocessing_context="fork" if fork else None,
        generator=torch.Generator(),  # or it would draw from the caller's
    )
    return tqdm(results, title, leave=False, disable=hides_bars(), delay=2)


def featurise(
    smiles: Sequence[str],
    with_scaffolds: bool = False,
    read: Callable[[str], tuple[str, Any]] = read_canonical,
) -> Molecules:
    parts = in_parts(partial(_featurise_task, read, with_scaffolds), smiles, "reading molecules")
    atoms, edges, rows = zip(*parts, strict=True)
    texts, scaffolds, problems, num_atoms, num_edges = (
        [row[field] for task in rows for row in task] for field in range(5)
    )
    x = torch.from_numpy(np.concatenate(atoms, dtype=np.int16)).view(-1, len(ATOM_CATEGORIES))
    edge_rows = torch.from_numpy(np.concatenate(edges, dtype=np.int16)).view(-1, 5)
    graphs = Graphs(
        x=torch.empty(len(x), 0),
        edge_index=edge_rows[:, :2].T.contiguous().long(),
        node_ptr=offsets(num_atoms),
        edge_ptr=offsets(num_edges),
        y=torch.zeros(len(smiles), dtype=torch.int64),
        edge_attr=torch.empty(len(edge_rows), 0),
        texts=texts,
    )
    x = x.clamp(min=0).minimum(torch.tensor(ATOM_CATEGORIES, dtype=torch.int16) - 1)
    failed = {row: problem for row, problem in enumerate(problems) if problem}
    return Molecules(graphs, x, edge_rows[:, 2:], scaffolds if with_scaffolds else None, failed)


def rebuilt(
    atoms: Tensor, edge_index: Tensor, bonds: Tensor, batch: Tensor, count: int
) -> list[Any]:
    """The molecules of a batch in this coding, which holds no isotopes. Stereo is left out.

    They are not sanitised, so that a graph which has lost some edges is a molecule too.
    """
    rd = chem()
    hybridisations = [getattr(rd.HybridizationType, name) for name in (*HYBRIDISATION, "OTHER")]
    bond_types = [getattr(rd.BondType, name) for name in ("DATIVE", *BOND_TYPES)]
    built, owners, places = [rd.RWMol() for _ in range(count)], batch.tolist(), []
    for owner, row in zip(owners, atoms.tolist(), strict=True):
        number, _, _, charge, hydrogens, radicals, hybridisation, aromatic, _ = row
        atom = rd.Atom(number)
        atom.SetFormalCharge(charge - 5)
        atom.SetNoImplicit(True)
        atom.SetNumExplicitHs(hydrogens)
        atom.SetNumRadicalElectrons(radicals)
        atom.SetHybridization(hybridisations[hybridisation])
        atom.SetIsAromatic(bool(aromatic))
        places.append(built[owner].AddAtom(atom))
    for (u, v), (kind, _, conjugated) in zip(edge_index.T.tolist(), bonds.tolist(), strict=True):
        molecule, ends = built[owners[u]], (places[u], places[v])
        if u != v and molecule.GetBondBetweenAtoms(*ends) is None:
            if not kind and molecule.GetAtomWithIdx(ends[1]).GetAtomicNum() in _DONORS:
                ends = ends[::-1]
            molecule.AddBond(*ends, bond_types[kind])
            molecule.GetBondBetweenAtoms(*ends).SetIsConjugated(bool(conjugated))
    for molecule in built:
        molecule.UpdatePropertyCache(strict=False)
        rd.GetSymmSSSR(molecule)
    return built


def _featurise_task(
    read: Callable[[str], tuple[str, Any]], with_scaffolds: bool, smiles: Sequence[str]
) -> tuple[array, array, list[tuple[str, str, str, int, int]]]:
    """Flat atoms and edges; and each row's SMILES, scaffold, problem and numbers of both."""
    rd = chem()

    def positions(kind: Any, names: Sequence[str], first: int = 0) -> dict[Any, int]:
        return {getattr(kind, name): i for i, name in enumerate(names, first)}

    chirality, stereo = positions(rd.ChiralType, CHIRALITY), positions(rd.BondStereo, STEREO)
    hybridisation = positions(rd.HybridizationType, HYBRIDISATION)
    bond_types = positions(rd.BondType, BOND_TYPES, first=1)
    atoms, bonds, rows = array("h"), array("h"), []
    for written in smiles:
        try:
            text, molecule = read(written)
            core = scaffold(molecule) if with_scaffolds else ""
        except (ValueError, RuntimeError) as error:  # the second is RDKit giving up
            rows.append(("", "", str(error), 0, 0))
            continue
        size, edges = molecule.GetNumAtoms(), []
        for atom in map(molecule.GetAtomWithIdx, range(size)):
            atoms.extend(
                (
                    atom.GetAtomicNum(),
                    chirality.get(atom.GetChiralTag(), 3),
                    atom.GetTotalDegree(),
                    atom.GetFormalCharge() + 5,
                    atom.GetTotalNumHs(),
                    atom.GetNumRadicalElectrons(),
                    hybridisation.get(atom.GetHybridization(), 7),
                    atom.GetIsAromatic(),
                    atom.IsInRing(),
                )
            )
        for bond in map(molecule.GetBondWithIdx, range(molecule.GetNumBonds())):
            u, v = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx()
            kind = bond_types.get(bond.GetBondType(), 0), stereo.get(bond.GetStereo(), 5)
            edges += [(*ends, *kind, bond.GetIsConjugated()) for ends in ((u, v), (v, u))]
        for edge in sorted(edges):
            bonds.extend(edge)
        rows.append((text, core, "", size, len(edges)))
    return atoms, bonds, rows
