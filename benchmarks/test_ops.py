"""Each op, forward and backward. The plan is built once, as it is for a whole step."""

from functools import partial

import pytest
import torch
from torch import nn
from torch_geometric import EdgeIndex
from torch_geometric.nn import InstanceNorm, global_mean_pool
from torch_geometric.utils import softmax

from benchmarks import peer
from benchmarks.workloads import EXPERTS, WIDTH, batch_of
from moefast import GraphPlan, backend_for, ops, use_backend
from moefast.common.operands import LossSettings, Routed
from moefast.models.causal_moe.loss import routing_terms
from moefast.nn import EdgeMasker
from moefast.nn.edge_masker import draw_subgraphs
from moefast.nn.gin import GroupedGINConv
from moefast.nn.linear import GroupedLinear
from moefast.nn.norm import GroupedBatchNorm
from moefast.ops.activate import activate
from moefast.ops.class_features import class_features
from moefast.ops.group_norm import edge_instance_norm
from moefast.ops.kernel_op import OPS
from moefast.ops.moments import batch_statistics
from moefast.ops.node_mask import node_mask
from moefast.ops.plan import edge_counts
from moefast.ops.random import new_seeds
from moefast.ops.readout import readout
from moefast.ops.routing_loss import routing_loss
from moefast.reference.class_features import class_features as plain_class_features


class Case:
    def __init__(self, shape, device):
        self.shape, self.device = shape, device
        self.batch = batch = batch_of(shape, device)
        self.nodes, self.edges = len(batch.x), batch.edge_index.size(1)
        self.plan = GraphPlan(batch.edge_index, self.nodes, batch.batch, batch.num_graphs)

    def randn(self, *shape):
        return torch.randn(shape, device=self.device, requires_grad=True)

    def features(self):
        """Node features for all experts, and the same as one tensor for each."""
        x = self.randn(EXPERTS, self.nodes, WIDTH)
        return x, apart(x)

    def mask(self):
        return (self.randn(EXPERTS, self.edges) > -0.125).float().requires_grad_()


@pytest.fixture(params=["twitter-64", "motif-128"])
def case(request, device):
    return Case(request.param, device)


def apart(tensor):
    return [part.clone().requires_grad_() for part in tensor.detach()]


def with_backward(function, *leaves):
    def outputs():
        result = function()
        return [result] if torch.is_tensor(result) else list(result)

    gradients = [torch.randn_like(out) for out in outputs()]
    return lambda: torch.autograd.grad(outputs(), leaves, gradients)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_aggregate(compare, case):
    (x, xs), mask, conv = case.features(), case.mask(), peer.WeightedSum()
    masks, edge_index = apart(mask), case.batch.edge_index
    loop = with_backward(
        lambda: [conv(h, edge_index, m) for h, m in zip(xs, masks, strict=True)], *xs, *masks
    )
    ours = with_backward(lambda: ops.aggregate(x, case.plan, mask), x, mask)
    peers = {"PyG": loop}
    for name, (function, *leaves) in sparse_routes(case, x, mask).items():
        torch.testing.assert_close(function(), ops.aggregate(x, case.plan, mask))
        peers[name] = with_backward(function, *leaves)
    compare(f"aggregate, {case.shape}", ours, peers)


def test_attention(compare, case):
    a, b = case.randn(EXPERTS, case.nodes), case.randn(EXPERTS, case.nodes)
    (source, target), (a_rows, b_rows) = case.batch.edge_index, apart(torch.stack([a.T, b.T]))

    def as_heads():
        scores = a_rows.index_select(0, source) + b_rows.index_select(0, target)
        return softmax(nn.functional.leaky_relu(scores, 0.2), target, num_nodes=case.nodes)

    ours = with_backward(lambda: ops.attention(a, b, case.plan), a, b)
    compare(f"attention, {case.shape}", ours, {"PyG": with_backward(as_heads, a_rows, b_rows)})


def sparse_routes(case, x, mask):
    """The same sums as sparse products, whose structure is built ahead, as the plan is."""
    nodes, edges = case.nodes, case.batch.edge_index.flip(0)
    offsets = nodes * torch.arange(EXPERTS, device=case.device)
    blocks = (edges[:, None] + offsets[:, None]).flatten(1)  # one block-diagonal matrix
    order = (blocks[0] * EXPERTS * nodes + blocks[1]).argsort()
    size = (EXPERTS * nodes,) * 2
    index = EdgeIndex(blocks[:, order], sparse_size=size, sort_order="row").fill_cache_()
    (rows, columns), _ = index.get_csr()

    def route(multiply):
        return lambda: multiply(mask.flatten()[order], x.flatten(0, 1)).view_as(x), x, mask

    def csr(values):
        return torch.sparse_csr_tensor(rows, columns, values, size, check_invariants=False)

    routes = {
        "EdgeIndex.matmul": route(lambda values, h: index.matmul(h, values)),
        "torch.sparse": route(lambda values, h: SparseProduct.apply(csr, index, values, h)),
    }
    if case.device.type == "cpu":  # the only device that has it
        routes["torch.sparse.mm, reduce"] = route(lambda v, h: torch.sparse.mm(csr(v), h, "sum"))
    return routes


class SparseProduct(torch.autograd.Function):
    """CSR products in both directions, and a sampled one for the values' gradient.

    Autograd's own gradient of a sparse product goes through a dense square matrix.
    """

    @staticmethod
    def forward(ctx, csr, index, values, h):
        ctx.matrix, ctx.index, ctx.h = csr(values), index, h
        return ctx.matrix @ h

    @staticmethod
    def backward(ctx, grad):
        (rows, columns), order = ctx.index.get_csc()
        values, size = ctx.matrix.values()[order], ctx.matrix.shape
        transposed = torch.sparse_csr_tensor(rows, columns, values, size, check_invariants=False)
        sampled = torch.sparse.sampled_addmm(ctx.matrix, grad, ctx.h.T, beta=0)
        return None, None, sampled.values(), transposed @ grad


def test_edge_mask(compare, case):
    z = case.randn(case.nodes, WIDTH)
    scorers = nn.ModuleList(peer.mlp(2 * WIDTH, WIDTH, 1) for _ in range(EXPERTS)).to(case.device)
    stacked = zip(*(scorer.parameters() for scorer in scorers), strict=True)
    weights = [torch.stack(each).detach().squeeze(1).requires_grad_() for each in stacked]
    loop = with_backward(
        lambda: peer.edge_masks(z, case.batch.edge_index, scorers), z, *scorers.parameters()
    )
    ours = with_backward(lambda: ops.edge_mask(z, case.plan, *weights)[0], z, *weights)
    compare(f"edge_mask, {case.shape}", ours, {"PyG": loop})


def test_mask_stats(compare, case):
    mask, batch = case.mask(), case.batch
    edge_graph = batch.batch[batch.edge_index[0]]
    scatter = with_backward(lambda: peer.mask_stats(mask, edge_graph, batch.num_graphs), mask)
    ours = with_backward(lambda: ops.mask_stats(mask, case.plan), mask)
    compare(f"mask_stats, {case.shape}", ours, {"PyG": scatter})


def test_entmax(compare, case):
    package = pytest.importorskip("entmax", reason="the peer is the entmax package")
    scores = case.randn(case.batch.num_graphs, EXPERTS)
    bisect = with_backward(lambda: package.entmax_bisect(scores, 1.38), scores)
    ours = with_backward(lambda: ops.entmax(scores, 1.38), scores)
    compare(f"entmax, {case.shape}", ours, {"entmax_bisect": bisect})


def test_class_features(compare, case):
    logits = case.randn(EXPERTS, case.batch.num_graphs, 3).detach()
    ours, theirs = (partial(f, logits) for f in (class_features, plain_class_features))
    compare(f"gate features, {case.shape}", ours, {"PyTorch": theirs})


def test_routing_loss(compare, case):
    if case.device.type == "cpu":
        pytest.skip("only GPUs have this kernel")
    shape = case.batch.num_graphs, EXPERTS
    leaves = [case.randn(*shape).softmax(1).detach().requires_grad_() for _ in range(4)]
    leaves.append(case.randn(*shape, EXPERTS))
    loss = Routed(*leaves, edge_counts(case.plan)), LossSettings(*[0.5] * 10, True, False, True)
    ours, theirs = (
        with_backward(partial(f, *loss), *leaves) for f in (routing_loss, routing_terms)
    )
    compare(f"routing loss, {case.shape}", ours, {"PyTorch": theirs})


def test_pool(compare, case):
    (x, xs), batch = case.features(), case.batch
    loop = with_backward(
        lambda: [global_mean_pool(h, batch.batch, batch.num_graphs) for h in xs], *xs
    )
    compare(f"pool, {case.shape}", with_backward(lambda: ops.pool(x, case.plan), x), {"PyG": loop})


def test_instance_norm(compare, case):
    x, batch, norm = case.randn(case.edges, 4 * WIDTH), case.batch, InstanceNorm(4 * WIDTH)
    edge_graph = batch.batch[batch.edge_index[0]]
    theirs = with_backward(lambda: norm(x, edge_graph, batch.num_graphs), x)
    ours = with_backward(lambda: edge_instance_norm(x, case.plan, norm.eps), x)
    compare(f"instance norm, {case.shape}", ours, {"PyG": theirs})


def test_expert_layer(compare, case):
    """BatchNorm, ReLU, dropout and a linear layer."""
    x, xs = case.features()
    layers = nn.ModuleList(
        nn.Sequential(nn.BatchNorm1d(WIDTH), nn.ReLU(True), nn.Dropout(), nn.Linear(WIDTH, WIDTH))
        for _ in range(EXPERTS)
    ).to(case.device)
    loop = with_backward(
        lambda: [layer(h) for layer, h in zip(layers, xs, strict=True)], *xs, *layers.parameters()
    )
    norm = GroupedBatchNorm(EXPERTS, WIDTH, 0.5).to(case.device)
    linear = GroupedLinear(EXPERTS, WIDTH, WIDTH).to(case.device)
    leaves = x, *norm.parameters(), *linear.parameters()
    ours = with_backward(lambda: linear(norm(x, new_seeds(1, case.device)[0])), *leaves)
    compare(f"expert layer, {case.shape}", ours, {"PyTorch": loop})


@pytest.mark.full
@pytest.mark.parametrize("kernel", ["gin_layer", "edge_layer", "readout"])
def test_whole_layer(compare, case, kernel):
    """The kernels that span several ops, against those ops on a written activation."""
    experts, plan = 1 if kernel == "edge_layer" else EXPERTS, case.plan
    x, mask = case.randn(experts, case.nodes, WIDTH), case.mask()
    norm = GroupedBatchNorm(experts, WIDTH, 0.5).to(case.device)
    conv = GroupedGINConv(EXPERTS, WIDTH, WIDTH, None, 1.0).to(case.device)
    masker = EdgeMasker(EXPERTS, WIDTH).to(case.device)
    fused, separate, *leaves = {
        "gin_layer": (
            lambda h: conv(h, plan, (None, None), mask),
            lambda h: conv.mlp(ops.aggregate(h, plan, mask, 1 + conv.eps)),
            mask,
            *conv.parameters(),
        ),
        "edge_layer": (
            lambda h: draw_subgraphs(masker, h, plan, 1)[0].edge_mask,
            lambda h: masker(h[0], plan).edge_mask,
            *masker.parameters(),
        ),
        "readout": (lambda h: readout(h, plan, "mean"), lambda h: ops.pool(h, plan)),
    }[kernel]
    ours = with_backward(lambda: fused(norm(x)), x, *leaves)
    theirs = with_backward(lambda: separate(activate(norm(x))), x, *leaves)
    compare(f"{kernel}, {case.shape}", ours, {"moefast's separate ops": theirs})


def test_skipping_the_dispatcher(compare, device):
    """What the private calls in moefast/ops/torch_private.py gain on a small op."""
    scores, op = torch.randn(64, EXPERTS, device=device, requires_grad=True), OPS["entmax"]
    inputs = backend_for(scores).kernels, scores, 1.5
    ours, theirs = (with_backward(partial(f, *inputs), scores) for f in (op, op.registered))
    compare("a call of entmax, 64 x 8", ours, {"through torch.library": theirs})


@pytest.mark.full
@pytest.mark.parametrize("kernel", ["node_mask", "batch_statistics"])
def test_small_kernels(compare, case, kernel):
    mask, x = case.mask().detach(), case.randn(EXPERTS, case.nodes, WIDTH).detach()
    running = torch.ones(2, EXPERTS, WIDTH, device=case.device)
    ours = {
        "node_mask": partial(node_mask, mask, case.plan),
        "batch_statistics": partial(batch_statistics, x, None, *running, 0.1, 1e-5),
    }[kernel]
    compare(f"{kernel}, {case.shape}", ours, {"the reference": use_backend("reference")(ours)})
