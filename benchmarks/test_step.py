"""The whole model: K = 8, H = 300."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.peer import NAME
from benchmarks.workloads import (
    MODELS,
    batch_of,
    captured_step,
    inference,
    model_for,
    training_step,
)


@pytest.mark.parametrize("shape", ["twitter-64", "motif-128", "hiv-64", "twitter-512"])
@pytest.mark.parametrize("workload", [training_step, inference])
def test_time(compare, pytestconfig, device, shape, workload):
    if shape == "twitter-512" and device.type == "cpu":
        pytest.skip("timed on GPUs only")
    batch = batch_of(shape, device)
    peers = {NAME: workload(model_for("PyG", batch), batch)}
    if pytestconfig.getoption("compile"):
        compiled = model_for("PyG", batch)
        peers[f"{NAME}, compiled"] = workload(compiled, batch)
        compiled.compile()
    ours = workload(model_for("moefast", batch), batch)
    if workload is training_step and device.type == "cuda":
        peers["moefast, not captured"] = ours
        ours = captured_step(model_for("moefast", batch), shape, device)
    compare(f"{workload.__name__.replace('_', ' ')}, {shape}", ours, peers, rounds=21)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("shape", ["twitter-512", "motif-128"])
def test_memory(benchmark, report, device, shape):
    if device.type != "cpu":
        pytest.skip("measures the host's memory")

    def megabytes(name):
        command = [sys.executable, "-m", "benchmarks.memory", name, shape]
        command.append(str(torch.get_num_threads()))
        return int(subprocess.check_output(command, cwd=Path(__file__).parents[1])) / 1e6

    peaks = benchmark.pedantic(lambda: {name: megabytes(name) for name in MODELS}, rounds=1)
    benchmark.extra_info.update(peak_megabytes=peaks)
    theirs, ours = peaks["PyG"], peaks["moefast"]
    report(f"peak memory, {shape}", NAME, theirs, ours, theirs / ours, "MB")
