import inspect
import sys

import pytest
import torch
import torch_geometric.nn as pyg

from moefast import nn
from tests.swap.models import FusedOps

pytestmark = pytest.mark.usefixtures("fuse_everything")
POOLS = ["global_add_pool", "global_mean_pool", "global_max_pool"]


def assert_same(ours, theirs, x, *arguments, **options):
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    def results(function):
        leaf = x.clone().requires_grad_()
        out = function(leaf, *arguments, **options)
        return out, torch.autograd.grad(out, leaf, torch.arange(out.numel()).sin().view_as(out))

    assert parameters(ours) == parameters(theirs)
    with FusedOps() as ops:
        got = results(ours)
    torch.testing.assert_close(got, results(theirs))
    return ops.counts


@pytest.mark.parametrize("name", POOLS)
@pytest.mark.parametrize("shape", [(30,), (30, 5), (0, 5), (2, 3, 30, 5)])
@pytest.mark.parametrize("size", [None, 12])
def test_a_pool_is_pygs(name, shape, size):
    x = torch.randn(shape).round()  # with ties, also at zero
    batch = 2 * torch.randint(5, shape[-2:][:1])  # unsorted, with empty graphs
    ops = assert_same(getattr(nn, name), getattr(pyg, name), x, batch, size=size)
    assert ops["pool"] == (len(shape) > 1)


@pytest.mark.parametrize("name", POOLS)
def test_a_pool_without_a_batch_or_of_integers(name):
    ours, theirs = getattr(nn, name), getattr(pyg, name)
    assert_same(ours, theirs, torch.randn(9, 4), None)
    x, batch = torch.randint(9, (6, 3)), torch.randint(2, (6,))
    with pytest.warns(UserWarning, match=f"leaves {name} .* torch.int64"):
        assert torch.equal(ours(x, batch), theirs(x, batch))


@pytest.mark.parametrize(("batch", "size"), [([0, 3], 3), ([-1, 0], None)])
def test_a_graph_out_of_range_is_named(batch, size):
    with pytest.raises(ValueError, match=r"index holds (3|-1), outside"):
        nn.global_add_pool(torch.ones(2, 4), torch.tensor(batch), size)


def test_a_pool_compiles_without_its_size():
    x, batch = torch.randn(30, 5), torch.randint(4, (30,))
    compiled = torch.compile(nn.global_mean_pool, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x, batch), pyg.global_mean_pool(x, batch))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("entmax_bisect", {}),
        ("entmax_bisect", {"alpha": 1.2}),
        ("entmax15", {"k": 2}),
        ("sparsemax", {}),
    ],
)
@pytest.mark.parametrize("dim", [0, -1])
def test_entmax_is_the_packages(name, options, dim):
    theirs = getattr(pytest.importorskip("entmax"), name)
    assert assert_same(getattr(nn, name), theirs, torch.randn(7, 9), dim=dim, **options)["entmax"]


def test_a_learned_alpha_goes_to_the_package(monkeypatch):
    pytest.importorskip("entmax")
    alpha, x = torch.full((3, 1), 1.3, requires_grad=True), torch.randn(3, 5)
    with pytest.warns(UserWarning, match="alpha is a tensor"):
        nn.entmax_bisect(x, alpha).square().sum().backward()
    assert alpha.grad.all()
    monkeypatch.setitem(sys.modules, "entmax", None)
    with pytest.raises(TypeError, match="unless the entmax package is installed"):
        nn.entmax_bisect(x, alpha)
