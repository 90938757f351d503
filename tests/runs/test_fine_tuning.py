"""--init, and --resume with more epochs."""

import shutil

import pytest
import torch

from moefast import fit, load_run
from moefast.models import METHODS
from moefast.runs.checkpoints import SeedFolder
from moefast.train import main
from moefast.training.loop import Trainer
from tests.helpers import random_graphs
from tests.molecules import ROWS
from tests.runs.test_run import TINY, assert_same_run, train
from tests.test_released import STORED
from tests.training.test_methods import easy_graphs, easy_network, history

SMALL = {"hidden_channels": 6, "num_layers": 2, "epochs": 1, "split": "random"}
FROZEN = {"lr": 0.0, "refresh_batches": 0, "epochs": 1, "split": "random"}
CASES = [(name, m.levels[0]) for name, m in METHODS.items() if m.descends]


def weights(run, seed=0):
    return dict(run.models[seed].named_parameters())


@pytest.fixture
def started(monkeypatch):
    """The state that each seed's training starts from."""
    states, run = [], Trainer.run

    def noted(trainer, *arguments, **keywords):
        states.append({name: value.clone() for name, value in trainer.model.state_dict().items()})
        run(trainer, *arguments, **keywords)

    monkeypatch.setattr(Trainer, "run", noted)
    return states


@pytest.mark.parametrize(("method", "level"), CASES)
def test_every_method_keeps_all_but_its_head_and_goes_on(tmp_path, started, method, level):
    data = easy_network() if level == "node" else easy_graphs(30)
    first = fit(data, method=method, environment="site", out=tmp_path / "a", **SMALL)
    y = torch.arange(90 if level == "node" else 30) % 5
    options = {"init": first, "epochs": 1, "split": "random", "environment": "site"}
    second = fit(data, y, out=tmp_path / "b", **options)
    assert second.predict(data).probabilities.size(1) == 5
    old, new = first.models[0].state_dict(), started[-1]
    assert old.keys() == new.keys()
    drawn = {name for name in old if not torch.equal(old[name], new[name])}
    heads = {name for name in old if old[name].shape != new[name].shape}
    of_environments = ("discriminator", "environment_head", "edits")
    assert heads
    assert heads == {name for name in drawn if not name.startswith(of_environments)}

    before = history(second.folder)
    fit(data, y, out=second.folder, resume=True, **options | {"epochs": 2})
    after = history(second.folder)
    assert after[: len(before)] == before
    assert len(after) == len(before) + 1 + getattr(second.models[0].config, "gate_epochs", 0)


def test_the_head_stays_only_for_the_same_labels(tmp_path, started):
    graphs = easy_graphs(30)
    first = fit(graphs, method="erm", out=tmp_path / "a", seeds=[0, 1], **SMALL)
    same = fit(graphs, init=first.folder, out=tmp_path / "b", seeds=[1, 2], **FROZEN)
    torch.testing.assert_close(weights(same, 1), weights(first, 1), rtol=0, atol=0)
    torch.testing.assert_close(weights(same, 2), weights(first, 0), rtol=0, atol=0)
    words = [["x", "y", "z"][graph.y] for graph in graphs]
    other = fit(graphs, words, init=first.folder, out=tmp_path / "c", seeds=[1], **FROZEN)
    changed = [n for n, w in weights(other, 1).items() if not torch.equal(w, weights(first, 1)[n])]
    assert changed == ["head.weight", "head.bias"]


@pytest.mark.parametrize("method", ["causal-moe", "graphmetro"])
def test_categories_keep_their_meaning_among_others(tmp_path, started, method):
    def graphs_of(values):
        graphs = random_graphs((len(values), 2), (len(values),), sizes=[6] * 20)
        for graph in graphs:
            graph.x[:, 0], graph.edge_attr = values[graph.x[:, 0]], values[graph.edge_attr]
        return graphs

    plain = {"balance": False, "metric": "accuracy"}  # or each would correct for its own prior
    old, new = (graphs_of(torch.tensor(values)) for values in ([1, 5, 7], [0, 2, 5, 7]))
    first = fit(old, method=method, out=tmp_path / "a", **SMALL, **plain)
    second = fit(new, init=first, out=tmp_path / "b", **FROZEN, **plain)
    second.models[0].load_state_dict(started[-1])
    shared = graphs_of(torch.tensor([5, 7]))
    if method == "graphmetro":  # whose gate also reads the categories' numbers
        for run in (first, second):
            run.models[0].summary = None
    torch.testing.assert_close(*(run.predict(shared).probabilities for run in (first, second)))


def test_molecules_from_classes_to_amounts_with_other_inputs(tmp_path, started):
    pytest.importorskip("rdkit")
    _, smiles, labels = zip(*ROWS, strict=True)
    first = fit(smiles, labels, out=tmp_path / "a", metric="accuracy", balance=True, **SMALL)
    amounts = [len(text) + 0.5 for text in smiles]
    options = FROZEN | {"molecule_features": "fingerprint", "data_seed": 1}
    with pytest.warns(UserWarning, match=r"was trained on \d of the 4 molecules in test"):
        fit(smiles, amounts, init=first, out=tmp_path / "b", **options)
    name = "graph_encoder.mlp.first.weight"
    assert torch.equal(started[-1][name], weights(first)[name][..., -2048:])
    with pytest.raises(ValueError, match="it reads molecule features, and gsat does not"):
        fit(smiles, labels, init=first, method="gsat", out=tmp_path / "c")


def test_an_old_run_can_be_started_from_and_may_then_go(tmp_path, capsys):
    source, out = shutil.copytree(STORED / "run", tmp_path / "old"), str(tmp_path / "new")
    flags = ["--dataset", "motif", "--num-graphs", "55", "--epochs", "1", "--lr", "0"]
    assert main([*flags, "--init", str(source), "--out", out]) == 0
    assert "with its head" in capsys.readouterr().out
    old = load_run(source)
    torch.testing.assert_close(weights(load_run(out)), weights(old, min(old.models)))
    shutil.rmtree(source)
    assert main(["--resume", "--out", out, "--epochs", "2"]) == 0
    assert main(["--resume", "--out", out, "--seeds", "1"]) == 2
    assert "which is gone" in capsys.readouterr().err


def test_what_does_not_fit_is_refused(tmp_path):
    graphs, out = easy_graphs(30), tmp_path / "new"
    first = fit(graphs, method="erm", out=tmp_path / "a", **SMALL)
    for data, options, cause in [
        (graphs, {"hidden_channels": 8}, "no place for .* --hidden-channels 6"),
        (graphs, {"num_layers": 1}, "--num-layers 2"),
        (graphs, {"method": "causal-moe"}, "--method erm"),
        (graphs, {"method": "forest", "features": "site"}, "no weights"),
        (graphs, {"init": tmp_path / "typo"}, "no run folder"),
        (random_graphs(5, sizes=[4] * 20), {}, "nodes had 4 float .* have 5 float"),
        (random_graphs(4, 2, sizes=[4] * 20), {}, "edges had 0 float"),
        (easy_network(), {}, "trained on graphs, and the data has nodes"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=cause):
            fit(data, out=out, split="random", **{"init": first} | options)
        assert not out.exists()
    run = fit(graphs, init=first, method="dann", environment="site", out=out, **FROZEN)
    assert torch.equal(weights(run)["head.weight"], weights(first)["head.weight"])


def test_a_longer_run_ends_as_one_that_was_started_so(tmp_path, capsys):
    flags = "--gate-epochs", "0", "--average-epochs", "1", "--seeds", "0", "1"
    assert train(tmp_path / "whole", *flags, "--epochs", "4") == 0
    assert train(tmp_path / "parts", *flags) == 0
    (tmp_path / "parts/model.pt2").touch()
    assert main(["--resume", "--out", str(tmp_path / "parts"), "--epochs", "4"]) == 0
    assert "export again" in capsys.readouterr().err
    assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_the_closing_stage_comes_again_even_after_a_kill(tmp_path, monkeypatch):
    assert train(tmp_path) == 0
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_run_epoch", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert train(tmp_path, "--resume", "--epochs", "3") == 130
    with pytest.warns(UserWarning, match="not finished"):
        load_run(tmp_path)
    for _ in range(2):
        assert main(["--resume", "--out", str(tmp_path)]) == 0
        stages = [record["stage"] for record in history(tmp_path)]
        assert stages == ["warm-up", "", "gate only", "", "gate only"]


@pytest.mark.parametrize("method", ["lirs", "gala"])
def test_first_stages_are_not_repeated(tmp_path, method):
    options = {"method": method, "out": tmp_path, **SMALL}
    fit(graphs := easy_graphs(30), **options)
    before = [record["stage"] for record in history(tmp_path)]
    fit(graphs, resume=True, **options | {"epochs": 8})
    assert [record["stage"] for record in history(tmp_path)] == before + [""] * 7


def test_more_epochs_overrule_an_early_stop(tmp_path):
    options = {"method": "erm", "out": tmp_path, "hidden_channels": 4, **FROZEN, "epochs": 50}
    fit(graphs := easy_graphs(30), stop_after=1, **options)
    done = len(history(tmp_path))
    assert done < 12
    fit(graphs, resume=True, **options | {"epochs": done + 3})
    assert len(history(tmp_path)) == done + 3


def test_a_run_that_cannot_go_on_is_left_as_it_is(tmp_path, capsys):
    assert train(tmp_path) == 0
    files = {path: path.read_bytes() for path in tmp_path.glob("*.json")}
    assert train(tmp_path, "--resume", "--epochs", "1") == 2
    assert "has trained 3" in capsys.readouterr().err
    assert train(tmp_path, "--resume", "--epochs", "4", "--lr", "0.5") == 2
    SeedFolder(tmp_path, 0).checkpoint("latest").unlink()
    assert main([*TINY, "--out", str(tmp_path), "--resume", "--epochs", "4"]) == 2
    assert "--init" in capsys.readouterr().err
    assert files == {path: path.read_bytes() for path in tmp_path.glob("*.json")}
