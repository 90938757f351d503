from functools import partial

import pytest
import torch
from torch import nn
from torch_geometric.data import Batch
from torch_geometric.nn import GCN, GINEConv, GraphSAGE, SAGEConv, global_mean_pool

import moefast
from moefast import train
from moefast.nn.backbones import BACKBONES, Shape
from tests.helpers import random_graphs

pytestmark = pytest.mark.usefixtures("registries")
NORMED = partial(GraphSAGE, norm="batch_norm")


class Tied(nn.Module):
    """One convolution for all layers, which reads edges' features and the batch."""

    def __init__(self, in_channels, hidden_channels, num_layers, dropout, edge_dim):
        super().__init__()
        self.first = nn.Linear(in_channels, hidden_channels)
        conv = GINEConv(nn.Linear(hidden_channels, hidden_channels), edge_dim=edge_dim)
        self.convs = nn.ModuleList([conv] * num_layers)

    def forward(self, x, edge_index, edge_attr, batch):
        x = self.first(x)
        for conv in self.convs:
            x = conv(x, edge_index, edge_attr).relu()
        return x - global_mean_pool(x, batch)[batch] / 2


@pytest.mark.usefixtures("fuse_everything")
def test_it_is_fused_and_equals_the_plain_module():
    moefast.register_backbone("sage", NORMED)
    model = moefast.ERM(3, 2, backbone="sage", hidden_channels=8, dropout=0.0)
    plain = NORMED(3, 8, 3)
    plain.load_state_dict(model.encoder.experts[0].state_dict())
    batch = Batch.from_data_list(random_graphs(3))
    expected = global_mean_pool(plain(batch.x, batch.edge_index), batch.batch)
    torch.testing.assert_close(model(batch).embedding, expected)
    rows = moefast.acceleration_report(model.encoder.experts[0])
    assert [row.backend[:3] for row in rows if row.kind == "SAGEConv"] == ["cpu"] * 3


def test_each_expert_gets_its_own_weights_on_the_messages():
    moefast.register_backbone("plain-gcn", partial(GCN, normalize=False))
    backbone = BACKBONES["plain-gcn"](Shape(2, 3, 8, 2, 0.0))
    x, edges, weights = torch.randn(6, 3), torch.randint(6, (2, 15)), torch.rand(2, 15)
    found = backbone(x, moefast.GraphPlan(edges, 6), None, weights)
    for k, module in enumerate(backbone.experts):
        torch.testing.assert_close(found[k], module(x, edges, edge_weight=weights[k]))


@pytest.mark.parametrize("name", ["graphmetro", "ensemble", "gsat", "ciga", "leci", "aia"])
def test_methods_that_use_a_backbone_in_other_ways_train_it(name, tmp_path):
    moefast.register_backbone("sage", NORMED)
    flags = "--dataset motif --num-graphs 55 --hidden-channels 4 --epochs 1 --backbone sage"
    assert train.main([*flags.split(), "--method", name, "--out", str(tmp_path)]) == 0
    assert any(isinstance(m, SAGEConv) for m in moefast.load_run(tmp_path).models[0].modules())


def test_its_batch_norms_are_refreshed():
    moefast.register_backbone("sage", NORMED)
    model = moefast.ERM(3, 2, backbone="sage", hidden_channels=8)
    batches = [Batch.from_data_list(random_graphs(3)) for _ in range(2)]
    model.refresh_batch_norm(batches)
    module = model.encoder.experts[0]
    means = [module.convs[0](each.x, each.edge_index).mean(0) for each in batches]
    torch.testing.assert_close(module.norms[0].module.running_mean, sum(means) / 2)
    assert module.norms[0].module.momentum == 0.1


def test_molecules_with_tied_weights_are_saved(tmp_path):
    pytest.importorskip("rdkit", reason="needs the extra `chem`")
    moefast.register_backbone("tied", Tied)
    smiles = [f"{'C' * n}{end}" for n in range(1, 11) for end in ("O", "=O", "#N")]
    options = {"method": "erm", "backbone": "tied", "hidden_channels": 4, "epochs": 2}
    fit = partial(moefast.fit, smiles, [0, 1] * 15, split="random", molecule_features="none")
    run = fit(out=tmp_path / "a", **options)
    assert run.models[0].encoder.edge_embedding.weight.size(1) == 4
    assert run.predict(["CCO"]).probabilities.isfinite().all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda width: None, "takes in_channels, hidden_channels"),
        (GraphSAGE(3, 4, 1), "build must"),
        (lambda **sizes: None, "must be a module, got NoneType"),
        (lambda **sizes: SAGEConv(-1, 8), "lazy layers"),
        (lambda **sizes: SAGEConv(3, 5), r"backbone bad must have shape \[\d+, 8\]"),
    ],
)
def test_a_bad_backbone_is_refused(build, message):
    def use():
        moefast.register_backbone("bad", build)
        moefast.ERM(3, 2, backbone="bad", hidden_channels=8)(random_graphs(3)[0])

    with pytest.raises((TypeError, ValueError), match=message):
        use()
