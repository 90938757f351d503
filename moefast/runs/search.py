"""The paper's search for settings, as an Optuna study that several processes can share."""

import sqlite3
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from filelock import AcquireReturnProxy, FileLock, Timeout

from moefast.common.log import logger
from moefast.common.optional import optional_import
from moefast.common.storage import JsonFormat
from moefast.models import METHODS
from moefast.models.method import SearchSpace
from moefast.runs.config import RunConfig, normalised
from moefast.runs.folder import description, open_dataset
from moefast.runs.report import text_table
from moefast.runs.resuming import require_agreement
from moefast.runs.run import Job
from moefast.training.measures import METRICS
from moefast.training.scoring import TITLES, format_scores

STUDY = JsonFormat("study", 1)
SPACES: dict[str, SearchSpace] = {
    "graph": {"lr": [1e-3, 5e-4, 1e-4], "batch_size": [32, 64, 128, 256, 512]},
    "node": {"lr": [1e-2, 5e-3, 1e-3]},
}


class Search:
    """A trial is a run folder. The process that trains it holds its lock, so a trial that is
    marked as running, but whose lock is free, was killed and can be taken over."""

    def __init__(self, folder: Path, given: dict[str, Any], device: torch.device) -> None:
        self.optuna = optional_import("optuna", "tune")
        self.optuna.logging.set_verbosity(self.optuna.logging.WARNING)
        self.folder, self.device, given = folder, device, normalised(given)
        self.options = self._joined_options(given)
        # A study from before the recipe `molecular` goes on without it, so that its trials compare.
        path = folder / "study.json"
        self.molecular = not path.exists() or STUDY.read(path).get("molecular", False)
        self.dataset = open_dataset(RunConfig.from_options(self.options).data, self.trial_folder(0))
        config = RunConfig.from_options(self.options, self.dataset)
        if not METHODS[config.method].descends:
            raise ValueError(f"{config.method} has no settings to search")
        self.metric = config.training.metric
        space = METHODS[config.method].search_space | SPACES[self.dataset.schema.level]
        self.space = {name: values for name, values in space.items() if name not in self.options}
        if not self.space:
            raise ValueError(f"the flags fix all that is searched: {', '.join(space)}")
        self._job({name: min(values) for name, values in self.space.items()})  # refuses early

        folder.mkdir(parents=True, exist_ok=True)
        self.lock = FileLock(folder / ".lock")
        with self.lock:
            self._record(given)
            self.study = self.optuna.create_study(
                storage=self._storage(),
                study_name="moefast",
                direction="minimize" if METRICS[self.metric].lower_is_better else "maximize",
                load_if_exists=True,
            )

    def work(self, trials: int) -> None:
        """Train until the study has this many trials, finished or in other processes' hands."""
        while claimed := self._next_trial(trials):
            trial, claim = claimed
            with claim:
                logger.info(f"\ntrial {trial.number}: {_as_flags(trial.params)}")
                job, folder = self._job(trial.params), self.trial_folder(trial.number)
                try:
                    runs = job.train(folder, resume=True, copy_data=False)
                    result = {"values": mean(run["val"] for run in runs)}
                except FloatingPointError as error:
                    logger.info(f"trial {trial.number} diverged: {error}")
                    result = {"state": self.optuna.trial.TrialState.FAIL}
                with self.lock:
                    self.study.tell(trial.number, **result)

    def trials(self) -> list[Any]:
        """The study's trials, but for those that were killed before they had all their settings."""
        with self.lock:
            return [each for each in self.study.trials if each.params.keys() == self.space.keys()]

    def summary(self) -> str:
        """Test scores are left out, so that nobody chooses by them."""
        trials, rows = self.trials(), [["trial", *self.space, "val"]]
        scores = [trial.value for trial in trials if trial.value is not None]
        for trial in trials:
            outcome = "diverged" if trial.state.is_finished() else "running"
            if trial.value is not None:
                outcome = format_scores(self.metric, [trial.value], scores)
            rows.append([str(trial.number), *(f"{trial.params[n]:g}" for n in self.space), outcome])
        text = f"{TITLES[self.metric]} of the trials:\n{text_table(rows)}"
        if scores:
            best = self.study.best_trial
            text += f"\nBest: {_as_flags(best.params)}, trained in {self.trial_folder(best.number)}"
        return text

    def trial_folder(self, number: int) -> Path:
        return self.folder / f"trial-{number}"

    def _job(self, settings: dict[str, Any]) -> Job:
        options = self.options | settings | {"test_every_epoch": False}
        config = RunConfig.from_options(options, self.dataset, molecular=self.molecular)
        return Job(config, self.dataset, self.device)

    def _next_trial(self, most: int) -> tuple[Any, AcquireReturnProxy] | None:
        """A trial that was killed, or else a new one, with its lock held."""
        with self.lock:
            trials = self.trials()
            for trial in (each for each in trials if not each.state.is_finished()):
                with suppress(Timeout):
                    return self._claim(trial)
            return self._claim(self._ask(len(trials))) if len(trials) < most else None

    def _claim(self, trial: Any) -> tuple[Any, AcquireReturnProxy]:
        return trial, FileLock(self.folder / f".trial-{trial.number}.lock").acquire(timeout=0)

    def _ask(self, position: int) -> Any:
        # Seeded by its position, a trial is the same whichever process starts it, and whenever.
        self.study.sampler = self.optuna.samplers.TPESampler(seed=position)
        trial = self.study.ask()
        for name, values in self.space.items():
            if isinstance(values, tuple):
                trial.suggest_float(name, *values, step=0.01)
            else:
                trial.suggest_categorical(name, values)
        return trial

    def _joined_options(self, given: dict[str, Any]) -> dict[str, Any]:
        if not (path := self.folder / "study.json").exists():
            return given
        require_agreement(f"join {self.folder}", given, options := STUDY.read(path)["options"])
        return options | given

    def _record(self, given: dict[str, Any]) -> None:
        """Another process may have started the study since its options were read."""
        path, data = self.folder / "study.json", description(self.dataset)
        is_same = not path.exists() or STUDY.read(path)["data"] == data
        if not is_same or self._joined_options(given) != self.options:
            raise ValueError(f"{self.folder} is a study of other data, or with other options")
        STUDY.write(path, options=self.options, data=data, molecular=self.molecular)

    def _storage(self) -> Any:
        """Connected by a function, since a URL would read ? and % in the path as its own."""
        connect = partial(sqlite3.connect, self.folder.resolve() / "study.db")
        pool = optional_import("sqlalchemy.pool", "tune").NullPool
        settings = {"creator": connect, "poolclass": pool}
        return self.optuna.storages.RDBStorage("sqlite://", engine_kwargs=settings)


def _as_flags(options: dict[str, Any]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in options.items())
