"""The chemist's walk-through, as the page has it, but with short runs."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from moefast.cli.main import main
from tests.molecules import GROUPS, RINGS, TINY, write_table

PAGE = Path(__file__).parents[1] / "docs/screening.md"


def molecules(*lengths):
    smiles = [group + "C" * n + ring for n in lengths for ring in RINGS for group in GROUPS]
    return [(text, int("N" in text)) for text in smiles]


def test_every_step_runs_and_the_shortlist_has_nothing_novel(tmp_path, monkeypatch):
    pytest.importorskip("rdkit", reason="needs the extra `chem`")
    pytest.importorskip("matplotlib", reason="needs the extra `plots`")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("moefast.models.baselines.forest.MOST_TREES", 10)
    odd = ["N" + "C" * 40, "C1CC"]
    write_table(Path("assay.csv"), molecules(0, 2), ["smiles", "active"])
    write_table(Path("library.csv"), [row[:1] for row in molecules(1)] + [*zip(odd)], ["smiles"])
    write_table(Path("measured.csv"), molecules(1), ["smiles", "active"])
    for language, code in re.findall(r"```(sh|py)\n(.*?)```", PAGE.read_text("utf-8"), re.S):
        if language == "py":
            exec(code, {})
            continue
        for _, *arguments in map(shlex.split, code.splitlines()):
            short = TINY if arguments[0] == "train" and "forest" not in arguments else []
            assert main([*arguments, *short]) == 0, arguments
    shortlist = pd.read_csv("shortlist.csv")
    assert len(shortlist) == 20
    assert not shortlist.smiles.isin(odd).any()
    assert pd.read_csv("predictions.csv").novel.iloc[-2] == 1
    assert Path("runs/round-2/calibration.safetensors").exists()
