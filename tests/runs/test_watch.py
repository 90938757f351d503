"""What a run shows of its epochs: to a function, to TensorBoard and in a notebook."""

import json
import sys
from types import SimpleNamespace

import pytest
import torch

from moefast import compare, fit, tune
from moefast.common.log import logger
from moefast.runs.checkpoints import read_checkpoint
from tests.helpers import random_graphs
from tests.runs.test_run import TINY, assert_same_run, train

SMALL = {"method": "erm", "hidden_channels": 8, "num_layers": 1, "epochs": 3, "split": "random"}


@pytest.fixture
def graphs():
    return random_graphs(3, sizes=[4] * 30)


def test_the_callback_gets_each_saved_epoch_once_and_changes_nothing(tmp_path, graphs):
    seen = []

    def on_epoch(record):
        latest = read_checkpoint(record["folder"] / f"seed-{record['seed']}/latest.safetensors")
        assert latest.history[-1]["scores"] == record["scores"]
        seen.append((record["seed"], record["epoch"]))
        torch.rand(5)
        record["scores"].clear()
        if seen[-1] == (1, 2):
            raise InterruptedError

    options = SMALL | {"seeds": [0, 1], "out": tmp_path / "run", "on_epoch": on_epoch}
    with pytest.raises(InterruptedError):
        fit(graphs, **options)
    fit(graphs, resume=True, **options)
    assert seen == [(seed, epoch) for seed in (0, 1) for epoch in (1, 2, 3)]
    assert_same_run(tmp_path / "run", fit(graphs, seeds=[0, 1], out=tmp_path / "b", **SMALL).folder)


@pytest.mark.parametrize("option", [{"on_epoch": 3}, {"quiet": "no"}, {"tensorboard": "logs"}])
def test_a_wrong_option_is_refused_at_once(tmp_path, graphs, option):
    with pytest.raises(TypeError, match=f"{next(iter(option))} must be"):
        fit(graphs, out=tmp_path / "run", **option)
    assert not (tmp_path / "run").exists()


def test_tensorboard_gets_each_epoch_once_however_often_a_run_is_resumed(tmp_path):
    events = pytest.importorskip(
        "tensorboard.backend.event_processing.event_accumulator", reason="needs `tensorboard`"
    )
    for flags in (["--no-tensorboard"], ["--tensorboard"], ["--tensorboard", "--seeds", "1"]):
        assert train(tmp_path, "--resume", *flags) == 0
    for seed in ("seed-0", "seed-1"):
        board = events.EventAccumulator(str(tmp_path / "tensorboard" / seed)).Reload()
        history = json.loads((tmp_path / seed / "history.json").read_text())["epochs"]
        for tag, part, name in [("loss/total", "loss", "total"), ("accuracy/val", "scores", "val")]:
            assert [each.step for each in board.Scalars(tag)] == [1, 2, 3]
            values = [each.value for each in board.Scalars(tag)]
            assert values == pytest.approx([record[part][name] for record in history])


def test_quiet_leaves_only_the_result(tmp_path, capsys, graphs):
    pytest.importorskip("optuna", reason="needs the extra `tune`")
    fit(graphs, out=tmp_path / "fit", quiet=True, **SMALL)
    assert capsys.readouterr() == ("", "")
    (config := tmp_path / "quiet.toml").write_text("quiet = true")
    flags = [*TINY, "--config", str(config), "--out"]
    assert train(tmp_path / "run", "--quiet") == 0
    assert tune.main([*flags, str(tmp_path / "study"), "--trials", "1"]) == 0
    assert compare.main([*flags, str(tmp_path / "table"), "--methods", "causal-moe"]) == 0
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("OOD test", "Best: ", "mean rank"))
    assert not any(part in printed for part in ("loss", "run folder", "trial 0"))
    assert logger.isEnabledFor(20)
    assert "quiet" not in json.loads((tmp_path / "run/config.json").read_text())["given"]


def test_a_notebook_keeps_one_line_for_each_seed(tmp_path, monkeypatch, capsys, graphs):
    lines, added = {}, []

    def display(forms, *, raw, display_id, update):
        assert update == (display_id in lines)
        lines[display_id] = forms
        added.append(forms["text/plain"])

    shell, displays = SimpleNamespace(kernel=None), SimpleNamespace(display=display)
    notebook = SimpleNamespace(get_ipython=lambda: shell, display=displays)
    monkeypatch.setitem(sys.modules, "IPython", notebook)
    fit(graphs, out=tmp_path / "run", seeds=[0, 1], **SMALL)
    assert [line["text/plain"][:17] for line in lines.values()] == [
        "seed 0  epoch 3/3",
        "seed 1  epoch 3/3",
    ]
    fit(graphs, out=tmp_path / "stalled", **SMALL | {"epochs": 50, "stop_after": 1})
    assert "stops after epoch" in added[-1]
    assert all('<progress value="1.000"' in line["text/html"] for line in lines.values())
    assert "loss" not in capsys.readouterr().out
