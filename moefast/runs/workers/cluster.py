"""Workers as jobs of a cluster, through submitit."""

import shlex
import shutil
import tempfile
import traceback
from pathlib import Path
from typing import Any

import torch

from moefast.common.checks import check_choice
from moefast.common.optional import optional_import
from moefast.runs.workers.errand import Errand
from moefast.runs.workers.pool import Worker, WorkerDied

JOBS = {"slurm": 32, "local": 1}  # at once, by default
MINUTES = 240  # a job that runs out of time is sent again
_SHARED = ("name", "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node")  # by all engines
_SEVERAL_TASKS = ("nodes", "tasks_per_node", "ntasks_per_node")
_LISTS = ("setup", "teardown", "srun_args")


def cluster_workers(executor: str, count: int | None, device: torch.device) -> list[Worker]:
    """`executor` is an engine and its settings, as in "slurm partition=gpu mem_gb=16"."""
    if not isinstance(executor, str):
        raise TypeError(f'executor must be text like "slurm mem_gb=16", got {executor!r}')
    try:
        engine, *words = shlex.split(executor) or [""]
    except ValueError as error:
        raise ValueError(f"cannot read --executor {executor}: {error}") from error
    check_choice("executor", engine, JOBS)
    settings: dict[str, Any] = {"name": "moefast", "timeout_min": MINUTES}
    settings |= {"cpus_per_task": torch.get_num_threads(), "stderr_to_stdout": True}
    settings |= {"gpus_per_node": 1} if device.type == "cuda" else {}
    settings |= _settings(engine, words)
    for name in settings.keys() & {"cpus_per_task", "timeout_min"}:
        if type(settings[name]) is not int or settings[name] < 1:
            raise ValueError(f"{name} must be a whole number from 1, got {settings[name]!r}")
    optional_import("submitit", "cluster")
    if engine == "slurm" and not shutil.which("sbatch"):
        raise FileNotFoundError("--executor slurm needs SLURM's sbatch, which is not on the PATH")
    with tempfile.TemporaryDirectory() as scratch:
        try:
            _executor(engine, settings, Path(scratch))
        except (NameError, AssertionError, ValueError) as error:
            cause = str(error).splitlines()[0].replace(f"{engine}_", "")
            raise ValueError(f"--executor {engine}: {cause}") from error
    return [ClusterJob(engine, settings, device) for _ in range(count or JOBS[engine])]


def _settings(engine: str, words: list[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for word in words:
        name, _, text = word.partition("=")
        name = name.replace("-", "_").removeprefix(f"{engine}_")
        if not text:
            raise ValueError(f"--executor {engine} takes settings like mem_gb=16, got {word!r}")
        if name in _SEVERAL_TASKS:
            raise ValueError(f"a seed is one task on one node, so --executor takes no {name}")
        key = name if name in _SHARED else f"{engine}_{name}"
        is_number = text.isdecimal() and name != "name" and text == str(int(text))
        value = int(text) if is_number else text
        settings[key] = [*settings.get(key, []), text] if name in _LISTS else value
    return settings


def _executor(engine: str, settings: dict[str, Any], folder: Path) -> Any:
    executor = optional_import("submitit", "cluster").AutoExecutor(folder, cluster=engine)
    executor.update_parameters(**settings)
    return executor


class ClusterJob:
    def __init__(self, engine: str, settings: dict[str, Any], device: torch.device) -> None:
        self.engine, self.settings, self.device = engine, settings, device
        self.job: Any = None

    def start(self, errand: Errand, folder: Path) -> None:
        executor = _executor(self.engine, self.settings, folder.absolute() / "logs")
        errand.threads = self.settings["cpus_per_task"]
        self.job = executor.submit(_serve, errand, self.device)

    def is_done(self) -> bool:
        return self.job.done()

    def result(self) -> Any:
        job, has_result = self.job, self.job.paths.result_pickle.exists()
        try:
            result, error = job.result() if has_result else (None, None)
        except _failures().FailedJobError:
            has_result = False
        finally:
            self._forget()
        if not has_result:
            raise WorkerDied(f"see {job.paths.stdout}")
        if error is not None:
            raise error from RuntimeError(f"the worker's traceback is in {job.paths.stdout}")
        return result

    def stop(self) -> None:
        if self.job is not None:
            self.job.cancel(check=False)
            self._forget()

    def _forget(self) -> None:
        """A run folder holds no pickled code."""
        self.job.paths.submitted_pickle.unlink(missing_ok=True)
        self.job.paths.result_pickle.unlink(missing_ok=True)
        self.job = None


def _failures() -> Any:
    return optional_import("submitit.core.utils", "cluster")


def _serve(errand: Errand, device: torch.device) -> tuple[Any, Exception | None]:
    """An error is returned, since submitit would keep only its text."""
    try:
        return errand(device), None
    except _failures().UncompletedJobError:  # out of time
        raise
    except Exception as error:
        traceback.print_exc()
        return None, error
