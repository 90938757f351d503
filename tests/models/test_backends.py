"""A whole training step on each fused back end."""

import copy
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

import moefast.reference
from benchmarks.launches import intercepted_launches
from moefast import CausalMoE, backend_for, use_backend
from moefast.ops.linear import linear
from tests.helpers import interpreting_only, random_batch

VARIANTS = {
    "narrow input": {"in_channels": 2},
    "wide input": {"in_channels": 70, "dropout": 0.2},
    "one expert": {"in_channels": 5, "num_experts": 1},
    "paper": {"in_channels": 5, "recipe": "paper", "num_environments": 2},
    "symmetric": {"in_channels": 5, "symmetric": True, "noise": "logistic", "pooling": "sum"},
    "normalised": {"in_channels": 2, "normalise_sums": True, "pooling": "max"},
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


@pytest.mark.parametrize("variant", interpreting_only(VARIANTS, "wide input", "molecules"))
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

    # Tracing the interpreter is slow, and the kernels' bodies cannot call the reference.
    on_triton = backend_for(torch.empty(0, device=device)).name == "triton"
    with (
        intercepted_launches(lambda *_, **__: None)
        if on_triton and device == "cpu"
        else nullcontext()
    ):
        assert reference_calls() == set()
    with use_backend("reference"):
        assert reference_calls() >= {"aggregate", "linear", "entmax", "mask_stats", "edge_logits"}


def test_the_same_seed_gives_the_same_bits(device):
    if device == "cpu" and backend_for(torch.empty(0)).name == "triton":
        pytest.skip("the interpreter has no threads that could race")
    model = CausalMoE(40, 3, 3, 70)
    batch = random_batch(40, sizes=[30] * 20)  # enough work for every thread
    first, second = step(model, batch, device), step(model, batch, device)
    for name in first:
        assert torch.equal(first[name], second[name]), name


def test_autocast_stores_half_precision_and_sums_in_float32(device):
    if backend_for(torch.empty(0, device=device)).name == "cpu":
        pytest.skip("the C++ kernels compute in float32 under autocast")
    half = torch.bfloat16 if device == "cuda" else torch.float16  # NumPy has no bfloat16
    ones = torch.ones(1, 16, 4099, device=device)
    with torch.autocast(device, half):
        # Summed in half precision, these ones would stall at 2,048 at the latest.
        out = linear(ones, ones, torch.full((1, 16), -4096.0, device=device))
    assert (out.dtype, out.unique().tolist()) == (half, [3])

    model, batch = build(VARIANTS["wide input"] | {"num_layers": 2})
    model.masker.w2.data.mul_(1e-3)  # so that rounding flips no mask
    expected = step(model, batch, device)
    with torch.autocast(device, half):
        got = step(model, batch, device)
    torch.testing.assert_close(got["total"], expected["total"], rtol=0.02, atol=0)
    for name in ("experts.convs.0.mlp.first.weight", "masker.w1", "heads.first.weight"):
        assert got[name].dtype == torch.float32
        assert (
            torch.cosine_similarity(got[name].flatten(), expected[name].flatten(), 0, 1e-30) > 0.9
        )
