"""Novelty, uncertainty, calibration, intervals and embeddings."""

import io
import math
import shutil
from pathlib import Path

import pytest
import torch
from torch_geometric.data import Batch, Data

import moefast
from moefast import predict
from moefast.common.storage import write_tensors
from moefast.data import load_dataset
from moefast.data.benchmarks import good
from moefast.data.benchmarks.at_hand import without_fetching
from moefast.runs import calibration
from moefast.runs.calibration import Calibration
from tests import released
from tests.molecules import ROWS, write_table
from tests.runs.test_own_graphs import predicted
from tests.runs.test_run import assert_refused
from tests.training.test_methods import easy_graphs, easy_network

QUICK = {"split": "random", "epochs": 1, "hidden_channels": 8, "num_layers": 1}
STORED = Path(__file__).parents[1] / "stored/v1"
EDGES = torch.tensor([[0, 1], [1, 0]])


def points(count, shift=0.0):
    """Graphs whose amount is their first feature, with noise where the second is positive."""
    x = torch.randn(count, 2) + shift
    y = 100 + 10 * (x[:, 0] + (x[:, 1] > 0) * torch.randn(count))
    return [Data(row.expand(2, 2), EDGES, y=amount) for row, amount in zip(x, y, strict=True)], y


def files(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


@pytest.fixture(scope="module")
def amounts(tmp_path_factory):
    torch.manual_seed(0)
    options = QUICK | {"split": ["train", "val"] * 400, "epochs": 8, "lr": 0.02, "dropout": 0.0}
    out = tmp_path_factory.mktemp("amounts")
    return moefast.fit(points(800)[0], method="erm", seeds=[0, 1], out=out, **options).folder


def test_amounts_are_covered_ranked_and_flagged(amounts):
    run, (graphs, y) = moefast.load_run(amounts), points(1000)
    for coverage in (0.5, None):
        found = run.predict(graphs, coverage=coverage)
        lower, upper = found.intervals.T
        covered = ((lower <= y) & (y <= upper)).double().mean()
        assert covered == pytest.approx(coverage or 0.9, abs=0.06)
    errors = (torch.tensor(found.labels) - y).abs()[found.uncertainty.argsort()]
    assert 1.5 * errors[:500].mean() < errors[500:].mean()
    assert found.novel.double().mean() == pytest.approx(0.05, abs=0.03)
    far = run.predict(points(20, shift=8)[0])
    assert far.novel.all()
    assert far.intervals.diff().min() > found.intervals.diff().median()
    alone = run.predict(graphs[7:8])
    torch.testing.assert_close(alone.intervals.float(), found.intervals[7:8].float())


def test_the_stored_calibration_is_that_of_the_present_models(amounts, tmp_path):
    folder, graphs = shutil.copytree(amounts, tmp_path / "run"), points(5)[0]

    def intervals():
        run = moefast.load_run(folder)
        both = run.predict(graphs).intervals
        run.models = {1: run.models[1]}
        return both, run.predict(graphs).intervals

    stored = intervals()
    write_tensors(folder / calibration.FILE, {}, calibration.KIND, calibration.VERSION + 1)
    with pytest.raises(ValueError, match="upgrade moefast; without this file"):
        intervals()
    (folder / calibration.FILE).unlink()
    before = files(folder)
    torch.testing.assert_close(intervals(), stored)
    assert files(folder) == before


def test_a_run_without_its_data_keeps_its_intervals(amounts, tmp_path):
    folder, (graphs, y) = shutil.copytree(amounts, tmp_path / "run"), points(500)
    (folder / "graphs.safetensors").unlink()
    with pytest.warns(UserWarning, match="without the training data there is no novelty"):
        found = (run := moefast.load_run(folder)).predict(graphs)
    assert found.novelty.isnan().all()
    assert found.novel.all()
    lower, upper = found.intervals.T
    assert ((lower <= y) & (y <= upper)).double().mean() == pytest.approx(0.9, abs=0.06)
    first, second = (model(Batch.from_data_list(graphs)).logits for model in run.models.values())
    spread = (first - second).abs()[:, 0] / 2 * run._trained.scorer.scale[0]
    torch.testing.assert_close(found.uncertainty.float(), spread, atol=1e-4, rtol=1e-4)


def test_an_interval_takes_the_conformal_rank():
    errors = torch.arange(1.0, 20).double()[:, None].repeat(1, 2)
    errors[8:, 1] = math.nan
    fitted = Calibration.of_amounts(errors, torch.ones_like(errors))
    with pytest.warns(UserWarning, match="'b' has no intervals: .* needs 9 labels in val"):
        margins = fitted.margins(torch.tensor([[1.0, 1], [3, 3]]).double(), 0.9, ["a", "b"])
    assert margins[:, 0].tolist() == [18, 36]
    assert margins[:, 1].isnan().all()


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_a_temperature_undoes_overconfidence(task):
    logits = 1.5 * torch.randn(4000, 3).double()
    squash = torch.sigmoid if task == "multilabel" else lambda x: x.softmax(1)
    true, said = squash(logits), squash(3 * logits)
    y = true.bernoulli() if task == "multilabel" else true.multinomial(1)[:, 0]
    fitted = Calibration.of_probabilities(said, y, task)
    torch.testing.assert_close(fitted.probabilities(said, task), true, atol=0.03, rtol=0)


def test_a_small_val_without_errors_gives_no_certainty():
    said = torch.tensor([[0.3, 0.7]] * 5).double()
    fitted = Calibration.of_probabilities(said, torch.ones(5), "classification")
    assert 0.7 < fitted.probabilities(said, "classification")[0, 1] < 0.85


@pytest.mark.parametrize(
    ("method", "make"),
    [("causal-moe", easy_graphs), ("gsat", easy_graphs), ("graphmetro", easy_network)],
)
def test_methods_give_it_all(tmp_path, method, make):
    run = moefast.fit(data := make(), method=method, seeds=[0, 1], out=tmp_path, **QUICK)
    found = run.predict(data, embeddings=True)
    assert (found.uncertainty > 0).all()
    assert not found.novel[run.splits["train"]].any()
    assert found.calibrated.argmax(1).tolist() == found.labels
    batch = data if isinstance(data, Data) else Batch.from_data_list(data)
    vectors = [model.embedding_of(model(batch)) for model in run.models.values()]
    torch.testing.assert_close(found.embeddings, torch.cat(vectors, 1), atol=1e-4, rtol=1e-4)
    assert run.predict(data).embeddings is None


def test_the_table_of_a_forest_with_two_targets(tmp_path, capsys, monkeypatch):
    pytest.importorskip("rdkit", reason="needs the extra `chem`")
    monkeypatch.setattr("moefast.models.baselines.forest.MOST_TREES", 10)
    rows = [(smiles, label, int("Cl" in smiles)) for _, smiles, label in ROWS]
    table = write_table(tmp_path / "a.csv", rows, ("smiles", "n", "cl"))
    run = moefast.fit(table, method="forest", split="random", out=tmp_path / "run")
    smiles = [rows[run.splits["train"][0]][0], "C" * 40, "C1CC"]
    new = write_table(tmp_path / "new.csv", [(s, "mine") for s in smiles], ("smiles", "novelty"))
    known, alkane, broken = predicted(run.folder, new)
    assert list(known)[-7:] == [
        *("calibrated_n", "calibrated_cl", "uncertainty_n", "uncertainty_cl"),
        *("moefast_novelty", "novel", "error"),
    ]
    assert [row["novel"] for row in (known, alkane, broken)] == ["0", "1", ""]
    assert (known["novelty"], broken["uncertainty_n"]) == ("mine", "")
    assert "1 of 2 rows are unlike the training data" in capsys.readouterr().err

    monkeypatch.setattr("moefast.cli.predict.ROWS_AT_ONCE", 2)
    assert predict.main([str(run.folder), str(new), "--embeddings"]) == 0
    lines = [line.split(",") for line in capsys.readouterr().out.splitlines()]
    first, vectors = lines[0].index("embedding_0"), run.predict(smiles[:2], embeddings=True)
    assert list(map(float, lines[2][first:-1])) == pytest.approx(vectors.embeddings[1].tolist())
    assert lines[3][first:-1] == [""] * vectors.embeddings.size(1)
    refused = predict.main([str(run.folder), str(new), "--coverage", "0.9"])
    assert_refused(capsys, refused, "coverage is for the intervals of amounts")

    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    write_table(new, [("CCO", "éthanol")], ("smiles", "name"))
    assert_refused(capsys, predict.main([str(run.folder), str(new)]), "set PYTHONUTF8=1")


def test_a_coverage_in_percent_is_refused(amounts):
    with pytest.raises(ValueError, match="between 0 and 1"):
        moefast.load_run(amounts).predict(points(1)[0], coverage=95)


@pytest.mark.parametrize("name", ["run", "node-run", "lirs-run"])
def test_a_released_run_gets_them_too_and_is_not_written_to(name):
    batch, before = released.graphs(), files(STORED / name)
    x = torch.ones(batch.num_nodes, 1) if name == "run" else batch.x
    data = batch.to_data_list() if name == "lirs-run" else Data(x, batch.edge_index)
    found = moefast.load_run(STORED / name).predict(data)
    for values in (found.novelty, found.uncertainty, found.calibrated):
        assert values.isfinite().all()
    assert files(STORED / name) == before


def test_a_benchmark_is_not_fetched_for_a_prediction(monkeypatch):
    monkeypatch.setattr(good, "download_splits", None)
    with without_fetching(), pytest.raises(FileNotFoundError, match="not in the cache"):
        load_dataset("twitter")
