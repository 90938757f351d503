import json

import pytest
import torch
from torch_geometric.data import Data

import moefast
from moefast.shifts import main
from tests.molecules import ROWS, write_table
from tests.runs.test_run import assert_refused
from tests.training.test_methods import easy_network

pytest.importorskip("matplotlib", reason="needs the extra `plots`")
QUICK = {"method": "erm", "epochs": 1, "hidden_channels": 4, "num_layers": 1}


def compared(run, file):
    assert main([str(run.folder), str(file)]) == 0
    stem = run.folder / f"shifts/data-{file.name}"
    assert stem.with_name(f"{stem.name}.png").read_bytes().startswith(b"\x89PNG")
    found = json.loads(stem.with_name(f"{stem.name}.json").read_text())
    rows = found["traits"] | found["features"]
    return found, {name for name, row in rows.items() if row["differs"]}


def rings(count, nodes, shift=0.0):
    edges = torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)])
    moved = torch.tensor([0, shift, 0])
    return [Data(torch.randn(1, 3).repeat(nodes, 1) + moved, edges, y=i % 2) for i in range(count)]


def test_it_names_what_was_changed_and_nothing_else(tmp_path, capsys):
    run = moefast.fit(rings(200, 5), split="random", out=tmp_path / "run", **QUICK)
    torch.save(rings(100, 5), file := tmp_path / "new.pt")
    assert compared(run, file)[1] == set()
    torch.save(graphs := rings(100, 60, shift=-2), file)
    found, differing = compared(run, file)
    assert differing == {"nodes", "novelty", "x[1]"}
    assert found["traits"]["nodes"]["new"] == [60, 60, 60]
    assert found["features"]["x[1]"]["new"] == pytest.approx(-2, abs=0.3)
    assert found["novel"] == run.predict(graphs).novel.double().mean() == 1
    capsys.readouterr()
    assert_refused(capsys, main([str(run.folder), str(file), "--split", "val"]), "cannot go with")


def test_molecules_show_their_elements_and_scaffolds(tmp_path, capsys):
    pytest.importorskip("rdkit", reason="needs the extra `chem`")
    run = moefast.fit(write_table(tmp_path / "a.csv"), split="random", out=tmp_path / "r", **QUICK)
    smiles = ["Br" + "C" * n for n in range(1, 10)] + [ROWS[0][1], "C1CC"]
    file = write_table(tmp_path / "new.csv", zip(smiles, strict=True), ["smiles"])
    found, differing = compared(run, file)
    assert {"atoms: Br", "atoms: in a ring"} <= differing
    assert found["features"]["bonds: aromatic"]["new"] == pytest.approx(6 / 7 / 10)
    assert found["scaffolds"]["unseen"] == 0.9
    assert found["scaffolds"]["commonest_unseen"] == {"": 9}
    assert "line 12 is left out" in capsys.readouterr().err


def test_a_network_shows_its_degrees(tmp_path):
    run = moefast.fit(network := easy_network(), out=tmp_path / "run", **QUICK)
    network.edge_index = network.edge_index[:, ::4]
    torch.save(network, file := tmp_path / "new.pt")
    assert {"degree"} <= compared(run, file)[1] <= {"degree", "neighbours' degree", "novelty"}
