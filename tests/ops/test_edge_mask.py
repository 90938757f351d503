import pytest
import torch

from moefast import GraphPlan, ops, use_backend
from tests.helpers import ODD_GRAPHS, assert_matches_reference, odd_graph, plan_on, strided


def scorer(nodes, experts, width, hidden):
    return [
        torch.randn(nodes, width).relu(),  # its zeros need their gradient
        torch.randn(experts, hidden, 2 * width) / width**0.5,
        torch.randn(experts, hidden),
        torch.randn(experts, hidden) / hidden**0.5,
        torch.randn(experts),
    ]


def compare(device, graph, experts, width, hidden, hard):
    def function(plan, z, *rest):
        *weights, noise = map(strided, rest)
        return ops.edge_mask(strided(z), plan, *weights, tau=0.7, noise=noise, hard=hard)

    inputs = scorer(graph[1], experts, width, hidden)
    noise = torch.randn(experts, graph[0].size(1))
    assert_matches_reference(device, function, *inputs, noise, graph=graph)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 19, 70), (8, 37, 11), (16, 7, 5)])
@pytest.mark.parametrize("hard", [False, True])
def test_sizes(device, shape, hard):
    compare(device, odd_graph("unsorted"), *shape, hard)


@pytest.mark.parametrize("kind", ODD_GRAPHS)
def test_odd_graphs(device, kind):
    compare(device, odd_graph(kind), 2, 5, 9, hard=True)


def test_logits_are_the_mlp_on_both_ends(device):
    edge_index, nodes, *_ = graph = odd_graph("unsorted")
    z, w1, b1, w2, b2 = inputs = scorer(nodes, 3, 6, 10)
    pairs = torch.cat([z[edge_index[0]], z[edge_index[1]]], dim=1)
    expected = [(pairs @ w1[k].T + b1[k]).relu() @ w2[k] + b2[k] for k in range(3)]
    z, *weights = (x.to(device) for x in inputs)
    got = ops.edge_logits(z, plan_on(device, graph), *weights)
    torch.testing.assert_close(got.cpu(), torch.stack(expected))
    assert_matches_reference(
        device, lambda plan, z, *w: ops.edge_logits(z, plan, *w), *inputs, graph=graph
    )


def test_the_kernel_draws_the_references_noise_under_manual_seed(device):
    graph = odd_graph("unsorted")
    z, *weights = (x.to(device) for x in scorer(graph[1], 3, 6, 10))

    def draw(seed):
        torch.manual_seed(seed)
        return ops.edge_mask(z, plan_on(device, graph), *weights, tau=1.0, hard=False)[0]

    with use_backend("reference"):
        expected = draw(1)
    torch.testing.assert_close(draw(1), expected)
    assert (draw(2) - expected).abs().mean() > 0.05


def test_a_hard_mask_keeps_edges_with_the_gumbel_probability():
    plan = GraphPlan(torch.zeros(2, 100_000, dtype=torch.int64), 1)
    z, w1, b1, w2, _ = scorer(1, 3, 2, 2)
    logits = torch.tensor([-2.0, 0.0, 1.0])
    mask, _ = ops.edge_mask(z, plan, w1, b1, 0 * w2, logits)
    assert mask.unique().tolist() == [0, 1]
    torch.testing.assert_close(mask.mean(1), 1 - (-logits.exp()).exp(), rtol=0, atol=0.005)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w1": torch.ones(2, 4, 5)}, r"w1 must have shape \[K, M, 10\]"),
        ({"w1": torch.ones(0, 4, 10)}, "w1 must not be empty"),
        ({"b1": torch.ones(2, 3)}, r"b1 must have shape \[2, 4\]"),
        ({"w2": torch.ones(3, 4)}, r"w2 must have shape \[2, 4\]"),
        ({"b2": torch.ones(2, 1)}, r"b2 must have shape \[2\]"),
        ({"noise": torch.ones(2, 2)}, r"noise must have shape \[2, 1\]"),
        ({"tau": 0.0}, "tau must be"),
    ],
)
def test_bad_arguments(change, message):
    arguments = dict(zip(["z", "w1", "b1", "w2", "b2"], scorer(3, 2, 5, 4), strict=True))
    with pytest.raises(ValueError, match=message):
        ops.edge_mask(plan=GraphPlan(torch.tensor([[0], [1]]), 3), **arguments | change)
