"""Training a run: its config, a subfolder for each seed, and metrics.json."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from moefast.common.checks import usable_device
from moefast.common.choices import kept_in
from moefast.common.log import logger
from moefast.data.formats import descriptors
from moefast.data.formats.records import Records
from moefast.data.formats.table import listed
from moefast.data.graphs import Dataset
from moefast.data.loader import Loader
from moefast.data.schema import level_of
from moefast.models import check_graph_inputs
from moefast.ops.backend import GPU_KERNELS, Backend, backend_for, requested, use_backend
from moefast.runs import folder as run_folder
from moefast.runs.checkpoints import Blueprint, SeedFolder, is_any_seed_held, read_checkpoint
from moefast.runs.config import RunConfig, normalised
from moefast.runs.delegation import Delegation
from moefast.runs.fine_tuning import Transfer
from moefast.runs.memory import check_memory
from moefast.runs.names import last_folder, new_folder
from moefast.runs.report import closing_table
from moefast.runs.resuming import resumed_options
from moefast.runs.runner import Runner, Work
from moefast.runs.safe_route import choose_route, with_safe_route
from moefast.runs.trust import store_calibration
from moefast.runs.watch import Watch
from moefast.training import metrics
from moefast.training.loop import Trainer
from moefast.training.scoring import Scorer, metrics_of
from moefast.training.step import precisions_of


class FolderInUse(RuntimeError):
    pass


class Outcome(NamedTuple):
    folder: Path
    table: str  # the seeds' scores, to be shown


class Trained(NamedTuple):
    history: metrics.History
    backend: str


def start_run(
    given: dict[str, Any],
    out: Path | None,
    runner: Runner,
    resume: bool,
    records: Records | Dataset | None = None,
) -> Work[Outcome]:
    """Check the options, load the data, resolve the defaults by it, and train."""
    options, team = given, runner.team
    if resume:
        out = last = out or team.from_leader(lambda: last_folder(given))
        options = team.from_leader(lambda: resumed_options(last, given))
    elif out and team.is_leader:
        run_folder.require_unused(out)
    job = checked_job(options, out if resume else None, runner, records)
    folder = out or team.from_leader(lambda: new_folder(given))
    try:
        runs = yield from job.train(folder, resume)
    except FloatingPointError as error:
        if run_folder.has_trained(folder):
            raise FloatingPointError(f"{error}, in a new run: {folder} is kept") from error
        raise
    if team.is_leader:
        is_out_of_reach = runner.device is None and requested()[0] in GPU_KERNELS
        with use_backend("reference") if is_out_of_reach else nullcontext():
            store_calibration(folder, job.dataset, job.device)
    return Outcome(folder, closing_table(runs, job.scorer.metric))


def checked_job(
    options: dict[str, Any],
    resumed: Path | None,
    runner: Runner,
    records: Records | Dataset | None = None,
) -> "Job":
    if options.get("init") and not (resumed and run_folder.has_trained(resumed)):
        run_folder.require_config(Path(normalised(options)["init"]))
    level = None if records is None else level_of(records.inputs)
    data = RunConfig.from_options(options, level=level).data  # ahead of the slow work
    dataset = run_folder.dataset_of_run(data, resumed, records)
    if len(set(runner.team.gather(dataset.source))) > 1:
        raise ValueError("the processes have different data")
    return Job(RunConfig.from_options(options, dataset), dataset, runner)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", timeout=0):
            yield
    except Timeout as error:
        raise FolderInUse(f"another process is training in {folder}") from error


class Job:
    """A run that has been checked against its data and device, and has written nothing yet."""

    def __init__(self, config: RunConfig, dataset: Dataset, runner: Runner) -> None:
        self.config, self.dataset, self.runner = config, dataset, runner
        self.device, self.team = device, team = runner.device or torch.device("cpu"), runner.team
        if runner.device:
            backend_for(torch.empty(0, device=device))  # refuses a request that cannot be met
        training, size = config.training, config.training.batch_size
        if runner.device and training.precision not in precisions_of(device):
            needs = "--device cuda, on an NVIDIA GPU of compute capability 8.0 or later"
            if training.precision == "bfloat16":
                needs += ", or a processor with bfloat16 instructions"
            raise ValueError(f"--precision {training.precision} needs {needs}")
        if size % team.size:
            raise ValueError(f"--batch-size {size} does not divide among {team.size} processes")
        if team.size > 1 and dataset.schema.level == "node":
            raise ValueError("a network is one batch, which several processes cannot share")
        self.scorer = Scorer.of(training.metric, dataset.schema, config.sees_even_classes())
        self.splits = _scorable_splits(dataset, self.scorer)
        self.blueprint = _blueprint(config, dataset)
        with torch.device("meta"):
            model = self.blueprint.build()  # refuses what does not fit the data
        is_there = training.init and Path(training.init).exists()  # resuming may do without
        self.transfer = Transfer(config, self.blueprint, dataset) if is_there else None
        self.loader, rows = Loader(dataset.graphs, device), self.splits["train"]
        self.loader.check_batches(rows, size // team.size, training.balance)
        nodes = self.loader.sizes[:, 0].double()
        if dataset.schema.level == "graph":
            nodes = nodes[rows].mean() * min(size, len(rows)) / team.size
        if runner.device:
            check_memory(model, config, int(nodes.sum()), device)
        if device.type == "cuda":
            choose_route(self.loader.graphs.x.device)

    @property
    def backend(self) -> Backend:
        return backend_for(torch.empty(0, device=self.device))

    def train(
        self, folder: Path, resume: bool, copy_data: bool = True
    ) -> Work[list[dict[str, Any]]]:
        """Train every seed that is not finished, and return the seeds' summaries.

        Workers' seeds are recorded in their order, so a failure leaves what it would without them.
        """
        config, team, metric = self.config, self.team, self.scorer.metric
        self._log_plan(folder)
        with ExitStack() as stack:
            if team.is_leader:
                stack.enter_context(self._claimed(folder, resume, copy_data))
            runs = team.from_leader(lambda: run_folder.finished_seeds(folder))
            due = [s for s in config.seeds if s not in runs or not self._is_left_alone(folder, s)]
            if pool := self.runner.pool:
                sent = Delegation(folder, config, metric, self.runner, pool)
                stack.callback(sent.close)
                for seed in due:
                    sent.send(seed, partial(_train_in_worker, config, folder.absolute(), seed))
            about = {"metric": metric, "source": self.dataset.source}
            for seed in due:
                trained = (yield from sent.result(seed)) if pool else self.train_seed(folder, seed)
                runs[seed] = metrics.summarise(seed, trained.history, metric)
                if team.is_leader:
                    run_folder.METRICS.write(
                        folder / "metrics.json",
                        **about,
                        backend=trained.backend,
                        runs=[*runs.values()],
                    )
        return list(runs.values())

    def train_seed(self, folder: Path, seed: int) -> Trained:
        """In this process, from its last saved epoch."""
        files, loader = SeedFolder(folder, seed), self._training_loader
        with ExitStack() as stack:
            if self.team.is_leader:
                stack.enter_context(files.held())
                stack.enter_context(kept_in(folder / "kernels.json"))
            if self.runner.is_worker:
                run_folder.require_options(folder, self.config)
            watch = Watch(folder, seed, self.scorer.metric, self.runner)
            stack.callback(watch.close)
            train, device = partial(self._train_seed, files, seed, watch), loader.graphs.x.device
            history = with_safe_route(train, device) if self.team.size == 1 else train()
            watch.update()
        return Trained(history, self.backend.name)

    def _is_left_alone(self, folder: Path, seed: int) -> bool:
        """Of a finished seed. Resuming one only checks its files, which is worth no worker."""
        files = SeedFolder(folder, seed)
        if self.runner.pool and files.checkpoint("best_val").exists():
            read_checkpoint(files.checkpoint("best_val"))
        elif not self.team.from_leader(files.has_only_its_result):
            return False
        with closing(Watch(folder, seed, self.scorer.metric, self.runner)) as watch:
            watch.update()
        return True

    @cached_property
    def _training_loader(self) -> Loader:
        if (kind := self.config.training.molecule_features) != "none":
            self.loader = Loader(descriptors.described(self.dataset.graphs, kind), self.device)
        return self.loader

    def _train_seed(self, files: SeedFolder, seed: int, watch: Watch) -> metrics.History:
        parts = self.loader, self.splits, self.config.training, seed, self.scorer, self.team
        build, init = self.blueprint.build, self.config.training.init
        if init and not self.team.from_leader(files.checkpoint("latest").exists):
            if self.transfer is None:
                raise FileNotFoundError(f"seed {seed} starts from {init}, which is gone")
            build = partial(self.transfer.build, seed)
        saved = watch.update if watch.is_wanted or self.runner.is_worker else None
        files.train(trainer := Trainer(build, *parts), self.blueprint, saved)
        return trainer.history

    @contextmanager
    def _claimed(self, folder: Path, resume: bool, copy_data: bool) -> Iterator[None]:
        with claimed(folder):
            # Until an epoch has ended, this run's options may differ from such a worker's.
            if not run_folder.has_trained(folder) and is_any_seed_held(folder):
                raise FolderInUse(f"a worker of an earlier command is still training in {folder}")
            if not resume:
                run_folder.require_unused(folder)  # again, now that no other can start here
            is_copied = copy_data or self.runner.pool is not None  # workers read the copy
            run_folder.write_config(folder, self.config, self.dataset, is_copied)
            yield
            if not copy_data and self.runner.pool:
                (folder / run_folder.GRAPHS_FILE).unlink(missing_ok=True)

    def _log_plan(self, folder: Path) -> None:
        data, training, schema = self.config.data, self.config.training, self.dataset.schema
        name = data.data or f"{data.dataset} ({data.domain}, {data.shift})"
        logger.info(f"data: {name}, {self.dataset.source}")
        sizes = run_folder.description(self.dataset)["sizes"]
        logger.info(f"{schema.level}s: " + ", ".join(f"{k} {size}" for k, size in sizes.items()))
        for note in self.dataset.notes:
            logger.info(f"note: {note}")
        if schema.features:
            logger.info(f"features: {listed(schema.features)}")
        if schema.graph_columns:
            logger.info(f"features: {listed(schema.graph_columns)}")
        if training.molecule_features != "none":
            logger.info(f"molecule features: {training.molecule_features}")
        targets = schema.targets
        classes = f" into {listed(targets.classes[0])}" if targets.task == "classification" else ""
        balance = ", with balanced sampling" if training.balance else ""
        task = f"{targets.task} of {listed(targets.names)}{classes}"
        logger.info(f"task: {task}, scored by {training.metric}{balance}")
        logger.info(f"method: {self.config.method}")
        if self.transfer:
            logger.info(f"starts from: {self.transfer.summary}")
        processes = f", {self.team.size} processes" if self.team.size > 1 else ""
        threads = f"{torch.get_num_threads()} threads{processes}"
        if self.runner.device:
            logger.info(f"back end: {self.backend} on {self.device}, {threads}")
        logger.info(f"run folder: {folder}")


def _train_in_worker(config: RunConfig, folder: Path, seed: int, device: torch.device) -> Trained:
    if (device := usable_device(device)).type == "cuda":
        choose_route(device)  # ahead of the rest, since only its warnings are news to the sender
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kept = run_folder.kept_dataset(folder) if config.data.data else None
        dataset = kept or run_folder.dataset_of_run(config.data, folder)
        job = Job(config, dataset, Runner(device, is_worker=True))
    return job.train_seed(folder, seed)


def _blueprint(config: RunConfig, dataset: Dataset) -> Blueprint:
    schema = dataset.schema
    shapes = {
        "in_channels": schema.nodes.channels or 1,
        "edge_channels": schema.edges.channels,
        "num_classes": dataset.num_classes,
        "num_environments": dataset.num_environments,
        "task": schema.targets.task,
    } | ({"level": "node"} if schema.level == "node" else {})
    kind = config.training.molecule_features
    if kind != "none" and schema.inputs != "molecules":
        raise ValueError(f"--molecule-features needs molecules, and the data has {schema.inputs}")
    channels = len(schema.graph_columns) + descriptors.width(kind)
    check_graph_inputs(config.method, channels)
    shapes |= {"graph_channels": channels, "molecule_features": kind} if channels else {}
    return Blueprint(config.method, shapes | asdict(config.model))


def _scorable_splits(dataset: Dataset, scorer: Scorer) -> dict[str, Tensor]:
    splits = dict(dataset.splits)
    for name, index in dataset.splits.items():
        if name != "train" and not scorer.can_score(dataset.graphs.y[index]):
            cause = f"{scorer.metric} is not defined on {name}, which has one class or value"
            if name == "val":
                other = metrics_of(scorer.task)[0]
                raise ValueError(f"{cause}: try --metric {other}, or another --split")
            warnings.warn(f"{cause}, so it is not scored", stacklevel=2)
            del splits[name]
    return splits
