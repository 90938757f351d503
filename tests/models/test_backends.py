"""A whole training step on each fused back end."""

import copy
import sys
from pathlib import Path

import pytest
import torch

import moefast.reference
from moefast import CausalMoE, use_backend
from tests.helpers import random_batch

VARIANTS = {
    "narrow input": {"in_channels": 2},
    "wide input": {"in_channels": 70, "dropout": 0.2},
    "one expert": {"in_channels": 5, "num_experts": 1},
    "paper": {"in_channels": 5, "recipe": "paper", "num_environments": 2},
    "symmetric": {"in_channels": 5, "symmetric": True, "noise": "logistic", "pooling": "sum"},
    "float edges": {"in_channels": 5, "edge_channels": 3},
    "molecules": {"in_channels": (9, 4), "edge_channels": (5, 2)},
}


def build(options):
    model = CausalMoE(num_classes=3, **{"num_experts": 3, "hidden_channels": 21} | options)
    return model, random_batch(options["in_channels"], options.get("edge_channels"))


def step(model, batch, device, dtype=torch.float32):
    model, batch = copy.deepcopy(model).to(device, dtype), batch.clone().to(device)
    batch.apply(lambda x: x.to(dtype) if x.is_floating_point() else x)
    torch.manual_seed(1)
    out = model(batch)
    loss = model.loss(out, batch.y)
    loss.total.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return loss._asdict() | gradients | dict(model.named_buffers()) | {"mask": out.edge_mask}


@pytest.mark.parametrize("variant", VARIANTS)
def test_loss_and_every_gradient_match_the_reference(device, variant):
    model, batch = build(VARIANTS[variant])
    got = step(model, batch, device)
    with use_backend("reference"):
        expected = step(model, batch, device, torch.float64)
    assert torch.equal(got["mask"].double(), expected["mask"])
    for name, value in expected.items():
        tolerance = 2e-6 + 1e-4 * value.abs().max().item() if value.is_floating_point() else 0
        torch.testing.assert_close(got[name].to(value), value, rtol=0, atol=tolerance, msg=name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_fused_step_calls_no_reference_op(device, variant):
    model, batch = build(VARIANTS[variant])
    folder = str(Path(moefast.reference.__file__).parent)

    def reference_calls():
        calls = set()

        def record(frame, event, _):
            if event == "call" and frame.f_code.co_filename.startswith(folder):
                calls.add(frame.f_code.co_name)

        sys.setprofile(record)
        try:
            step(model, batch, device)
            step(copy.deepcopy(model).eval(), batch, device)
        finally:
            sys.setprofile(None)
        return calls

    assert reference_calls() == set()
    with use_backend("reference"):
        assert reference_calls() >= {"aggregate", "linear", "entmax", "mask_stats", "edge_logits"}


def test_the_same_seed_gives_the_same_bits(device):
    model = CausalMoE(40, 3, 3, 70)
    batch = random_batch(40, sizes=[30] * 20)  # enough work for every thread
    first, second = step(model, batch, device), step(model, batch, device)
    for name in first:
        assert torch.equal(first[name], second[name]), name
