"""Prints the peak memory of training in bytes: python -m benchmarks.memory MODEL SHAPE THREADS.

It is the rise of the process's resident set over three steps, so it counts the weights, Adam's
state and every buffer that an allocator or moefast's pool holds on to.
"""

import re
import sys
from pathlib import Path

import torch

from benchmarks.workloads import batch_of, model_for, training_step


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


if __name__ == "__main__":
    name, shape, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    batch = batch_of(shape)
    before = status("VmRSS")
    step = training_step(model_for(name, batch), batch)
    for _ in range(3):
        step()
    print(status("VmHWM") - before)
