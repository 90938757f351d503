import json
import sys
from pathlib import Path

import pytest
import torch

import moefast
from moefast import compare, predict, train, tune
from moefast.common import registry
from tests.cli.test_config_file import cells, options
from tests.helpers import random_graphs
from tests.runs.test_run import assert_refused

MODULE = """
from __future__ import annotations
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch_geometric.nn import GraphSAGE

import moefast

Path("imported").touch()


class Mine(moefast.ERM):
    @dataclass(frozen=True)
    class Config(moefast.ERM.Config):
        decay: float = 0.01
        power: int | None = None
        norm: Literal["l1", "l2"] = "l2"

    search_space = {"norm": ["l1", "l2"], "lr": [0.01]}

    def penalty(self, seen):
        return self.config.decay * seen.logits.norm(int(self.config.norm[1]))


moefast.register_method("mine", Mine)
moefast.register_backbone("sage", GraphSAGE)
moefast.register_dataset("toy", lambda: torch.load("toy.pt", weights_only=False), split="random")
"""
TINY = "--dataset toy --backbone sage --hidden-channels 4 --epochs 1"


@pytest.fixture(autouse=True)
def lab(tmp_path, monkeypatch, registries):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("lab.py").write_text(MODULE)
    torch.save(random_graphs(3, sizes=[3, 4, 5, 6, 7] * 6), "toy.pt")
    yield
    forget()


def forget():
    sys.modules.pop("lab", None)
    Path("imported").unlink(missing_ok=True)
    for each in registry.REGISTRIES.values():
        for name in each.own():
            del each[name]


def run(command, flags):
    return command.main(flags.split())


def test_a_run_names_its_module_and_never_imports_it(capsys):
    assert run(train, f"--decay 0.5 --power 2 --method mine {TINY} --import lab --out a") == 0
    assert "backbone sage: Ran fused: " in capsys.readouterr().out
    assert options("a").items() >= {"decay": 0.5, "power": 2, "split": "random"}.items()
    stored = json.loads(Path("a/config.json").read_text())["modules"]
    assert stored == {"method": {"mine": "lab"}, "backbone": {"sage": "lab"}} | {
        "dataset": {"toy": "lab"}
    }
    forget()
    for command, flags in (
        (predict, "a toy.pt"),
        (train, "--resume --out a"),
        (train, "--config a"),
    ):
        assert_refused(capsys, run(command, flags), "pass --import lab")
    with pytest.raises(ValueError, match="needs the method mine of the module lab"):
        moefast.load_run("a")
    assert not Path("imported").exists()
    assert run(predict, "--import lab.py a toy.pt --out p.csv") == 0
    assert len(Path("p.csv").read_text().splitlines()) == 31


def test_a_run_has_a_copy_of_a_registered_dataset(capsys):
    flags = "--dataset toy --method erm --hidden-channels 4 --epochs 1 --split size"
    assert run(train, f"{flags} --import lab") == 0
    assert run(train, "--dataset toy --resume") == 0  # its split stays, and is no conflict
    forget()
    assert run(train, "--resume --out runs/toy-1 --seeds 1") == 0
    assert "<toy> is not registered, so the copy" in capsys.readouterr().out
    assert options("runs/toy-1").items() >= {"split": "size", "seeds": [0, 1]}.items()


def test_tune_searches_own_options_and_stops_when_all_are_tried(capsys):
    pytest.importorskip("optuna", reason="needs the extra `tune`")
    assert run(tune, f"--import lab --method mine {TINY} --batch-size 8 --power 1 --out s") == 0
    printed = capsys.readouterr()
    assert "decay is not searched" in printed.err
    assert "Every setting has been tried" in printed.out
    tried = sorted((o["norm"], o["lr"]) for o in map(options, Path("s").glob("trial-*")))
    assert tried == [("l1", 0.01), ("l2", 0.01)]
    sys.modules["lab"].Mine.search_space["lr"] = [0.1]
    assert run(tune, "--out s") == 2
    assert "has another search_space" in capsys.readouterr().err
    forget()
    assert_refused(capsys, run(tune, "--out s"), "pass --import lab")


def test_a_config_imports_and_its_table_is_gathered_without_the_module():
    pytest.importorskip("matplotlib", reason="needs the extra `plots`")
    Path("c.toml").write_text('import = "lab"\n[rows.erm]\n[rows.mine]\ndecay = 1')
    flags = "--datasets toy motif --num-graphs 55 --split size --hidden-channels 4 --epochs 1"
    assert run(compare, f"--config c.toml {flags} --out t") == 0
    assert list(cells("t")) == [(d, m) for d in ("toy", "motif") for m in ("erm", "mine")]
    forget()
    assert run(compare, "t --out again") == 0
    assert cells("again") == cells("t")


def test_entry_points_need_no_flag(tmp_path, monkeypatch, capsys):
    (about := tmp_path / "lab-1.dist-info").mkdir()
    (about / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[moefast.extensions]\nbroken = gone\nlab = lab\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_has_loaded", False)
    moefast.register_method("mine", earlier := type("Earlier", (moefast.ERM,), {}))
    assert run(train, f"--method mine {TINY}") == 0
    assert "the extension gone is left out (ModuleNotFoundError" in capsys.readouterr().err
    assert moefast.models.METHODS["mine"] is earlier
    assert options("runs/toy-1")["backbone"] == "sage"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("nowhere", "", "No module named 'nowhere'"),
        ("nowhere.py", "", "no such file"),
        ("lab", "x = 1\ny", "lab.py, line 2: NameError"),
        ("lab", "def (", "SyntaxError"),
        ("json", "", "json is the name of another module: rename json.py"),
        ("lab", MODULE.replace("decay:", "lr:"), "lr is an option of moefast"),
        ("lab", MODULE.replace("@dataclass(frozen=True)", ""), "needs the decorator"),
        ("lab", MODULE.replace('"mine"', '"erm"'), "'erm' is moefast's"),
        ("lab", MODULE.replace('"toy"', '"motif"'), "'motif' is moefast's"),
        ("lab", MODULE.replace("split=", "splt="), "did you mean 'split'"),
    ],
    ids=range(10),
)
def test_a_bad_module_is_refused(capsys, name, text, message):
    Path("json.py").touch()
    Path("lab.py").write_text(text)
    assert_refused(capsys, run(train, f"--import {name} --dataset motif"), message)


def test_registering_a_name_again_replaces_it():
    for weight in (1.0, 2.0):
        moefast.register_method("cell", type("Cell", (moefast.ERM,), {"weight": weight}))
        moefast.transforms.register("cell", lambda batch, _: batch)
    assert moefast.models.METHODS["cell"].weight == 2.0
