import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from moefast import use_backend
from moefast.ops._backend import instruction_sets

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
def raw():
    if not (RAW / "good_motif").is_dir():
        pytest.skip("needs the real datasets: point MOEFAST_RAW at them")
    return RAW


@pytest.fixture(params=instruction_sets())
def device(request):
    """Runs the test on each fused back end, with fresh results full of NaN; yields its device."""
    torch.use_deterministic_algorithms(True)
    try:
        with use_backend("cpu", instruction_set=request.param):
            yield "cpu"
    finally:
        torch.use_deterministic_algorithms(False)
