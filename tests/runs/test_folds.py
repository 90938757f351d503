"""The rows of a run's splits, and a run for each fold."""

import json
import shutil

import pytest
import torch

from moefast import cross_validate, fit, load_run, predict, train
from moefast.data.user.sources import read_records
from moefast.runs.folds import plan_folds
from moefast.runs.runner import Runner
from moefast.runs.trained import TrainedRun
from tests.data.own import config_of
from tests.helpers import random_graphs
from tests.molecules import ROWS, TINY, write_table
from tests.runs.test_run import assert_same_run
from tests.test_released import STORED

pytest.importorskip("rdkit")
SMALL = {"method": "erm", "hidden_channels": 8, "num_layers": 1, "epochs": 1}
CPU = torch.device("cpu")


def test_the_rows_are_the_files_and_can_split_another_run(tmp_path):
    table = write_table(tmp_path / "table.csv", [("bad", "C1CC", 0), *ROWS])
    with pytest.warns(UserWarning, match="left out"):
        run = fit(table, out=tmp_path / "run", **SMALL)
    again = fit(table, out=tmp_path / "again", split=run.folder / "rows.json", **SMALL)
    assert sorted(row for rows in run.splits.values() for row in rows) == list(range(1, 49))
    assert again.splits == run.splits
    used = TrainedRun(run.folder, CPU).open_dataset().splits
    assert run.splits == {name: sorted(rows.tolist()) for name, rows in used.items()}


@pytest.mark.parametrize("name", ["run", "fitted", "lirs-run", "node-run"])
def test_an_old_folder_gives_its_rows_and_is_not_written_to(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    before = set(folder.rglob("*"))
    sizes = {split: len(rows) for split, rows in load_run(folder).splits.items()}
    assert sizes == json.loads((folder / "config.json").read_text())["data"]["sizes"]
    assert set(folder.rglob("*")) == before


def test_folds_from_the_shell(tmp_path, capsys):
    table, out = write_table(tmp_path / "table.csv"), tmp_path / "cv"
    flags = ["--data", str(table), *TINY, "--folds", "2"]
    assert train.main([*flags, "--out", str(out)]) == 0
    runs = [load_run(out / f"fold-{n}") for n in range(2)]
    assert sorted(runs[0].splits["test"] + runs[1].splits["test"]) == list(range(48))
    average = 50 * sum(run.scores[0]["test"] for run in runs)
    assert f"{average:.1f} +- " in capsys.readouterr().out.splitlines()[-1]
    assert train.main([*flags, "--fold", "1", "--out", str(tmp_path / "alone")]) == 0
    assert_same_run(tmp_path / "alone", out / "fold-1")

    table.unlink()
    assert train.main(["--resume", "--out", str(out), "--seeds", "1"]) == 0
    assert list(load_run(out / "fold-1").models) == [0, 1]
    for command, arguments, cause in [
        (train, [*flags, "--out", str(out)], "pass --resume"),
        (train, ["--resume", "--out", str(out), "--folds", "3"], "it has 2"),
        (train, ["--resume", "--out", str(out), "--fold", "1"], "a run for each fold"),
        (train, ["--resume", "--out", str(tmp_path / "alone"), "--folds", "2"], None),
        (train, ["--dataset", "motif", "--folds", "2"], "cannot go with --dataset"),
        (predict, [str(out), str(table)], "fold-0"),
    ]:
        assert command.main(arguments) == (2 if cause else 0)
        assert (cause or "") in capsys.readouterr().err


def test_planned_folds_train_without_the_graphs_that_were_in_memory(tmp_path):
    graphs = random_graphs(3, sizes=[4] * 30)
    runs = cross_validate(graphs, folds=3, out=tmp_path / "whole", **SMALL)
    given = SMALL | {"data": "<graphs>", "folds": 3}
    plan_folds(given, tmp_path / "cv", Runner(CPU), False, read_records(graphs, config_of()))
    assert train.main(["--resume", "--out", str(tmp_path / "cv")]) == 0
    for number, run in enumerate(runs):
        assert_same_run(tmp_path / f"cv/fold-{number}", run.folder)


def test_a_fold_that_cannot_be_scored_is_refused_before_any_trains(tmp_path):
    smiles, labs = [smiles for _, smiles, _ in ROWS], [row // 16 for row in range(48)]
    y = [label * (lab > 0) for (*_, label), lab in zip(ROWS, labs, strict=True)]
    with pytest.raises(ValueError, match="in fold 1, "), pytest.warns(UserWarning, match="test"):
        cross_validate(smiles, y, folds=3, split=labs, out=tmp_path, **SMALL)
    assert not list(tmp_path.glob("fold-*/seed-*"))
