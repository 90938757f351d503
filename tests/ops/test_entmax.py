import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moefast import ops, use_backend
from tests.helpers import assert_matches_reference, strided


@pytest.mark.parametrize("width", [1, 3, 8, 16, 37, 300])
@pytest.mark.parametrize("alpha", [1, 1.0001, 1.38, 1.5, 2, 3])
def test_sizes(device, width, alpha):
    scores = torch.randn(24, width) * torch.logspace(-2, 1, 24)[:, None]
    assert_matches_reference(device, lambda scores: ops.entmax(scores, alpha), scores)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_any_dimension(device, dim):
    scores = torch.randn(3, 4, 5)
    assert_matches_reference(device, lambda scores: ops.entmax(strided(scores), dim=dim), scores)
    assert (ops.entmax(scores.to(device), dim=dim).sum(dim) - 1).abs().max() < 1e-6


@given(alpha=st.floats(1, 50), scale=st.integers(-20, 20), width=st.integers(1, 40))
def test_rows_are_probabilities_in_the_scores_order(device, alpha, scale, width):
    torch.manual_seed(0)
    scores = (torch.randn(4, width) * 10.0**scale).sort().values
    scores[0] = scores[0, 0]
    p = ops.entmax(scores.to(device), alpha).cpu()
    assert (p >= 0).all()
    assert (p.diff() >= -1e-6).all()
    torch.testing.assert_close(p.sum(1), torch.ones(4))
    torch.testing.assert_close(p[0], torch.full((width,), 1 / width))


def test_known_cases(device):
    scores = torch.tensor([[0.5, 0.1, -1.0]], device=device)
    torch.testing.assert_close(ops.entmax(scores, 1), scores.softmax(1))
    torch.testing.assert_close(ops.entmax(scores, 2).cpu(), torch.tensor([[0.7, 0.3, 0.0]]))
    assert ops.entmax(scores[:0]).shape == (0, 3)
    assert ops.entmax(scores[:, :0]).shape == (1, 0)
    assert ops.entmax(scores[0, 0]) == 1


@pytest.mark.parametrize("alpha", [1, 1.38, 2.5])
def test_infinite_scores(device, alpha):
    scores = torch.tensor([[0.1, -torch.inf, 0.2], [-torch.inf] * 3])
    assert_matches_reference(device, lambda scores: ops.entmax(scores, alpha), scores)
    p = ops.entmax(scores.to(device), alpha)
    assert (p == 0).tolist() == [[False, True, False], [True] * 3]


def test_nan_spoils_only_its_row(device):
    p = ops.entmax(torch.tensor([[0.0, torch.nan], [0.0, 1.0], [torch.inf, 0.0]], device=device))
    assert p.isnan().tolist() == [[True, True], [False, False], [True, True]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_solved_in_float32(device, dtype):
    scores = torch.randn(5, 8, device=device).to(dtype)
    assert torch.equal(ops.entmax(scores), ops.entmax(scores.float()).to(dtype))


@pytest.mark.parametrize("alpha", [1.38, 2, 2.5])
def test_the_reference_agrees_with_the_entmax_package_and_finite_differences(alpha):
    package = pytest.importorskip("entmax", reason="needs the entmax package")
    scores = torch.randn(3, 6, dtype=torch.float64, requires_grad=True)
    with use_backend("reference"):
        torch.testing.assert_close(ops.entmax(scores, alpha), package.entmax_bisect(scores, alpha))
        assert torch.autograd.gradcheck(ops.entmax, (scores, alpha))
        assert torch.autograd.gradgradcheck(ops.entmax, (scores, alpha))


@pytest.mark.parametrize("alpha", [0.9, float("nan"), float("inf")])
def test_bad_alpha(alpha):
    with pytest.raises(ValueError, match="alpha must be a finite number of at least 1"):
        ops.entmax(torch.ones(2), alpha)
