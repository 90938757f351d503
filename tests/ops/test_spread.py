import pytest
import torch

from moefast.ops.pool import spread
from tests.helpers import ODD_GRAPHS, odd_graph, plan_on


@pytest.mark.parametrize("kind", ODD_GRAPHS)
def test_it_is_indexing_with_its_gradient(device, kind):
    _, nodes, batch, graphs = graph = odd_graph(kind)
    x, grad = torch.randn(2, graphs, 5, requires_grad=True), torch.randn(2, nodes, 5)
    got = spread(x.to(device), plan_on(device, graph)).cpu()
    assert got.equal(x[:, batch])
    torch.testing.assert_close(*(torch.autograd.grad(y, x, grad) for y in (got, x[:, batch])))
