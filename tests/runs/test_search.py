import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from moefast.runs.run import Job
from moefast.runs.runner import Runner
from moefast.runs.search import Search
from moefast.tune import main
from tests.runs.test_run import assert_refused

optuna = pytest.importorskip("optuna", reason="needs the extra `tune`")

CPU = Runner(torch.device("cpu"))
FLAGS = (
    "--dataset motif --num-graphs 60 --hidden-channels 4 --num-experts 2 --epochs 2 --gate-epochs 0"
)


def tune(folder, trials, *flags):
    return main([*FLAGS.split(), "--out", str(folder), "--trials", str(trials), *flags])


def trials_in(folder):
    study = optuna.load_study(study_name="moefast", storage=f"sqlite:///{folder}/study.db")
    return [(trial.params, trial.value) for trial in study.trials]


def test_it_selects_on_val_and_a_killed_study_resumes_to_the_same(tmp_path, monkeypatch, capsys):
    assert tune(tmp_path / "whole", 3) == 0
    printed, trials = capsys.readouterr().out, trials_in(tmp_path / "whole")
    for number, (params, value) in enumerate(trials):
        place = tmp_path / f"whole/trial-{number}"
        assert value == json.loads((place / "metrics.json").read_text())["runs"][0]["val"]
        assert params.items() <= json.loads((place / "config.json").read_text())["options"].items()
        assert not json.loads((place / "config.json").read_text())["options"]["test_every_epoch"]
    assert len({params["keep_rate"] for params, _ in trials}) == 3
    assert printed.endswith(f"trial-{max(range(3), key=lambda n: trials[n][1])}\n")

    def killed_in_the_second(job, folder, **settings):
        runs = yield from train(job, folder, **settings)
        if folder.name == "trial-1":
            raise KeyboardInterrupt
        return runs

    train = Job.train
    with monkeypatch.context() as patch:
        patch.setattr(Job, "train", killed_in_the_second)
        assert tune(tmp_path / "killed", 3) == 130
    assert main(["--out", str(tmp_path / "killed"), "--trials", "3"]) == 0
    assert trials_in(tmp_path / "killed") == trials


def test_workers_share_a_study_and_never_a_trial(tmp_path, monkeypatch):
    together, taken = Barrier(2, timeout=60), []

    def train(job, folder, **_):
        taken.append(folder.name)
        together.wait()
        yield from ()
        return [{"val": job.config.model.keep_rate}]

    monkeypatch.setattr(Job, "train", train)
    given = {"dataset": "motif", "num_graphs": 60, "lr": 0.01}
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda _: CPU.finish(Search(tmp_path / "s", given, CPU).work(4)), range(2)))
    assert sorted(taken) == [f"trial-{number}" for number in range(4)]
    for params, value in trials_in(tmp_path / "s"):
        assert (params.keys(), value) == (
            {"keep_rate", "batch_size"},
            pytest.approx(params["keep_rate"]),
        )


def test_divergence_ends_a_trial_and_other_options_are_refused(tmp_path, capsys):
    assert tune(tmp_path / "s", 2, "--lr", "1e30") == 0
    assert capsys.readouterr().out.count(" diverged\n") == 2
    assert_refused(capsys, tune(tmp_path / "s", 2, "--lr", "1"), "lr = 1.0: it has 1e+30")


@pytest.mark.parametrize("name", ["a?b", "a%41#b", "a b;é"])
def test_the_database_lies_in_the_studys_folder(tmp_path, name):
    assert tune(tmp_path / name, 1) == tune(tmp_path / name, 2) == 0
    assert [path.name for path in tmp_path.iterdir() if path.name != "cache"] == [name]
    assert len(trials_in((tmp_path / name).rename(tmp_path / "plain"))) == 2


def test_a_refused_study_leaves_no_folder(tmp_path, capsys):
    assert_refused(capsys, tune(tmp_path / "s", 1, "--precision", "tf32"), "needs --device cuda")
    assert not (tmp_path / "s").exists()


def test_no_setting_is_repeated_in_guided_rounds_either(tmp_path, monkeypatch):
    def train(job, *_, **__):
        yield from ()
        return [{"val": job.config.training.lr}]

    monkeypatch.setattr(Job, "train", train)
    given = {"dataset": "motif", "num_graphs": 60, "method": "erm", "hidden_channels": 4}
    CPU.finish(Search(tmp_path, given, CPU).work(20))
    settings = [tuple(params.values()) for params, _ in trials_in(tmp_path)]
    assert len(settings) == len(set(settings)) == 15


def test_a_study_of_the_first_release_goes_on_with_its_repeats(tmp_path):
    given = {"dataset": "motif", "num_graphs": 60, "hidden_channels": 4, "epochs": 1, "lr": 0.01}
    study = Search(tmp_path, given | {"gate_epochs": 0}, CPU).study
    for state in ("finished", "finished", "killed early", "running"):
        study.sampler = optuna.samplers.TPESampler(seed=0)
        (trial := study.ask()).suggest_float("keep_rate", 0.1, 0.9, step=0.01)
        if state != "killed early":
            trial.suggest_categorical("batch_size", [32, 64, 128, 256, 512])
        if state == "finished":
            study.tell(trial, 0.0)
    assert main(["--out", str(tmp_path), "--trials", "4"]) == 0
    assert sorted(path.name for path in tmp_path.glob("trial-*")) == ["trial-3", "trial-4"]
    trials = trials_in(tmp_path)
    assert trials[0][0] == trials[3][0] != trials[4][0]
