import pytest
import torch
from torch import nn
from torch_geometric.nn import GINEConv

from moefast import GraphPlan
from moefast.nn.gin import GroupedGINConv, encoded_edges
from moefast.nn.linear import GroupedEmbedding
from tests.helpers import random_batch


@pytest.mark.parametrize("expert", [0, 1])
def test_with_edge_features_each_expert_is_pygs_gine(expert):
    batch, ours = random_batch(6, 3), GroupedGINConv(2, 6, 5, 3, self_weight=1.0)
    theirs = GINEConv(nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 5)), edge_dim=3)
    pairs = (ours.mlp.first, theirs.nn[0]), (ours.mlp.second, theirs.nn[2])
    for grouped, plain in (*pairs, (ours.edge_encoder, theirs.lin)):
        plain.load_state_dict({name: x[expert] for name, x in grouped.state_dict().items()})
    plan = GraphPlan(batch.edge_index, batch.num_nodes)
    got = ours(batch.x[None], plan, encoded_edges(ours.edge_encoder, batch.edge_attr))
    torch.testing.assert_close(got[expert], theirs(batch.x, batch.edge_index, batch.edge_attr))


def test_an_embedding_sums_one_vector_for_each_field():
    embedding = GroupedEmbedding(2, (3, 4), 5)
    got = embedding(torch.tensor([[[2, 0], [1, 3]]]))
    table = embedding.weight.mT
    torch.testing.assert_close(got, table[:, [2, 1]] + table[:, [3, 6]])
