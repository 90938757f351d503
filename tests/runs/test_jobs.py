"""--jobs and --executor: the same runs and tables as from one process, even if workers die."""

import csv
import os
import signal
import sys
from dataclasses import dataclass

import pytest
import torch

import moefast
from moefast import compare, cross_validate, fit
from moefast.runs import runner
from moefast.runs.checkpoints import SeedFolder
from moefast.runs.run import Job
from moefast.runs.search import Search
from moefast.runs.workers.errand import Errand, Relay
from moefast.runs.workers.pool import Pool, WorkerDied
from tests.helpers import random_graphs
from tests.runs.test_run import assert_refused, assert_same_run, train
from tests.runs.test_search import trials_in

pytestmark = pytest.mark.usefixtures("registries")
SMALL = {"hidden_channels": 8, "num_layers": 1, "epochs": 3}
MODULE = """
import moefast

class Plain(moefast.ERM):
    pass

moefast.register_method("plain", Plain)
"""


@pytest.fixture
def begun(tmp_path):
    """Registers, as a notebook would, a method whose first worker to reach epoch 3 is killed.
    The file has the process and the epoch of each step."""
    steps, killed, tests = tmp_path / "steps", tmp_path / "killed", os.getpid()

    class Fragile(moefast.ERM):
        @dataclass(frozen=True)
        class Config(moefast.ERM.Config):
            decay: float = 0.1

        search_space = {"decay": (0.01, 1.0)}  # noqa: RUF012

        def penalty(self, seen):
            with steps.open("a") as file:
                file.write(f"{'here' if os.getpid() == tests else 'worker'} {self.epoch}\n")
            if self.epoch == 2 and os.getpid() != tests:
                try:
                    killed.touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
                except FileExistsError:
                    pass
            return self.config.decay * seen.logits.square().mean()

    moefast.register_method("fragile", Fragile)
    return steps


def assert_one_epoch_was_lost(steps):
    lines = steps.read_text().splitlines()
    again = [lines.count(f"worker {epoch}") - lines.count(f"here {epoch}") for epoch in range(3)]
    assert again == [0, 0, 1]


def test_a_table_from_workers_is_that_of_one_process(tmp_path, begun, capsys, monkeypatch):
    pytest.importorskip("optuna", reason="needs the extra `tune`")
    torch.save(random_graphs(3, sizes=[4] * 40), own := tmp_path / "own.pt")
    monkeypatch.setattr(sys, "path", list(sys.path))
    (module := tmp_path / "plain_lab.py").write_text(MODULE)
    flags = "--methods fragile plain --datasets motif --num-graphs 60 --seeds 0 1 --trials 2"
    flags += " --hidden-channels 8 --num-layers 1 --epochs 3 --split random"
    tables = []
    for name, jobs in [("one", "1"), ("two", "2")]:
        more = [
            "--import",
            str(module),
            "--data",
            str(own),
            "--jobs",
            jobs,
            "--out",
            str(tmp_path / name),
        ]
        assert compare.main([*flags.split(), *more]) == 0
        with (tmp_path / name / "table.csv").open(encoding="utf-8-sig") as file:
            tables.append([row[:-1] for row in csv.reader(file)])  # but for the minutes
    assert tables[0] == tables[1]
    assert len(tables[0]) == 5
    for config in (tmp_path / "one").rglob("config.json"):
        assert_same_run(
            tmp_path / "two" / config.parent.relative_to(tmp_path / "one"), config.parent
        )
    assert_one_epoch_was_lost(begun)
    printed = capsys.readouterr()
    assert "own/plain  seed 1  epoch 3/3" in printed.out
    assert "died, and another goes on after epoch 2" in printed.err
    assert not list(tmp_path.glob("two/*/*/trial-*/graphs.safetensors"))


def test_a_run_through_submitit_is_that_of_one_process(tmp_path, begun):
    pytest.importorskip("submitit", reason="needs the extra `cluster`")
    graphs, seen = random_graphs(3, sizes=[4] * 30), []
    options = SMALL | {"method": "fragile", "split": "random"}
    alone = fit(graphs, out=tmp_path / "alone", **options)
    options |= {"executor": "local timeout_min=10", "on_epoch": seen.append}
    with pytest.warns(UserWarning, match="another goes on after epoch 2"):
        sent = fit(graphs, out=tmp_path / "sent", **options)
    assert_same_run(sent.folder, alone.folder)
    assert [record["epoch"] for record in seen] == [1, 2, 3]
    assert_one_epoch_was_lost(begun)
    assert not list(tmp_path.rglob("*.pkl"))


def test_the_command_needs_none_of_the_clusters_gpus(tmp_path):
    pytest.importorskip("submitit", reason="needs the extra `cluster`")
    assert train(tmp_path) == 0
    (tmp_path / "calibration.safetensors").unlink()
    flags = ["--executor", "local", "--device", "cuda", "--backend", "cuda"]
    assert train(tmp_path, "--resume", *flags) == 0  # with no seed left to send
    assert (tmp_path / "calibration.safetensors").exists()


class StandIn:
    """A worker in this process, which spares the imports."""

    def __init__(self, started, dies=False):
        self.started, self.dies = started, dies

    def start(self, errand, folder):
        self.errand = errand
        self.started.append(folder)

    def is_done(self):
        return True

    def result(self):
        if self.dies:
            raise WorkerDied("no memory")
        return self.errand(torch.device("cpu"))

    def stop(self):
        pass


@pytest.fixture
def stand_ins(monkeypatch):
    workers = [StandIn(started := []), StandIn(started)]
    monkeypatch.setattr(runner, "local_workers", lambda *_: list(workers))
    monkeypatch.setattr(runner, "PAUSE", 0)
    return workers


def test_a_worker_that_always_dies_ends_the_command(tmp_path, capsys, stand_ins):
    for worker in stand_ins:
        worker.dies = True
    assert train(tmp_path, "--jobs", "2") == 2
    assert "died 3 times in epoch 1; no memory" in capsys.readouterr().err


def test_a_workers_error_is_the_commands_and_finished_seeds_are_not_sent(tmp_path, stand_ins):
    options = SMALL | {"method": "erm", "split": "random", "jobs": 2, "out": tmp_path / "run"}
    graphs = random_graphs(3, sizes=[4] * 30)
    with pytest.raises(FloatingPointError, match="lower --lr"):
        fit(graphs, **options | {"lr": 1e30, "out": tmp_path / "diverged"})
    fit(graphs, seeds=[0, 1], **options)
    assert list(fit(graphs, seeds=[2], resume=True, **options).models) == [0, 1, 2]
    assert stand_ins[0].started.count(tmp_path / "run") == 3


def test_an_error_that_cannot_be_rebuilt_keeps_its_text(tmp_path):
    class Unfit(Exception):
        def __init__(self, name, size):
            super().__init__(f"{name} has {size} nodes")

    def fail(device):
        raise Unfit("a graph", 0)

    with pytest.raises(RuntimeError, match="Unfit: a graph has 0 nodes"):
        Errand(fail, {}, Relay(tmp_path / "messages", "run"))(torch.device("cpu"))


def test_folds_from_workers_are_those_of_one_process(tmp_path, stand_ins):
    graphs, options = random_graphs(3, sizes=[4] * 30), SMALL | {"folds": 3, "method": "erm"}
    alone = cross_validate(graphs, out=tmp_path / "alone", **options)
    sent = cross_validate(graphs, out=tmp_path / "sent", jobs=2, **options)
    assert stand_ins[0].started == [run.folder for run in sent]
    for run, expected in zip(sent, alone, strict=True):
        assert_same_run(run.folder, expected.folder)


def test_a_job_that_outlives_its_command_cannot_spoil_another_run(tmp_path, capsys, stand_ins):
    for worker in stand_ins:
        worker.dies = True
    assert train(tmp_path, "--jobs", "2") == 2
    capsys.readouterr()
    with SeedFolder(tmp_path, 0).held():  # it has begun its first epoch
        assert_refused(capsys, train(tmp_path, "--lr", "0.5"), "still training")
    assert train(tmp_path, "--lr", "0.5") == 0
    with pytest.raises(ValueError, match="other options than when this worker was sent"):
        stand_ins[0].errand(torch.device("cpu"))  # it leaves the queue only now


def test_guided_trials_do_not_depend_on_which_end_first(tmp_path, monkeypatch):
    def train(job, folder, **_):
        yield from [None] * (-int(folder.name.removeprefix("trial-")) % 5)
        return [{"val": job.config.model.keep_rate}]

    monkeypatch.setattr(Job, "train", train)
    monkeypatch.setattr(runner, "PAUSE", 0)
    given = {"dataset": "motif", "num_graphs": 60, "hidden_channels": 4, "num_layers": 1}
    for name, pool in [("one", None), ("four", Pool([None] * 4))]:
        each = runner.Runner(torch.device("cpu"), pool=pool)
        each.finish(Search(tmp_path / name, given, each).work(13))
    assert trials_in(tmp_path / "four") == trials_in(tmp_path / "one")
    assert len(trials_in(tmp_path / "four")) == 13


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--jobs", "0"], "jobs must be a whole number from 1"),
        (["--jobs", "2", "--device", "gpu"], "cannot use --device gpu"),
        (["--executor", "ray"], "choose from slurm, local"),
        (["--executor", "local mem_gb"], "settings like mem_gb=16"),
        (["--executor", "local memory=3"], "Unknown argument 'memory'"),
        (["--executor", "local nodes=2"], "takes no nodes"),
        (["--executor", "local cpus_per_task=0"], "cpus_per_task must be"),
        (["--executor", "slurm"], "sbatch, which is not on the PATH"),
    ],
)
def test_a_wrong_flag_is_refused_before_any_work(tmp_path, capsys, monkeypatch, flags, cause):
    pytest.importorskip("submitit", reason="needs the extra `cluster`")
    monkeypatch.setenv("PATH", str(tmp_path))  # so that no real cluster is found
    assert_refused(capsys, train(tmp_path / "run", *flags), cause)
    assert not (tmp_path / "run").exists()
