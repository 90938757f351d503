"""An exported run answers as `predict` does, at any size and without moefast."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GraphSAGE

import moefast
from moefast.data import from_smiles
from moefast.export import main
from moefast.models import METHODS
from moefast.models.baselines import forest
from tests.helpers import random_graphs
from tests.molecules import ROWS
from tests.runs.test_run import assert_refused
from tests.test_released import STORED
from tests.training.test_methods import easy_graphs, easy_network

TINY = {"hidden_channels": 6, "epochs": 1, "split": "random"}
WITHOUT_MOEFAST = """
import sys
sys.modules.update(dict.fromkeys(["moefast", "moefast_kernels", "torch_geometric", "rdkit"]))
import torch
model = torch.export.load("model.pt2").module()
torch.save([model(**inputs) for inputs in torch.load("inputs.pt")], "outputs.pt")
"""


def loaded(path):
    """The program as a function of a PyG batch, and its description."""
    files = {"description.json": ""}
    model = torch.export.load(path, extra_files=files).module()
    about = json.loads(files["description.json"])
    return lambda batch: model(**{name: batch[name] for name in about["inputs"]}), about


def assert_answers_as(found, expected):
    wanted = {name: getattr(expected, name) for name in ("probabilities", "calibrated", "gate")}
    if expected.probabilities is None:
        wanted["amounts"] = torch.tensor(expected.labels).double().view(len(expected.labels), -1)
    elif expected.calibrated.isnan().all():  # an old run without its data
        del wanted["calibrated"]
    wanted = {name: value for name, value in wanted.items() if value is not None and value.numel()}
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5, equal_nan=True)


def test_a_run_on_molecules_answers_in_a_process_without_moefast(tmp_path, capsys):
    pytest.importorskip("rdkit", reason="needs the extra `chem`")
    _, smiles, labels = zip(*ROWS, strict=True)
    run = moefast.fit(smiles, labels, out=tmp_path, balance=True, metric="accuracy", **TINY)
    assert main([str(tmp_path)]) == 0
    assert "graph_attr: float32 [B, 2158]" in capsys.readouterr().out
    cases = [["C"], ["[Na+].[Cl-]", "O"], ["NCC(=O)" * 80 + "O"], smiles]
    names = "x", "edge_index", "edge_attr", "batch", "graph_attr"
    batches = [Batch.from_data_list(from_smiles(case)) for case in cases]
    torch.save([{name: each[name] for name in names} for each in batches], tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", WITHOUT_MOEFAST], cwd=tmp_path, check=True)
    for found, case in zip(torch.load(tmp_path / "outputs.pt"), cases, strict=True):
        assert_answers_as(found, run.predict(case))


@pytest.mark.parametrize(
    ("method", "level"), [(n, each) for n, m in METHODS.items() if m.descends for each in m.levels]
)
def test_a_method_is_exported(tmp_path, request, method, level):
    if method != "dir" and not request.config.getoption("export_all"):  # its sizes depend on values
        pytest.skip("takes seconds: pass --export-all")
    data = easy_network() if level == "node" else easy_graphs(30)
    run = moefast.fit(data, method=method, environment="site", out=tmp_path, **TINY)
    model, _ = loaded(run.export())
    for graphs in (random_graphs(4, sizes=sizes) for sizes in ([1], [300], [6, 1, 40, 2])):
        for graph in graphs:
            del graph.y, graph.env_id
        batch = Batch.from_data_list(graphs)
        whole = Data(batch.x, batch.edge_index) if level == "node" else graphs
        assert_answers_as(model(batch), run.predict(whole))


def test_categories_seeds_and_units_are_inside_and_wrong_graphs_show(tmp_path):
    graphs = random_graphs((3, 2), 2, sizes=[6] * 30)
    for graph in graphs:
        graph.x, graph.y = 5 * graph.x + 1, 100 + 9 * torch.randn(1, 2)
    run = moefast.fit(graphs, method="erm", seeds=[0, 1], out=tmp_path, **TINY)
    model, about = loaded(run.export(tmp_path / "new/erm.pt2"))
    assert (about["classes"], about["seeds"]) == (["y_0", "y_1"], [0, 1])
    batch, expected = Batch.from_data_list(graphs[:4]), run.predict(graphs[:4])
    assert_answers_as(model(batch), expected)
    batch.x[0, 0], batch.edge_attr[-1, 0] = 2, torch.inf
    assert model(batch)["amounts"][:, 0].isnan().tolist() == [True, False, False, True]
    for node, cause in [(23, "joins two graphs"), (-1, "names no node")]:
        batch.edge_index[0, 0] = node
        with pytest.raises(RuntimeError, match=cause):
            model(batch)


def test_a_run_of_the_first_release_is_exported(tmp_path):
    run = moefast.load_run(shutil.copytree(STORED / "node-run", tmp_path / "run"))
    graph = Data(torch.randn(9, 3), torch.randint(9, (2, 20)))
    assert_answers_as(loaded(run.export())[0](graph), run.predict(graph))


class Branching(GraphSAGE):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index) * (2 if x.size(0) > 5000 else 1)


class Reading(GraphSAGE):
    def forward(self, x, edge_index):
        return super().forward(torch.from_numpy(x.detach().numpy()), edge_index)


@pytest.mark.usefixtures("registries")
@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "forest", "features": "site", "split": "random"}, "no neural network"),
        (TINY | {"gate_statistics": "batch"}, "depends on the rest of the batch"),
        (TINY | {"method": "erm", "backbone": "branching"}, "once a size exceeds 5000"),
        (TINY | {"method": "erm", "backbone": "reading"}, "cannot trace"),
    ],
)
def test_what_cannot_be_exported_is_refused(tmp_path, capsys, monkeypatch, options, cause):
    monkeypatch.setattr(forest, "MOST_TREES", 2)
    moefast.register_backbone("branching", Branching)
    moefast.register_backbone("reading", Reading)
    moefast.fit(easy_graphs(30), out=tmp_path, **options)
    files, _ = set(tmp_path.iterdir()), capsys.readouterr()
    assert_refused(capsys, main([str(tmp_path)]), cause)
    assert_refused(capsys, main([str(tmp_path), "--out", str(tmp_path / "config.json")]), ".pt2")
    assert files == set(tmp_path.iterdir())
