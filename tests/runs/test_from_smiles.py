"""Molecules as PyG graphs: ours, and those that a program brings to a run's model."""

import pytest
import torch
from torch_geometric.data import Batch, Data

import moefast
from moefast.data import from_smiles
from moefast.data.formats import descriptors, molecules
from moefast.training import load_model
from tests.molecules import ROWS

pytest.importorskip("rdkit", reason="needs the extra `chem`")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

_, SMILES, LABELS = zip(*ROWS, strict=True)
NEW = ["OC(=O)c1ccccc1OC(C)=O", "C", "[Na+].[Cl-]", "C[C@H](N)/C=C/c1cc[nH]c1", "N->[Pt](Cl)Cl"]
TINY = {"hidden_channels": 8, "num_layers": 1, "epochs": 1, "metric": "accuracy"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return moefast.fit(SMILES, LABELS, out=tmp_path_factory.mktemp("run"), **TINY)


def probabilities(model, graphs):
    with torch.no_grad():
        return model(Batch.from_data_list(graphs)).logits.double().softmax(1)


def test_the_graphs_give_what_their_smiles_give(run, tmp_path):
    expected, graphs = run.predict(NEW).probabilities, from_smiles(NEW)
    torch.save(graphs, tmp_path / "graphs.pt")
    for source in (graphs, Batch.from_data_list(graphs), tmp_path / "graphs.pt"):
        assert torch.equal(run.predict(source).probabilities, expected)
    torch.testing.assert_close(probabilities(run.models[0], graphs), expected, atol=1e-6, rtol=0)


def test_they_train_as_their_smiles_do(run, tmp_path):
    again = moefast.fit(from_smiles(SMILES), LABELS, out=tmp_path, **TINY)
    assert again.splits == run.splits
    assert torch.equal(again.predict(NEW).probabilities, run.predict(NEW).probabilities)


def test_a_changed_graph_is_not_taken_for_its_smiles(run, tmp_path):
    graphs = from_smiles(SMILES)
    graphs[0].graph_attr += 1
    with pytest.warns(UserWarning, match="'graph_attr' are not read"):
        run.predict(graphs)
    graphs[3].x[0, 0] = 9
    with pytest.raises(ValueError, match="graph 3 is not what from_smiles makes"):
        run.predict(graphs)
    with pytest.warns(UserWarning, match="plain graphs|not read"):
        plain = moefast.fit(graphs, LABELS, out=tmp_path, split="random", **TINY)
    with pytest.warns(UserWarning, match="not read"):
        assert not plain.predict(from_smiles(SMILES[:2])).errors


def test_what_is_no_molecule_is_named():
    with pytest.raises(ValueError, match="invalid SMILES 'C1'"):
        from_smiles("C1")
    with pytest.warns(UserWarning, match="molecule [02] has no graph"):
        blank, methane, wrong = from_smiles([float("nan"), " C ", "C1"], "none")
    assert blank is wrong is None
    assert (methane.smiles, methane.num_edges, methane.graph_attr.shape) == ("C", 0, (1, 0))
    assert from_smiles([]) == []


def test_a_model_takes_graphs_without_graph_attr_as_in_the_first_release(run):
    bare = [Data(graph.x, graph.edge_index, graph.edge_attr) for graph in from_smiles(NEW)]
    model = load_model(run.folder / "seed-0/best_val.safetensors")
    expected = run.predict(NEW).probabilities
    torch.testing.assert_close(probabilities(model, bare), expected, atol=1e-6, rtol=0)
    torch.testing.assert_close(model(bare[0]).logits.softmax(1), expected[:1].float())
    broken = bare[0].edge_subgraph(torch.arange(0, bare[0].num_edges, 3))
    drawn = Data(torch.randint(2, (9, 9)), torch.randint(9, (2, 20)), torch.randint(2, (20, 3)))
    model.loss(
        out := model(Batch.from_data_list([broken, drawn])), torch.arange(2)
    ).total.backward()
    assert out.logits.isfinite().all()


def test_a_graph_holds_all_that_the_molecule_features_need():
    batch = Batch.from_data_list(from_smiles([*NEW, "[CH3]", "O=[N+]([O-])c1ccncc1", "*CC#N"]))
    graphs = batch.x, batch.edge_index, batch.edge_attr, batch.batch, batch.num_graphs
    found = descriptors.describe_molecules(molecules.rebuilt(*graphs), "both")
    torch.testing.assert_close(found, batch.graph_attr)
