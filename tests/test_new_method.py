"""The researcher's walk-through, as it is written."""

import csv
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import moefast
from moefast.cli.main import main

PAGE = (Path(__file__).parents[1] / "docs/new-method.md").read_text("utf-8")


@pytest.mark.usefixtures("registries")
def test_the_walk_through(tmp_path, monkeypatch, capsys, request):
    for module in ("matplotlib", "optuna", "tensorboard"):
        pytest.importorskip(module, reason=f"needs {module}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    request.addfinalizer(lambda: sys.modules.pop("lab", None))
    for language, text in re.findall(r"```(\w+)\n(.*?)```", PAGE, re.S):
        if language != "sh":
            Path(text.split()[1]).write_text(text, "utf-8")
            continue
        for program, *arguments in map(shlex.split, text.splitlines()):
            if program == "python":
                runpy.run_path(*arguments)
            else:
                assert main(arguments) == 0, capsys.readouterr().err

    printed = capsys.readouterr().out
    assert "epoch 4/4" in printed
    assert "Best: --logit-decay " in printed
    assert list(Path("runs/first/tensorboard/seed-0").iterdir())
    assert moefast.load_run("runs/first").models[0].config.logit_decay == 0.1
    assert float(re.search("chosen decay: (.*)", printed)[1]) != 0.01
    rows = csv.DictReader(Path("runs/table/table.csv").read_text("utf-8-sig").splitlines())
    assert {(row["method"], row["data"], row["split"], row["seeds"]) for row in rows} == {
        (method, data, split, "2")
        for method in ("erm", "decoupling")
        for data in ("rings", "motif-size")
        for split in ("id_test", "test")
    }
