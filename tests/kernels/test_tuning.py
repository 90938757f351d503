"""Each configuration of the products alone, and the choice among them."""

from functools import cache

import pytest
import torch

from moefast.common import choices
from moefast.common.checks import KernelFailure
from moefast.common.operands import Activation
from moefast.ops.linear import linear
from tests.helpers import assert_matches_reference, interpreting_only
from tests.ops.test_linear import compare_layer, parameters

pytest.importorskip("triton", reason="needs Triton")

from moefast_kernels import products, tuning

NAMES = list(products.CONFIGURATIONS)


@pytest.mark.parametrize("name", interpreting_only(NAMES, *NAMES[2:]))
def test_a_configuration_alone(gpu_device, name, monkeypatch):
    monkeypatch.setattr(products, "_chosen", lambda *_: name)
    compare_layer(gpu_device, 2, 140, 21, 131, 0.5, real_rows=133)
    assert_matches_reference(gpu_device, linear, torch.randn(1, 9, 32), *parameters(3, 32, 16))

    half = torch.bfloat16 if gpu_device == "cuda" else torch.float16  # NumPy has no bfloat16
    leaves = [
        t.to(gpu_device).requires_grad_() for t in (torch.randn(2, 9, 20), *parameters(2, 20, 7))
    ]

    def results(rounded):
        with torch.autocast(gpu_device, half, enabled=rounded):
            out = linear(Activation(leaves[0]), *leaves[1:])
        return out.float(), *torch.autograd.grad(out.sum(), leaves)

    torch.testing.assert_close(results(True), results(False), rtol=0.03, atol=0.05)


@pytest.fixture
def times(monkeypatch):
    """The CPU is timed too, by the clock of this list. A timing takes its first entry."""
    times = []
    monkeypatch.setattr(tuning, "can_time", lambda _: True)
    monkeypatch.setattr(tuning, "milliseconds", lambda _: times.pop(0))
    monkeypatch.setattr(tuning, "_cached_for", cache(tuning._cached_for.__wrapped__))
    return times


def choose(**faults):
    result = torch.empty(3)
    run = lambda name: faults.get(name, lambda out: out.fill_(1))(result)  # noqa: E731
    return tuning.choose("a product", list("abcd"), run, [result])


def test_the_fastest_is_cached_and_a_run_keeps_its_own(times, tmp_path, monkeypatch):
    times += [3, 1, 2, 4]
    assert choose() == "b"
    tuning._cached_for.cache_clear()  # as in a new process
    with choices.kept_in(tmp_path / "kernels.json"):
        assert choose() == "b"

    monkeypatch.setenv("MOEFAST_CACHE", str(tmp_path / "another machine"))
    tuning._cached_for.cache_clear()
    times += [3, 2, 1, 4]
    assert choose() == "c"
    with choices.kept_in(tmp_path / "kernels.json"):
        assert choose() == "b"


def test_workers_of_one_run_agree_on_the_first_choice(times, tmp_path):
    times += [3, 1, 2, 4]
    with choices.kept_in(path := tmp_path / "kernels.json"):
        choices.FORMAT.write(path, choices={"a product": "d", "another": "a"})
        assert choose() == "d"
    assert choices.FORMAT.read(path)["choices"] == {"a product": "d", "another": "a"}


def test_a_configuration_that_fails_is_never_chosen(times):
    def refuse(_):
        raise KernelFailure("out of shared memory")

    times += [1]
    with pytest.warns(UserWarning, match="is left out for a product") as warned:
        assert choose(b=lambda out: out.fill_(1.1), c=refuse, d=lambda out: out[:2].fill_(1)) == "a"
    assert len(warned) == 3


def test_only_large_products_are_timed_and_they_all_agree(gpu_device, times, monkeypatch, recwarn):
    torch.use_deterministic_algorithms(False)
    compare_layer(gpu_device, 1, 20, 9, 7, 0.5)
    monkeypatch.setattr(products, "FEWEST_TUNED", 0)
    times += [5, 4, 3, 2, 1, 5, 4, 3, 1, 2]
    for rows in (20, 30):
        compare_layer(gpu_device, 1, rows, 9, 7, 0.5)
    cached = tuning._cached_for(torch.empty(0, device=gpu_device).device)
    assert (list(cached.names.values()), list(recwarn)) == (["cuBLAS, padded", "cuBLAS"], [])
