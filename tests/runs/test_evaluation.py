import errno
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics
from torch_geometric.data import Data

import moefast
from moefast.evaluate import main
from moefast.training import bootstrap
from moefast.training.scoring import Scorer
from tests.helpers import random_graphs
from tests.molecules import ROWS, write_table
from tests.runs.test_run import assert_refused
from tests.training.test_methods import easy_graphs, easy_network

pytest.importorskip("matplotlib", reason="needs the extra `plots`")
QUICK = {"method": "erm", "split": "random", "epochs": 2, "hidden_channels": 8, "num_layers": 1}
STORED = Path(__file__).parents[1] / "stored/v1"


def values(scores):
    return {metric: score.value for metric, score in scores.items()}


def of_classes(y, chosen, marks, p):
    return {
        "accuracy": metrics.accuracy_score(y, chosen),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, chosen),
        "mcc": metrics.matthews_corrcoef(y, chosen),
        "roc_auc": metrics.roc_auc_score(marks, p),
        "pr_auc": metrics.average_precision_score(marks, p),
    }


def of_amounts(y, predicted):
    return {
        "rmse": math.sqrt(metrics.mean_squared_error(y, predicted)),
        "mae": metrics.mean_absolute_error(y, predicted),
        "r2": metrics.r2_score(y, predicted),
    }


@pytest.mark.parametrize("make", [easy_graphs, easy_network])
def test_classes_score_as_in_scikit_learn_and_in_training(tmp_path, make):
    run, new = moefast.fit(make(), out=tmp_path, **QUICK), make()
    y = new.y if isinstance(new, Data) else torch.cat([graph.y for graph in new])
    found = run.predict(new)
    expected = of_classes(y, found.labels, np.eye(3)[y], found.probabilities)
    assert values(run.evaluate(new).scores) == pytest.approx(expected)
    assert run.evaluate(new, y.roll(1)).scores != run.evaluate(new).scores
    for split in ("val", None):
        assert run.evaluate(split=split).scores["accuracy"].value == run.scores[0][split or "test"]


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_each_target_is_scored_on_its_own_rows(tmp_path, task):
    graphs = random_graphs(4, sizes=[4] * 60)
    y = torch.stack([graph.x[0, :2] for graph in graphs]).double()
    y = 100 * y + 7 if task == "regression" else (y > 0).double()
    y[::3, 1] = math.nan
    run = moefast.fit(graphs, y, out=tmp_path, seeds=[0, 1], **QUICK)
    found, scored = run.predict(graphs), run.evaluate(graphs, y)
    assert scored.rows == {"y_0": 60, "y_1": 40}
    for column, scores in enumerate(scored.by_target.values()):
        known = ~y[:, column].isnan()
        pair = y[known, column], torch.tensor(found.labels, dtype=torch.float64)[known, column]
        if task == "regression":
            expected = of_amounts(*pair)
        else:
            expected = of_classes(*pair, pair[0], found.probabilities[known, column])
        assert values(scores) == pytest.approx(expected)
    for metric, score in scored.scores.items():
        each = [scores[metric].value for scores in scored.by_target.values()]
        assert score.value == pytest.approx(np.mean(each))
    assert str(scored).splitlines()[-1].split()[0] == "mean"

    run.models = {1: run.models[1]}
    assert run.evaluate().scores[run.metric].value == pytest.approx(run.scores[1]["test"])
    assert main([str(tmp_path)]) == 0


def test_an_interval_is_that_of_scikit_learn_on_the_resampled_rows(monkeypatch):
    y, p = (torch.arange(40) % 3 == 0).double(), torch.rand(40).round(decimals=1)
    monkeypatch.setattr(bootstrap, "RESAMPLES", 50)
    monkeypatch.setattr(bootstrap, "COUNTS_AT_ONCE", 40 * 16)
    draws = [torch.repeat_interleave(c.long()) for c in torch.cat([*bootstrap.resamples(40)])]
    assert [len(rows) for rows in draws] == [40] * 50
    each = [metrics.roc_auc_score(y[rows], p[rows]) for rows in draws]
    score, _ = bootstrap.bootstrap(Scorer("roc_auc", "multilabel"), p[:, None], y[:, None])
    assert score[1:] == pytest.approx(np.quantile(each, [0.025, 0.975]))


def test_an_interval_of_accuracy_is_about_the_binomial_one():
    y = (torch.arange(400) < 280).long()
    score, _ = bootstrap.bootstrap(Scorer(), torch.tensor([[0.0, 1.0]]).expand(400, 2), y)
    assert score[1:] == pytest.approx(
        np.divide(stats.binom.interval(0.95, 400, 0.7), 400), abs=6e-3
    )


@pytest.fixture(scope="module")
def screen(tmp_path_factory):
    pytest.importorskip("rdkit", reason="needs the extra `chem`")
    folder = tmp_path_factory.mktemp("screen")
    rows = [(name, smiles, ["inactive", "active"][label]) for name, smiles, label in ROWS]
    return moefast.fit(write_table(folder / "data.csv", rows), out=folder / "run", **QUICK)


def new_table(folder, words=("inactive", "active"), more=(), column="label"):
    rows = [(name, smiles + "SCC", words[label]) for name, smiles, label in ROWS[:12]]
    return write_table(folder / "new.csv", [*rows, *more], ("id", "smiles", column))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("words", [("In-active", " ACTIVE"), ("no", "Y"), (0, "1.0")])
def test_a_class_may_be_spelled_otherwise(screen, tmp_path, words):
    expected = screen.evaluate(new_table(tmp_path)).scores
    assert screen.evaluate(new_table(tmp_path, words, column="LABEL")).scores == expected
    assert screen.evaluate(new_table(tmp_path, words, column="hit"), "hit").scores == expected


def test_the_command_accounts_for_every_row(screen, tmp_path, capsys):
    more = [("a", "C1CC", "active"), ("b", "CCO", "n.d."), *((*row[:2], "active") for row in ROWS)]
    path = new_table(tmp_path, more=more)
    assert main([str(screen.folder), str(path), "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr()
    for cause in ("line 14 is left out: invalid", "line 15 is left out: it has no", "40 of 60 mol"):
        assert cause in printed.err
    stored = json.loads((tmp_path / "new.csv.json").read_text())
    assert (stored["version"], stored["rows"]) == (1, {"label": 60})
    assert f"{100 * stored['scores']['roc_auc']['value']:.1f} (" in printed.out
    assert (tmp_path / "new.csv.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_of_one_class_has_no_auc(screen, tmp_path, capsys):
    path = new_table(tmp_path, ("active", "active"))
    assert main([str(screen.folder), str(path), "--out", str(tmp_path)]) == 0
    assert "not defined" in capsys.readouterr().out
    scores = json.loads((tmp_path / "new.csv.json").read_text())["scores"]
    assert scores["roc_auc"]["value"] is None
    assert scores["accuracy"]["value"] == screen.predict(path).labels.count("active") / 12


@pytest.mark.parametrize(
    ("table", "flags", "message"),
    [
        ({"words": ("weak", "active")}, [], "has 'weak' in line 2, and the run's classes are"),
        ({"column": "hit"}, [], "name those with the labels with --target"),
        ({}, ["--target", "id", "label"], "one column for each of 'label'"),
        ({}, ["--split", "val"], "--split is of the run's own data"),
        (None, ["--target", "label"], "--target describes new graphs"),
        (None, ["--split", "tset"], "did you mean 'test'"),
    ],
)
def test_what_is_unclear_is_refused(screen, tmp_path, capsys, table, flags, message):
    file = [] if table is None else [str(new_table(tmp_path, **table))]
    assert_refused(capsys, main([str(screen.folder), *file, *flags]), message)


def test_an_old_benchmark_run_in_a_read_only_folder(tmp_path, monkeypatch, capsys):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    run = moefast.load_run(tmp_path / "run")
    dataset = moefast.data.load_dataset("motif", num_graphs=20)
    batches = [dataset.graphs.collate(row) for row in dataset.splits["test"].split(1)]
    numbered = [Data(batch.x, batch.edge_index, y=batch.y) for batch in batches]
    for scored in (run.evaluate(), run.evaluate(numbered)):
        assert scored.scores["accuracy"].value == run.scores[0]["test"]

    def refuse(path, *_, **__):  # permissions do not bind root
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    monkeypatch.setattr("moefast.common.storage.replacing", refuse)
    assert main([str(run.folder)]) == 0
    printed = capsys.readouterr()
    assert "Accuracy" in printed.out
    assert "pass --out for the plot" in printed.err
