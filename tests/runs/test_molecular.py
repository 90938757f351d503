"""Inputs for whole graphs, and the defaults for users' own molecules."""

import json
from dataclasses import replace
from operator import itemgetter

import pytest
import torch

import moefast
from moefast import train
from moefast.analysis.shifts import environment_scores
from moefast.data.config import DataConfig
from moefast.data.formats import descriptors
from moefast.models.baselines import forest
from moefast.models.graph_encoder import GraphEncoder
from moefast.runs.config import RunConfig
from moefast.runs.folder import open_dataset
from moefast.runs.runner import Runner
from moefast.runs.search import Search
from moefast.transforms import IDENTITY
from tests.molecules import ROWS, write_table
from tests.runs.test_run import assert_refused

pytest.importorskip("rdkit", reason="needs the extra `chem`")


@pytest.fixture
def table(tmp_path):
    """The amount follows from the dose alone."""
    rows = [
        (smiles, 1e-6 * (i * 7 % 11), i * 7 % 11 + 0.5) for i, (_, smiles, _) in enumerate(ROWS)
    ]
    return write_table(tmp_path / "a.csv", rows, ("smiles", "dose", "label"))


def test_the_columns_that_stored_models_read_stay_in_place():
    table = descriptors.describe(["CCO", "", "[He]", "*[Pt]"], "both")
    assert table.shape == (4, 110 + 2048)
    assert table.isfinite().all()
    assert not table[1].any()
    ethanol = table[0]
    assert ethanol[[0, 6, 7, 22, 23]].tolist() == pytest.approx([46.07, 3, 9, 20.23, 0], abs=0.01)
    assert (ethanol[110:].nonzero().flatten()).tolist() == [80, 222, 294, 807, 1057, 1410]


def test_columns_are_standardised_but_for_counts_and_constants():
    encoder = GraphEncoder(1, 4, 2, 0.0)
    encoder.standardise_by(torch.tensor([[1e-6, 0, 0, 0.1], [5e-6, 1, 8, 0.1]]))
    assert encoder.gain.tolist() == pytest.approx([5e5, 1, 0.25, 0])


@pytest.mark.parametrize("method", ["causal-moe", "erm", "ensemble", "forest"])
def test_a_column_of_the_table_is_learned_and_read_again(table, tmp_path, method, monkeypatch):
    monkeypatch.setattr(forest, "MOST_TREES", 10)
    options = {"method": method, "split": "random", "features": "Dose", "out": tmp_path / "run"}
    if method != "forest":
        options |= {"hidden_channels": 16, "num_layers": 1, "epochs": 3, "lr": 0.02, "passes": 5}
        options |= {"batch_size": 16, "molecule_features": "none", "average_epochs": 0}
    moefast.fit(table, **options)
    run, rows = moefast.load_run(tmp_path / "run"), [(0, ROWS[0][1]), (1e-5, ROWS[0][1]), ("", "C")]
    with pytest.warns(UserWarning, match="the feature 'dose' is blank"):
        low, high, blank = run.predict(write_table(table, rows, ("dose", "smiles"))).labels
    assert high - low > 3
    assert blank is None
    with pytest.raises(ValueError, match="dose"):
        run.predict(["CCO"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--features label --target label", "cannot be both a target and in --features"),
        ("--features smiles", "--features takes columns of numbers"),
        ("--features dose --method mixup", "mixup reads neither --features nor"),
        ("--method forest --molecule-features none --target label", "forest reads no graph"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(table, tmp_path, capsys, flags, message):
    status = train.main(["--data", str(table), "--out", str(tmp_path / "run"), *flags.split()])
    assert_refused(capsys, status, message)


def test_shifts_give_each_run_its_own_inputs(table, tmp_path):
    tiny = {"method": "erm", "target": "label", "epochs": 1, "hidden_channels": 4, "num_layers": 1}
    kinds = "none", "descriptors"
    runs = [moefast.fit(table, out=tmp_path / k, molecule_features=k, **tiny) for k in kinds]
    trained = [run._trained for run in runs]
    with pytest.warns(UserWarning, match="which no shift changes"):
        scores = environment_scores(trained, trained[0].open_dataset(), "test", 0.3, 1)
    assert [each for (each,) in scores[IDENTITY]] == pytest.approx(
        [r.scores[0]["test"] for r in runs]
    )


def test_own_molecules_get_a_schedule_in_steps_unless_another_recipe_is_named(table):
    dataset = open_dataset(DataConfig(data=str(table), target=["label"]), None)

    def options(rows, **given):
        sized = replace(dataset, splits=dataset.splits | {"train": torch.arange(rows) % 9})
        return RunConfig.from_options(given | {"data": table}, sized).options()

    schedule = itemgetter("batch_size", "epochs", "stop_after")
    assert schedule(options(400)) == (32, 66, 25)
    assert schedule(options(40_000, method="erm")) == (128, 20, 8)
    assert schedule(options(400, epochs=7)) == (32, 7, None)
    assert options(400)["recipe"] == "molecular"
    faithful = itemgetter("molecule_features", "average_epochs", "hidden_channels", "dropout")
    assert faithful(options(400, recipe="released")) == ("none", 0, 300, 0.5)


@pytest.mark.parametrize(("labels", "dropout"), [([0, 1], 0.2), ([0.5, 1.25, 3.1, -2.7], 0.0)])
def test_amounts_are_learned_without_dropout(tmp_path, labels, dropout):
    rows = [f"{'C' * n}O,{labels[n % len(labels)]}" for n in range(1, 41)]
    (path := tmp_path / "alcohols.csv").write_text("\n".join(["smiles,label", *rows]))
    dataset = open_dataset(DataConfig(data=str(path), split="random"), None)
    assert RunConfig.from_options({"data": path}, dataset).model.dropout == dropout


def test_a_study_from_before_the_recipe_goes_on_without_it(table, tmp_path):
    pytest.importorskip("optuna", reason="needs the extra `tune`")

    def recipe():
        search = Search(
            tmp_path / "s", {"data": table, "target": "label"}, Runner(torch.device("cpu"))
        )
        return search._job({}).config.model.recipe

    assert recipe() == recipe() == "molecular"
    stored = json.loads((path := tmp_path / "s/study.json").read_text())
    del stored["newer_defaults"]
    path.write_text(json.dumps(stored))
    assert recipe() == recipe() == "released"
