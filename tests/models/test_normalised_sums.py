import pytest
import torch

from moefast import GraphPlan
from moefast.nn.backbones import GIN, NormalisedGIN, Shape
from moefast.nn.gin import GroupedGIN
from moefast.ops.activate import activate

# Nothing reaches node 3, and node 4 is alone.
EDGES = torch.tensor([[0, 0, 1, 2, 3, 3], [1, 2, 0, 0, 0, 1]])
FACTORS = torch.tensor([[6.0, 3, 6, 3, 3, 2]]).rsqrt()


@pytest.mark.parametrize("masked", [False, True])
def test_each_message_is_divided_by_the_root_of_its_ends_degrees(device, masked):
    x, plan = torch.randn(5, 4, device=device), GraphPlan(EDGES.to(device), 5)
    mask = torch.rand(3, 6, device=device) if masked else None
    weights = FACTORS.to(device).repeat(3, 1) * (mask if masked else 1)

    shape = Shape(3, 4, 8, 2, 0.0)
    backbones = NormalisedGIN(shape), GIN(shape)
    experts = GroupedGIN(3, 4, 8, 2, 0.0, normalise_sums=True), GroupedGIN(3, 4, 8, 2, 0.0)
    for (normalised, plain), finish in [(backbones, torch.clone), (experts, activate)]:
        plain.load_state_dict(normalised.state_dict())
        got = finish(normalised.to(device).eval()(x, plan, None, mask))
        expected = finish(plain.to(device).eval()(x, plan, None, weights))
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(
            torch.autograd.grad(got.sum(), list(normalised.parameters())),
            torch.autograd.grad(expected.sum(), list(plain.parameters())),
        )
