"""What defines each baseline that keeps ERM's model."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch_geometric.data import Data

from moefast.data.graphs import network
from moefast.data.loader import Loader
from moefast.models import METHODS
from moefast.models.baselines import coral, eerm, srgnn
from moefast.models.baselines.erm import Labelled
from moefast.ops.plan import GraphPlan
from tests.helpers import random_batch, random_edges


def build(name, **options):
    return METHODS[name](
        4, 3, num_environments=2, **{"hidden_channels": 8, "dropout": 0.0} | options
    )


def reached(model, value):
    """The parts of a model that a value has a gradient for."""
    names, parameters = zip(
        *((n, p) for n, p in model.named_parameters() if p.requires_grad), strict=True
    )
    grads = torch.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True)
    return {name.partition(".")[0] for name, grad in zip(names, grads, strict=True) if grad.any()}


def case(env_id, losses=None, logits=None, y=None, embedding=None):
    return Labelled(logits, embedding, y, losses, torch.tensor(env_id))


@pytest.mark.parametrize("backbone", ["gin", "gin-virtual", "gin-normalised", "gcn", "gat"])
def test_a_backbone_under_masks_and_renumbering(backbone):
    encoder, (edge_index, batch) = build("erm", backbone=backbone).encoder.eval(), random_edges([9])
    x, plan, ones, order = (
        torch.randn(9, 4),
        GraphPlan(edge_index, 9, batch),
        torch.ones(1, 18),
        torch.randperm(9),
    )
    torch.testing.assert_close(encoder(x, plan, None, ones), h := encoder(x, plan))
    torch.testing.assert_close(
        encoder(x[order], GraphPlan(order.argsort()[edge_index], 9)), h[:, order]
    )
    if backbone.startswith("gin"):
        torch.testing.assert_close(
            encoder(x, plan, None, 0 * ones), encoder(x, GraphPlan(edge_index[:, :0], 9))
        )


def test_irm_is_the_closed_form():
    logits, y, model = (
        torch.randn(4, 3, requires_grad=True),
        torch.tensor([0, 2, 1, 1]),
        build("irm", penalty_weight=3.0),
    )
    slopes = ((logits.softmax(1) - F.one_hot(y)) * logits).sum(1)
    expected = 3 * (slopes[0] ** 2 + slopes[1:].mean() ** 2) / 2
    got = model.penalty(case([5, 0, 0, 0], logits=logits, y=y))
    torch.testing.assert_close(*((v, torch.autograd.grad(v, logits)) for v in (got, expected)))
    assert model.penalty(case([1, 0, 0, 0], logits=0 * logits, y=y)) == 0


def test_vrex_is_the_variance_of_the_risks():
    model, losses = build("vrex"), torch.tensor([0.0, 2, 3])
    assert model.penalty(case([0, 0, 1], losses)) == 2
    assert model.penalty(case([1, 1, 1], losses)) == 0


@pytest.mark.parametrize(
    ("eta", "weights"), [(0, [0.5, 0.5]), (math.log(3) / 2, [0.25, 0.75]), (99, [0, 1])]
)
def test_groupdro_weighs_risks_by_a_softmax(eta, weights):
    losses = torch.tensor([0.0, 2, 3], requires_grad=True)
    total = losses.mean() + build("groupdro", penalty_weight=eta).penalty(case([0, 0, 1], losses))
    assert total.item() == pytest.approx(weights[0] + 3 * weights[1])
    assert torch.autograd.grad(total, losses)[0].tolist() == pytest.approx(
        [weights[0] / 2] * 2 + weights[1:], abs=1e-6
    )


@pytest.mark.parametrize(("progress", "factor"), [(0, 0), (math.log(3) / 10, 0.5)])
def test_dann_reverses_the_embeddings_gradient_alone(progress, factor):
    model, z = build("dann"), torch.randn(3, 8, requires_grad=True)
    model.progress, leaves = progress, [z, model.discriminator.weight]
    got = torch.autograd.grad(model.penalty(case([0, 1, 1], embedding=z)), leaves)
    plain = torch.autograd.grad(
        F.cross_entropy(model.discriminator(z), torch.tensor([0, 1, 1])), leaves
    )
    torch.testing.assert_close(got, (-factor * plain[0], plain[1]))


def test_coral_is_the_mean_distance_of_covariances():
    model, groups = build("coral"), torch.randn(3, 5, 8)
    groups -= groups.mean(1, keepdim=True)
    a, b, c = (group.T.cov() for group in groups)
    expected = sum(d.square().sum() for d in (a - b, a - c, b - c)) / 3 / (4 * 64)
    z = torch.cat([*groups, torch.randn(1, 8)])
    torch.testing.assert_close(
        model.penalty(case([0] * 5 + [1] * 5 + [2] * 5 + [3], embedding=z)), expected
    )
    assert coral.covariance(torch.ones(3, 1)).item() == 1  # GOOD's, where the true one is 0


def test_mixup_blends_embeddings_and_labels():
    model, batch, order = build("mixup"), random_batch(4), torch.randperm(7)
    model.draw = lambda count: (0.3, order)
    z = model(batch).embedding
    logits = model.head(0.3 * z + 0.7 * z[order])
    expected = 0.3 * F.cross_entropy(logits, batch.y) + 0.7 * F.cross_entropy(
        logits, batch.y[order]
    )
    torch.testing.assert_close(model.training_loss(batch).total, expected)


@pytest.mark.parametrize("share", [0.0, 1.0])
def test_node_mixup_at_either_end_is_the_plain_loss(share):
    model = build("mixup", level="node").eval()
    data = Data(torch.randn(20, 4), random_edges([20])[0], y=torch.randint(3, (20,)))
    data.y[::3], model.draw = -1, lambda count: (share, torch.randperm(count))
    expected = F.cross_entropy(model(data).logits, data.y, ignore_index=-1)
    torch.testing.assert_close(model.training_loss(data).total, expected)
    model.draw = lambda count: (0.5, torch.randperm(count))
    assert model.training_loss(data).total != expected


def test_an_ensembles_members_learn_alone_and_average_their_probabilities():
    model, batch = build("ensemble", num_experts=3), random_batch(4)
    out = model(batch)
    torch.testing.assert_close(out.logits.softmax(1), out.expert_logits.softmax(2).mean(0))
    torch.testing.assert_close(
        model.loss(out, batch.y).total,
        sum(F.cross_entropy(each, batch.y) for each in out.expert_logits),
    )


def test_augmented_erm_trains_on_the_transformed_batch():
    model, batch = (
        build("erm-aug", transforms=["node_feat_shift"], identity=False).eval(),
        random_batch(4),
    )
    loss = model.training_loss(batch).total
    batch.x += 0.5 * batch.x.std()
    torch.testing.assert_close(loss, F.cross_entropy(model(batch).logits, batch.y))
    assert not model.training_loss(random_batch(4, sizes=[1, 1])).total.requires_grad


def test_srgnns_discrepancy():
    z, shift = torch.randn(9, 4), torch.tensor([3.0, 0, 4, 0])
    assert srgnn.moment_discrepancy(z, z + shift).item() == pytest.approx(5, abs=1e-3)
    pair = torch.tensor([[-1.0], [1.0]])
    assert srgnn.moment_discrepancy(pair, 2 * pair) == (4 - 1) + (16 - 1)


def test_srgnns_weights_solve_the_programme():
    pull, y = torch.tensor([3.0, 0, 0.5, 1.2, 1]), torch.tensor([0, 0, 0, 1, 1])
    assert srgnn.matching_weights(torch.eye(5), pull, y).tolist() == pytest.approx(
        [2.6, 0.2, 0.2, 1.1, 0.9], abs=1e-4
    )
    links = torch.tensor([[0, 0, 1], [1, 2, 2]])
    got = srgnn.kernel(links, 3, torch.tensor([0]), torch.arange(3))
    assert got[0].tolist() == pytest.approx(
        [sum(math.exp(-c * d) for c in (1, 0.1, 0.001)) / 3 for d in (0, 1, 2)]
    )


def test_srgnn_reads_no_validation_label():
    graphs = network(torch.randn(20, 4), random_edges([20])[0], torch.randint(3, (20,)))
    graphs = type(graphs)(**vars(graphs) | {"env_id": torch.arange(20) % 2})
    model, (train, val) = build("srgnn", level="node"), torch.arange(20).split(14)

    def loss():
        torch.manual_seed(1)
        model.prepare_epoch(Loader(graphs, torch.device("cpu")), train, val)
        return model.training_loss(graphs.collate(train))

    before = loss()
    graphs.y[val] = (graphs.y[val] + 1) % 3
    assert loss() == before
    assert before.penalty > 0


def test_eerm(monkeypatch):
    assert eerm.flipped(
        torch.tensor([[0, 1], [1, 1]]), torch.tensor([[1, 0], [0, 2], [2, 1]])
    ).T.tolist() == [[0, 0], [1, 0], [1, 1], [1, 2], [2, 1], [2, 2]]
    model = build("eerm", level="node", training_nodes=12, editors=3)
    data = Data(torch.randn(20, 4), random_edges([20])[0], y=torch.randint(3, (20,)))
    data.y[12:] = -1
    loss = model.training_loss(data)
    assert (reached(model, loss.task), reached(model, loss.penalty)) == (
        {"encoder"},
        {"encoder", "edits"},
    )
    ascent = -torch.autograd.grad(loss.total, model.edits)[0]
    assert ((ascent > 0).sum(2) == 2).all()  # the edits that were made become likelier

    monkeypatch.setattr(eerm, "flipped", lambda edge_index, _: edge_index)
    first = model.training_loss(data)
    model.start_epoch(5, 5)
    assert first.penalty == 0
    assert model.training_loss(data).task.item() == pytest.approx(10 * first.task.item())
