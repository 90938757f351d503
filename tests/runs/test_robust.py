"""The recipe `robust`, and the stored comparison that sets it beside its controls."""

from pathlib import Path

import pytest

import moefast
from moefast.cli import compare, train
from moefast.runs.config import RunConfig

CONFIG = Path(__file__).parents[2] / "benchmarks" / "accuracy.toml"
SHARED = (
    *("num_graphs", "seeds", "hidden_channels", "num_layers", "dropout", "pooling"),
    *("epochs", "batch_size", "lr", "schedule", "average_epochs", "refresh_batches"),
)


def test_the_stored_controls_train_as_the_mixture_does(monkeypatch, tmp_path):
    planned = {}

    def stop(cells, *_):
        planned.update({(cell.column, cell.row): cell.options for cell in cells.values()})
        raise StopIteration

    monkeypatch.setattr(compare, "train_grid", stop)
    with pytest.raises(StopIteration):
        compare.main(["--config", str(CONFIG), "--out", str(tmp_path)])
    cells = {key: RunConfig.from_options(options).options() for key, options in planned.items()}
    assert len(cells) == 7 * 4
    for (column, row), control in cells.items():
        if row in ("erm", "ensemble"):
            mixture = cells[column, "robust"]
            assert {k: control[k] for k in SHARED} == {k: mixture[k] for k in SHARED}
            assert (control["backbone"] == "gin-normalised") == mixture["normalise_sums"]
            assert control.get("num_experts", 4) == mixture["num_experts"]


def test_the_recipe_trains_and_loads_again(tmp_path):
    flags = "--dataset motif --domain size --recipe robust --num-graphs 60 --epochs 2 --out"
    train.main([*flags.split(), str(tmp_path)])
    (model,) = moefast.load_run(tmp_path).models.values()
    assert (model.config.pooling, model.experts.normalise_sums) == ("max", True)
