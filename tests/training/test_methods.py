"""Every method on the shared loop."""

import json
import os
from dataclasses import fields

import pytest
import torch
from torch_geometric.data import Data

import moefast
from moefast.data.benchmarks.datasets import DATASETS
from moefast.models import METHODS, UnfitMethod
from moefast.runs.config import RunConfig, option_names
from moefast.train import main
from tests.helpers import random_graphs
from tests.runs.test_run import assert_refused, assert_same_run

CASES = [
    (name, level)
    for name, method in METHODS.items()
    for level in method.levels
    if name not in ("causal-moe", "forest")
]
MOTIF = ["--dataset", "motif", "--num-graphs", "55", "--hidden-channels", "6", "--batch-size", "16"]


def easy_network(nodes=90):
    """Features and neighbours both give the class away."""
    y, ends = torch.arange(nodes) % 3, torch.randint(nodes // 3, (2, 2 * nodes))
    x = torch.randn(nodes, 4) + 3 * torch.eye(4)[y]
    return Data(x, 3 * ends + torch.randint(3, (2 * nodes,)), y=y, site=torch.arange(nodes) % 2)


def easy_graphs(count=60):
    graphs = random_graphs(4, sizes=[5] * count)
    for position, graph in enumerate(graphs):
        graph.x[:, graph.y] += 4
        graph.site = position % 2
    return graphs


def history(folder):
    return json.loads((folder / "seed-0/history.json").read_text())["epochs"]


@pytest.mark.parametrize(("method", "level"), CASES)
def test_it_learns_and_predicts(tmp_path, method, level):
    data = easy_network() if level == "node" else easy_graphs()
    options = {"hidden_channels": 12, "num_layers": 2, "dropout": 0.0, "lr": 0.02, "batch_size": 16}
    options |= {"epochs": 12, "passes": 1} if level == "node" else {"epochs": 5}
    options |= {"penalty_weight": 0.1} if "penalty_weight" in option_names(method) else {}
    options |= {"classifier_lr": 0.02} if method == "graphmetro" else {}
    run = moefast.fit(
        data, method=method, split="random", environment="site", out=tmp_path, **options
    )
    y = data.y if level == "node" else torch.cat([graph.y for graph in data])
    predictions = moefast.load_run(tmp_path).predict(data)
    assert (torch.tensor(predictions.labels) == y).float().mean() > 0.75
    assert predictions.gate.shape == (len(y), len(run.experts))


@pytest.mark.parametrize("method", [m for m, level in CASES if level == "graph"])
@pytest.mark.parametrize("channels", [((5, 3), (2, 2)), (3, 2)], ids=["categories", "floats"])
def test_edge_features_tiny_graphs_and_a_last_batch_of_one(tmp_path, method, channels):
    graphs = random_graphs(*channels, sizes=[1, 2, 6, 1, 1] * 4 + [1])
    task = (
        "regression"
        if "regression" in METHODS[method].tasks and channels[1] == 2
        else "classification"
    )
    options = {"hidden_channels": 4, "epochs": 2, "batch_size": 4, "drop_last": False, "task": task}
    options |= {"feature_adversary": 1.0} if method == "leci" else {}
    run = moefast.fit(
        graphs, method=method, split="random", environment="env_id", out=tmp_path, **options
    )
    assert not run.predict(graphs).errors


@pytest.mark.parametrize("method", ["graphmetro", "gala", "aia", "lirs"])
def test_a_run_killed_in_any_stage_resumes_to_the_same_bits(tmp_path, monkeypatch, method):
    flags = [*MOTIF, "--method", method, "--epochs", "2", "--num-layers", "2", "--resume", "--out"]
    assert main([*flags, str(tmp_path / "whole")]) == 0
    replace = os.replace

    def interrupt_after_each_epoch(source, target):
        replace(source, target)
        if str(target).endswith("latest.safetensors"):
            raise KeyboardInterrupt

    monkeypatch.setattr("pathlib.Path.replace", interrupt_after_each_epoch)
    statuses = [
        main([*flags, str(tmp_path / "killed")])
        for _ in range(len(history(tmp_path / "whole")) + 1)
    ]
    assert statuses[-2:] == [130, 0]
    assert_same_run(tmp_path / "killed", tmp_path / "whole")


def test_schedules_burn_in_and_stopping(tmp_path):
    def run(name, flags):
        assert (
            main(
                [
                    *MOTIF,
                    "--method",
                    "erm",
                    "--epochs",
                    "4",
                    "--out",
                    str(tmp_path / name),
                    *flags.split(),
                ]
            )
            == 0
        )
        return history(tmp_path / name)

    assert [e["lr"] for e in run("step", "--lr 0.1 --burn-in 0.75")] == [0.1, 0.1, 0.1, 0.01]
    assert moefast.load_run(tmp_path / "step").scores[0]["epoch"] == 4
    assert [e["lr"] for e in run("cosine", "--schedule cosine --lr 0.1")] == pytest.approx(
        [0.1, 0.0854, 0.05, 0.0146], abs=1e-4
    )
    assert len(run("stalled", "--lr 0 --refresh-batches 0 --epochs 60 --stop-after 2")) < 60


def test_the_classifier_has_its_own_rate_and_waits_for_the_gate(tmp_path):
    def classifier(name, flags):
        assert (
            main(
                [
                    *MOTIF,
                    "--method",
                    "graphmetro",
                    "--epochs",
                    "1",
                    "--out",
                    str(tmp_path / name),
                    *flags.split(),
                ]
            )
            == 0
        )
        return moefast.load_run(tmp_path / name).models[0]

    still, frozen = classifier("a", "--lr 0"), classifier("b", "--classifier-lr 0 --gate-warm-up 1")
    assert torch.equal(still.classifier.weight, frozen.classifier.weight)
    assert not torch.equal(still.gate_head.weight, frozen.gate_head.weight)
    assert [(e["stage"], e["loss"]["task"] > 0) for e in history(tmp_path / "b")] == [
        ("gate only", False),
        ("", True),
    ]
    assert "noisy_node_feat" not in still.expert_names  # Motif's features are constant


@pytest.mark.parametrize("method", METHODS)
def test_presets_name_real_options_and_data(method):
    words = {
        "own",
        "graph",
        "node",
        "released",
        "authors",
        "robust",
        "PIIF",
        *DATASETS,
        *(d for e in DATASETS.values() for d in e.domains),
    }
    for key, row in vars(METHODS[method]).get("presets", {}).items():
        assert words.issuperset(key.split())
        assert row.keys() <= set(option_names(method))
    for name, entry in DATASETS.items():
        for domain in entry.domains:
            if ("node" if entry.inputs == "nodes" else "graph") in METHODS[method].levels:
                assert RunConfig.from_options({"dataset": name, "domain": domain, "method": method})


def test_methods_that_share_a_flag_agree_on_its_type():
    types = {}
    for field in (field for method in METHODS.values() for field in fields(method.Config)):
        assert types.setdefault(field.name, field.type) is field.type


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--dataset webkb --method causal-moe",
            "does not fit node tasks; choose from graphmetro, erm,",
        ),
        (
            "--dataset motif --method eerm",
            "does not fit graph tasks; choose from causal-moe, graphmetro",
        ),
        ("--dataset motif --method erm --clusters 3", "no option of erm, but of gala, lirs, uil"),
        (
            "--dataset motif --num-graphs 55 --method graphmetro --transforms edge_feat_shift",
            "would change nothing",
        ),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, capsys, flags, message):
    assert_refused(capsys, main([*flags.split(), "--out", str(tmp_path / "run")]), message)


@pytest.mark.parametrize("method", ["irm", "vrex", "groupdro", "dann", "coral", "leci"])
def test_missing_environments_are_refused_with_the_remedy(tmp_path, method):
    with pytest.raises(UnfitMethod, match=r"needs environment labels.*--environment"):
        moefast.fit(easy_graphs(20), method=method, split="random", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
