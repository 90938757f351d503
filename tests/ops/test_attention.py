import pytest
import torch
from torch_geometric.utils import softmax

from moefast import GraphPlan, ops
from tests.helpers import ODD_GRAPHS, assert_matches_reference, odd_graph, plan_on, strided


def attend(plan, source, target, edge):
    return ops.attention(strided(source), target, plan, edge, 0.3)


@pytest.mark.parametrize("kind", ODD_GRAPHS)
@pytest.mark.parametrize(("experts", "with_edges"), [(1, True), (3, False)])
def test_odd_graphs(device, kind, experts, with_edges):
    graph = odd_graph(kind)
    edge = torch.randn(experts, graph[0].size(1)) if with_edges else None
    assert_matches_reference(device, attend, *torch.randn(2, experts, graph[1]), edge, graph=graph)


def test_it_is_pygs_softmax_also_of_large_scores(device):
    graph = odd_graph("hub")
    (source, target), (a, b) = graph[0], (500 * torch.randn(2, 4, graph[1])).round()
    expected = softmax(torch.relu(a[:, source] + b[:, target]), target, dim=1)
    got = ops.attention(a.to(device), b.to(device), plan_on(device, graph), negative_slope=0)
    torch.testing.assert_close(got.cpu(), expected)


def test_nan_reaches_the_edges_of_its_target_alone(device):
    plan = GraphPlan(torch.tensor([[0, 1, 1], [2, 2, 0]], device=device), 3)
    scores = torch.tensor([[torch.nan, 1, 1]], device=device)
    assert ops.attention(scores, torch.ones_like(scores), plan).isnan().tolist() == [[1, 1, 0]]


def test_bad_shape():
    with pytest.raises(ValueError, match=r"target_score must have shape \[2, 3\], got \[1, 3\]"):
        ops.attention(torch.ones(2, 3), torch.ones(1, 3), GraphPlan(torch.tensor([[0], [1]]), 3))
