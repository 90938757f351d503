"""Workers on this machine."""

import os
import signal
import threading
import time
from concurrent.futures import BrokenExecutor
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch
from tqdm import tqdm

from moefast.common.log import logger
from moefast.runs.workers.errand import Errand
from moefast.runs.workers.pool import Worker, WorkerDied


def local_workers(count: int, device: torch.device) -> list[Worker]:
    """The device "cuda", without a number, stands for all GPUs in turn."""
    from loky import cpu_count

    devices, threads, cores = [device], torch.get_num_threads(), cpu_count()
    if device.type == "cuda" and device.index is None:
        devices = [torch.device("cuda", number) for number in range(torch.cuda.device_count())]
    is_crowded = count * threads > cores
    if is_crowded and threads > 1 and device.type == "cpu":
        logger.info(
            f"note: {count} jobs of {threads} threads share {cores} cores, so that they round as "
            f"one process does; OMP_NUM_THREADS={max(cores // count, 1)} avoids that"
        )
    variables = {"OMP_WAIT_POLICY": "passive"} if is_crowded else {}  # or idle threads spin
    return [Process(devices[number % len(devices)], variables) for number in range(count)]


class Process:
    """It has an executor to itself, since a death ends all workers of an executor."""

    def __init__(self, device: torch.device, variables: dict[str, str]) -> None:
        self.device, self.variables = device, variables
        self.executor: Any = None

    def start(self, errand: Errand, folder: Path) -> None:
        from loky import ProcessPoolExecutor

        deaf = {"initializer": signal.signal, "initargs": (signal.SIGINT, signal.SIG_IGN)}
        self.executor = self.executor or ProcessPoolExecutor(1, env=self.variables, **deaf)
        try:
            self.future = self.executor.submit(_serve, errand, self.device, os.getpid())
        except BrokenExecutor:  # it was killed while idle
            self.stop()
            self.start(errand, folder)

    def is_done(self) -> bool:
        return self.future.done()

    def result(self) -> Any:
        from loky.process_executor import TerminatedWorkerError

        try:
            return self.future.result()
        except TerminatedWorkerError as error:
            self.stop()
            raise WorkerDied("it may have run out of memory, so try fewer --jobs") from error

    def stop(self) -> None:
        if self.executor is not None:
            self.executor.shutdown(kill_workers=True)
            self.executor = None


def _serve(errand: Errand, device: torch.device, sender: int) -> Any:
    _end_with(sender)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed worker would leak
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return errand(device)


@cache
def _end_with(sender: int) -> None:
    """A command that is killed cannot stop its workers."""

    def watch() -> None:
        while sender in (parent.pid for parent in psutil.Process().parents()):
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
