"""A training step's time and peak memory by size: python -m benchmarks.curves curves.png.

One size varies at a time from 8 experts on 64 Twitter graphs. Each point has its own process.
"""

import multiprocessing
import sys
import time

import torch

from benchmarks.memory import status
from benchmarks.plots import plot_curves
from benchmarks.workloads import EXPERTS, training_step, tweets
from moefast import CausalMoE

AXES = {
    "experts": [{"experts": k} for k in (1, 2, 3, 4, 7, 8, 16, 32)],
    "graphs in a batch": [{"graphs": n} for n in (1, 2, 4, 8, 16, 64, 256, 2048)],
    "nodes in one graph": [
        {"nodes": n, "graphs": 1} for n in (10, 32, 33, 100, 10**3, 10**4, 10**5)
    ],
}
MOST_STEPS, ENOUGH_SECONDS = 8, 2


def measure(threads, experts=EXPERTS, graphs=64, nodes=None):
    """The fastest step's milliseconds, and the rise of the resident set in megabytes."""
    torch.set_num_threads(threads)
    batch = tweets(graphs, nodes).collate(torch.arange(graphs))
    before, seconds = status("VmRSS"), []
    step = training_step(CausalMoE(batch.x.size(1), 3, experts), batch)
    while len(seconds) < MOST_STEPS and sum(seconds[1:]) < ENOUGH_SECONDS:  # the first is cold
        start = time.perf_counter()
        step()
        seconds.append(time.perf_counter() - start)
    return 1e3 * min(seconds), (status("VmHWM") - before) / 1e6


if __name__ == "__main__":
    (path,) = sys.argv[1:]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.workloads"])
    curves = {axis: {} for axis in AXES}
    with context.Pool(1, maxtasksperchild=1) as pool:
        for threads in sorted({1, torch.get_num_threads()}, reverse=True):
            for axis, points in AXES.items():
                for point in points:
                    size = next(iter(point.values()))
                    ms, mb = pool.apply(measure, [threads], point)
                    print(f"{threads} threads, {size} {axis}: {ms:.0f} ms, {mb:.0f} MB", flush=True)
                    curves[axis].setdefault(threads, []).append((size, ms, mb))
    plot_curves(curves, path)
