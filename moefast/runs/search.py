"""The paper's search for settings, as an Optuna study that several processes can share."""

import sqlite3
from contextlib import suppress
from functools import partial
from itertools import starmap
from pathlib import Path
from statistics import mean
from typing import Any

from filelock import AcquireReturnProxy, FileLock, Timeout

from moefast.common.log import logger
from moefast.common.optional import optional_import
from moefast.common.storage import JsonFormat
from moefast.models import METHODS
from moefast.runs.config import RunConfig, normalised
from moefast.runs.extensions import modules_of, require_registered
from moefast.runs.folder import description, open_dataset
from moefast.runs.report import text_table
from moefast.runs.resuming import require_agreement
from moefast.runs.run import Job
from moefast.runs.runner import Runner, Work
from moefast.runs.search_space import distributions, is_exhausted, open_space, untried_settings
from moefast.training.measures import METRICS
from moefast.training.scoring import TITLES, format_scores

STUDY = JsonFormat("study", 1)
PAUSES = 5  # between two looks at the database


class Search:
    """A trial is a run folder. The process that trains it holds its lock, so a trial that is
    marked as running, but whose lock is free, was killed and can be taken over."""

    def __init__(self, folder: Path, given: dict[str, Any], runner: Runner) -> None:
        self.optuna = optional_import("optuna", "tune")
        self.optuna.logging.set_verbosity(self.optuna.logging.WARNING)
        self.folder, self.runner, given = folder, runner, normalised(given)
        self.options = self._joined_options(given)
        # A study of release 0.1 goes on with the defaults that it had, so that its trials compare.
        path = folder / "study.json"
        self.newer_defaults = not path.exists() or STUDY.read(path).get("newer_defaults", False)
        self.dataset = open_dataset(RunConfig.from_options(self.options).data, self.trial_folder(0))
        config = RunConfig.from_options(self.options, self.dataset)
        if not METHODS[config.method].descends:
            raise ValueError(f"{config.method} has no settings to search")
        self.metric = config.training.metric
        self.space = open_space(config.method, self.dataset.schema.level, self.options)
        self._job({name: values[0] for name, values in self.space.items()})  # refuses early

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
            self._require_same_space()

    def work(self, trials: int, to_the_end: bool = False) -> Work[None]:
        """Train until the study has this many trials, finished or in other processes' hands.
        `to_the_end` waits for those too."""
        while True:
            claims = iter(partial(self._next_trial, trials), None)
            yield from self.runner.together(starmap(self._train_trial, claims))
            known = self.trials()
            is_full = len(known) >= trials or is_exhausted(self.space, known)
            if is_full and (not to_the_end or all(each.state.is_finished() for each in known)):
                return
            for _ in range(PAUSES):  # for other processes' trials
                yield

    def _train_trial(self, trial: Any, claim: AcquireReturnProxy) -> Work[None]:
        with claim:
            logger.info(f"\ntrial {trial.number}: {_as_flags(trial.params)}")
            job, folder = self._job(trial.params), self.trial_folder(trial.number)
            try:
                runs = yield from job.train(folder, resume=True, copy_data=False)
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
            rows.append(
                [str(trial.number), *(_shown(trial.params[n]) for n in self.space), outcome]
            )
        text = f"{TITLES[self.metric]} of the trials:\n{text_table(rows)}"
        if is_exhausted(self.space, trials):
            text += "\nEvery setting has been tried."
        if scores:
            best = self.study.best_trial
            text += f"\nBest: {_as_flags(best.params)}, trained in {self.trial_folder(best.number)}"
        return text

    def trial_folder(self, number: int) -> Path:
        return self.folder / f"trial-{number}"

    def _job(self, settings: dict[str, Any]) -> Job:
        options = self.options | settings | {"test_every_epoch": False}
        config = RunConfig.from_options(options, self.dataset, newer_defaults=self.newer_defaults)
        return Job(config, self.dataset, self.runner)

    def _next_trial(self, most: int) -> tuple[Any, AcquireReturnProxy] | None:
        """A trial that was killed, or else a new one, with its lock held."""
        with self.lock:
            trials = self.trials()
            for trial in (each for each in trials if not each.state.is_finished()):
                with suppress(Timeout):
                    return self._claim(trial)
            trial = self._new_trial(trials) if len(trials) < most else None
            return self._claim(trial) if trial else None

    def _claim(self, trial: Any) -> tuple[Any, AcquireReturnProxy]:
        return trial, FileLock(self.folder / f".trial-{trial.number}.lock").acquire(timeout=0)

    def _new_trial(self, trials: list[Any]) -> Any:
        if (settings := untried_settings(self.space, trials, self.study.direction)) is None:
            return None
        kinds, state = distributions(self.space), self.optuna.trial.TrialState.RUNNING
        self.study.add_trial(
            self.optuna.create_trial(state=state, params=settings, distributions=kinds)
        )
        return self.study.trials[-1]

    def _require_same_space(self) -> None:
        """A trial that was killed in release 0.1 may have only some of its settings."""
        wanted = distributions(self.space)
        for trial in self.study.trials:
            is_part = not trial.state.is_finished() and trial.params.keys() < wanted.keys()
            if trial.distributions != wanted and not is_part:
                raise ValueError(f"{self.folder} has another search_space: pass another --out")

    def _joined_options(self, given: dict[str, Any]) -> dict[str, Any]:
        if not (path := self.folder / "study.json").exists():
            return given
        require_registered(stored := STUDY.read(path), self.folder, data_too=True)
        require_agreement(f"join {self.folder}", given, options := stored["options"])
        return options | given

    def _record(self, given: dict[str, Any]) -> None:
        """Another process may have started the study since its options were read."""
        path, data = self.folder / "study.json", description(self.dataset)
        is_same = not path.exists() or STUDY.read(path)["data"] == data
        if not is_same or self._joined_options(given) != self.options:
            raise ValueError(f"{self.folder} is a study of other data, or with other options")
        about = {"newer_defaults": self.newer_defaults, "modules": modules_of(self.options)}
        STUDY.write(path, options=self.options, data=data, **about)

    def _storage(self) -> Any:
        """Connected by a function, since a URL would read ? and % in the path as its own."""
        connect = partial(sqlite3.connect, self.folder.resolve() / "study.db")
        pool = optional_import("sqlalchemy.pool", "tune").NullPool
        settings = {"creator": connect, "poolclass": pool}
        return self.optuna.storages.RDBStorage("sqlite://", engine_kwargs=settings)


def _as_flags(options: dict[str, Any]) -> str:
    flags = {name.replace("_", "-"): value for name, value in options.items()}
    return " ".join(
        f"--{'' if x else 'no-'}{name}" if isinstance(x, bool) else f"--{name} {_shown(x)}"
        for name, x in flags.items()
    )


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
