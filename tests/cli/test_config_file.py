import csv
import json
import re
from pathlib import Path

import pytest
import torch

from moefast import compare, train, tune
from moefast.runs.cells import planned_cells
from tests.helpers import random_graphs
from tests.runs.test_run import assert_refused, assert_same_run

TINY = 'dataset = "motif"\nnum-graphs = 55\nhidden_channels = 4\nepochs = 1\nmethod = "irm"\n'
PAGE = (Path(__file__).parents[2] / "docs/configs.md").read_text("utf-8")
TABLE = re.findall(r"```toml\n(.*?)```", PAGE, re.S)[1]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, text, *flags):
    Path("c.toml").write_bytes(text.encode())
    return command.main(["--config", "c.toml", *flags])


def options(folder):
    return json.loads(Path(folder, "config.json").read_text())["options"]


def cells(folder):
    with Path(folder, "table.csv").open() as file:
        return {(row["data"], row["method"]): row["mean"] for row in csv.DictReader(file)}


def test_flags_override_the_file_and_a_run_is_repeated_from_its_own(monkeypatch):
    monkeypatch.setenv("PLACE", "a")
    text = f'\ufeff{TINY}lr = 1\npenalty_weight = 3\nseeds = 2\nout = "$PLACE"'
    assert run(train, text.replace("\n", "\r\n"), "--lr", "0.01") == 0
    assert options("a").items() >= {"lr": 0.01, "penalty_weight": 3, "seeds": [2]}.items()
    assert train.main(["--config", "a/config.json", "--out", "b"]) == 0
    assert options("b") == options("a")
    assert_same_run(Path("b"), Path("a"))

    torch.save(random_graphs(3, sizes=[4] * 30), "own.pt")
    flags = "--config a --method erm --data own.pt --split random --out c"
    assert train.main(flags.split()) == 0
    assert options("c").items() >= {"lr": 0.01, "backbone": "gin-virtual"}.items()  # not motif's


def test_the_folder_of_a_cross_validation_repeats_all_folds():
    torch.save(random_graphs(3, sizes=[4] * 30), "own.pt")
    flags = "--data own.pt --method erm --hidden-channels 4 --epochs 1 --folds 2 --out first"
    assert train.main(flags.split()) == train.main(["--config", "first", "--out", "again"]) == 0
    for fold in ("fold-0", "fold-1"):
        assert_same_run(Path("again", fold), Path("first", fold))


def test_a_runs_config_leaves_tune_what_was_not_chosen():
    pytest.importorskip("optuna", reason="needs the extra `tune`")
    assert run(train, TINY, "--out", "a", "--lr", "0.02") == 0
    assert tune.main(["--config", "a", "--trials", "1", "--out", "s"]) == 0
    assert options("s/trial-0")["lr"] == 0.02
    assert options("s/trial-0")["batch_size"] != options("a")["batch_size"]


def test_the_config_of_the_first_release_is_repeated():
    stored = Path(__file__).parents[1] / "stored/v1/run"
    assert train.main(["--config", str(stored), "--out", "a"]) == 0
    assert options("a").items() >= options(stored).items()


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        (train, "epoch = 3", "c.toml: epoch is no option here; did you mean epochs?"),
        (train, "lr = '0.1'", "lr must be a number, got '0.1'"),
        (train, "epochs = true", "epochs must be a whole number"),
        (train, "seeds = [0, 1.5]", "seeds must be a whole number"),
        (train, "seeds = []", "seeds must be a whole number"),
        (train, "balance = 'no'", "balance must be true or false"),
        (train, "lr: 0.1", "at line 1"),
        (train, "batch_size = 1\nbatch-size = 2", "given twice"),
        (tune, "[rows.erm]", "only `moefast compare`"),
        (compare, "rows = ['erm']", "rows must be a table"),
        (compare, "[rows.erm]\nout = 'x'", "rows.erm.out is no option"),
        (compare, "[rows.mine]", "the row mine needs a method"),
        (compare, "[rows.erm]\n[columns.mine]", "the column mine needs"),
        (compare, "[rows.erm]\n[rows.ERM]\nmethod = 'erm'", "differ only in letter case"),
        (compare, "[rows.erm]\nkeep_rate = 0.5\n[columns.motif]", "erm on motif: keep_rate is no"),
        (compare, "[rows.erm]\n[columns.motif]\n[cells.motif.irm]", "unknown row in cells 'irm'"),
    ],
)
def test_a_bad_file_is_refused(capsys, command, text, message):
    assert_refused(capsys, run(command, text), message)
    assert not Path("runs").exists()


def test_the_documented_table_in_parts(capsys):
    pytest.importorskip("matplotlib", reason="needs the extra `plots`")
    flags = ["--seeds", "0", "--num-layers", "1"]
    assert run(compare, TABLE, *flags, "--methods", "erm", "--datasets", "Motif by size") == 0
    assert list(cells("runs/comparison")) == [("Motif by size", "erm")]
    assert run(compare, TABLE, *flags) == 0
    columns, rows = ("Motif by size", "cfp-motif:FIIF"), ("erm", "erm, averaged")
    assert list(cells("runs/comparison")) == [(column, row) for column in columns for row in rows]
    chosen = [
        [options(f"runs/comparison/{cell}")[n] for n in ("epochs", "average_epochs", "pooling")]
        for cell in (
            "motif-by-size/erm",
            "motif-by-size/erm-averaged",
            "cfp-motif-fiif/erm-averaged",
        )
    ]
    assert chosen == [[1, 0, "mean"], [1, 2, "max"], [2, 2, "mean"]]
    assert compare.main(["runs/comparison", "--out", "again"]) == 0
    assert cells("again") == cells("runs/comparison")
    capsys.readouterr()
    assert_refused(capsys, run(compare, TABLE), "num_layers = 1, which is no longer given")


def test_files_stand_beside_benchmarks_and_each_takes_its_options():
    pytest.importorskip("matplotlib", reason="needs the extra `plots`")
    torch.save(random_graphs(3, sizes=[4] * 30), "own.pt")
    flags = "--methods erm --datasets motif --data own.pt --split random --num-graphs 55 --out t"
    assert run(compare, "epochs = 1\nhidden_channels = 4", *flags.split()) == 0
    assert list(cells("t")) == [("motif", "erm"), ("own", "erm")]
    assert (options("t/motif/erm")["split"], options("t/own/erm")["split"]) == (None, "random")


def test_a_domain_in_a_datasets_name_outweighs_the_flag():
    flags = {"methods": ["erm"], "datasets": ["motif:basis", "motif"], "domain": "size"}
    assert list(planned_cells({}, flags, Path())) == [Path("motif/erm"), Path("motif-size/erm")]
