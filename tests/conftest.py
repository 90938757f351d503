import os
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

# Ahead of moefast, whose imports may import Triton.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for deterministic algorithms

from moefast import use_backend
from moefast.common.registry import REGISTRIES
from moefast.deferred import messages, operands
from moefast.layers import linear
from moefast.nn import functional
from moefast.nn.pyg import layers, stock
from moefast.ops.backend import instruction_sets
from moefast.swap import sizes

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

RAW = Path(os.environ.get("MOEFAST_RAW") or Path(__file__).parents[2] / "shared" / "data")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path):
    """A seed, and none of the user's data."""
    torch.manual_seed(0)
    monkeypatch.setenv("MOEFAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MOEFAST_RAW", raising=False)


@pytest.fixture
def fuse_everything(monkeypatch):
    """No input is too small for the fused code, and every fallback warns again."""
    for module in (functional, layers, linear, sizes, messages, operands):
        for name in vars(module):
            if name.startswith(("FEWEST_", "NARROWEST_")):
                monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(stock, "_warned", set())


@pytest.fixture
def registries():
    """What a test registers ends with it."""
    import_module("moefast.runs.config")  # which makes every registry
    with ExitStack() as stack:
        for registry in REGISTRIES.values():
            stack.enter_context(patch.dict(registry))
        yield


@pytest.fixture
def raw():
    if not (RAW / "good_motif").is_dir():
        pytest.skip("needs the real datasets: point MOEFAST_RAW at them")
    return RAW


BACKENDS = [
    *instruction_sets(),
    "interpreted",
    *(pytest.param(name, marks=pytest.mark.gpu) for name in ("triton", "cuda")),
]


def pytest_addoption(parser):
    parser.addoption("--interpret-all", action="store_true", help="run slow_to_interpret too")
    parser.addoption("--export-all", action="store_true", help="export every method")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=BACKENDS)
def device(request, monkeypatch):
    """Runs the test on each fused back end, with fresh results full of NaN; yields its device."""
    name, device = request.param, "cpu"
    if name == "interpreted":
        pytest.importorskip("triton", reason="needs Triton")
        if torch.cuda.is_available():
            pytest.skip("the Triton kernels run on the GPU instead")
        slow = request.node.get_closest_marker("slow_to_interpret")
        if slow and not request.config.getoption("interpret_all"):
            pytest.skip("slow in Triton's interpreter: pass --interpret-all")
        import_module("tests.interpreter").speed_up(monkeypatch)
        backend = use_backend("triton")
    elif name in ("triton", "cuda"):
        if name == "cuda":
            pytest.importorskip("moefast._cuda", reason="moefast was built without nvcc")
        backend, device = use_backend(name), "cuda"
    else:
        backend = use_backend("cpu", instruction_set=name)
    torch.use_deterministic_algorithms(True)
    try:
        # NumPy runs the interpreter, and would warn about lanes that a kernel then discards.
        with backend, np.errstate(all="ignore"):
            yield device
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture
def examples(request):
    """How many large random cases to try: Triton takes seconds to interpret or compile each."""
    return 25 if request.node.callspec.params["device"] in instruction_sets() else 3
