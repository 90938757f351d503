import pytest
import torch

from moefast import GraphPlan, ops
from tests.helpers import ODD_GRAPHS, assert_matches_reference, odd_graph, plan_on, strided


def stats(plan, mask):
    return ops.mask_stats(strided(mask), plan)


@pytest.mark.parametrize("experts", [1, 3, 8, 16])
@pytest.mark.parametrize("hard", [False, True])
def test_sizes(device, experts, hard):
    graph = odd_graph("unsorted")
    mask = torch.rand(experts, graph[0].size(1))
    assert_matches_reference(device, stats, mask.round() if hard else mask, graph=graph)


@pytest.mark.parametrize("kind", ODD_GRAPHS)
def test_odd_graphs(device, kind):
    graph = odd_graph(kind)
    assert_matches_reference(device, stats, torch.rand(3, graph[0].size(1)).round(), graph=graph)


def test_it_is_pearsons_correlation_within_each_graph(device):
    edge_index, _, batch, _ = graph = odd_graph("unsorted")
    mask = torch.rand(4, edge_index.size(1))
    keep_rate, corr = ops.mask_stats(mask.to(device), plan_on(device, graph))
    own = mask[:, batch[edge_index[0]] == 2]
    torch.testing.assert_close(keep_rate[2].cpu(), own.mean(1))
    torch.testing.assert_close(corr[2].cpu(), torch.corrcoef(own))


@pytest.mark.parametrize("value", [0.0, 1.0, 0.3])
def test_a_constant_mask_has_no_correlation_and_no_gradient(device, value):
    plan = plan_on(device, (torch.zeros(2, 1000, dtype=torch.int64), 1))
    mask = torch.stack([torch.full((1000,), value), torch.rand(1000)]).to(device).requires_grad_()
    corr = ops.mask_stats(mask, plan)[1][0]
    assert corr[0].tolist() == [0, 0]
    assert not torch.autograd.grad(corr[0, 1], mask)[0].any()


def test_bad_shape():
    with pytest.raises(ValueError, match=r"mask must have shape \[K, 1\], got \[2, 3\]"):
        ops.mask_stats(torch.ones(2, 3), GraphPlan(torch.tensor([[0], [1]]), 3))
