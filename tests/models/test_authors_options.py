"""The options in which the authors' runs differ from the papers' text."""

import pytest
import torch
from safetensors.torch import load_file
from torch_geometric.data import Batch

import moefast
from moefast import CausalMoE, GraphMETRO
from moefast.runs.config import RunConfig
from moefast.runs.folder import dataset_of_run
from moefast.training.loop import Trainer
from tests.helpers import random_batch, random_graphs
from tests.training.test_methods import easy_graphs

ATOMS, BONDS = (5, 3), (4, 2)


def mixture(in_channels=ATOMS, edge_channels=BONDS, **options):
    return CausalMoE(in_channels, 3, 3, 10, edge_channels=edge_channels, **options)


@pytest.mark.parametrize(("nodes", "edges", "encoders"), [(ATOMS, BONDS, 1), (4, 2, 2)])
def test_a_shared_edge_encoder_is_a_copy_in_every_layer_of_its_width(nodes, edges, encoders):
    shared, apart = mixture(nodes, edges, shared_edge_encoder=True), mixture(nodes, edges)
    state = shared.state_dict()
    assert sum(conv.edge_encoder is not None for conv in shared.experts.convs) == encoders
    for name in apart.state_dict().keys() - state.keys():
        part, _, _, rest = name.split(".", 3)
        state[name] = state[f"{part}.convs.{encoders - 1}.{rest}"]
    apart.load_state_dict(state)
    batch = random_batch(nodes, edges)
    torch.testing.assert_close(shared.eval()(batch).logits, apart.eval()(batch).logits)


@pytest.mark.parametrize("mask_messages", [True, False])
def test_the_task_reaches_the_edge_scores_only_through_masked_messages(mask_messages):
    model, batch = mixture(mask_messages=mask_messages), random_batch(ATOMS, BONDS)
    model.loss(model(batch), batch.y).task.backward()
    grad = model.masker.w2.grad
    assert (grad is not None and bool(grad.any())) == mask_messages


def test_the_gate_has_its_own_rate(tmp_path, monkeypatch):
    trainers, run = [], Trainer.run
    monkeypatch.setattr(Trainer, "run", lambda self, **_: trainers.append(self) or run(self, **_))
    options = {"hidden_channels": 4, "epochs": 1, "lr": 0.1, "gate_lr_share": 0.1}
    moefast.fit(easy_graphs(40), out=tmp_path, split="random", **options)
    rates = {group["lr"]: group["params"] for group in trainers[0].optimizer.param_groups}
    assert sorted(rates) == pytest.approx([0.01, 0.1])
    assert set(rates[min(rates)]) == set(trainers[0].model.gate.parameters())


def test_only_new_runs_of_released_on_a_benchmark_take_the_authors_settings():
    given = {"dataset": "motif", "num_graphs": 60}
    dataset = dataset_of_run(RunConfig.from_options(given).data, None)

    def settings(options, *data, **flags):
        config = RunConfig.from_options(options, *data, **flags)
        return config.model.gate_lr_share, config.model.warm_up_epochs

    assert settings(given, dataset) == settings(given | {"recipe": "released"}, dataset) == (0.1, 9)
    assert settings(given | {"preset": "small"}, dataset) == (0.1, 5)
    assert settings(given | {"recipe": "paper"}, dataset) == (1, 10)
    assert settings(given, dataset, newer_defaults=False) == (1, 10)
    stored = RunConfig.from_options(given).options()
    del stored["gate_lr_share"]  # as release 0.1 stored them
    assert settings(RunConfig.from_options(stored).options(), dataset) == (1, 10)
    for recipe in ("released", "paper"):
        options = given | {"method": "graphmetro", "recipe": recipe}
        config = RunConfig.from_options(options, dataset)
        assert config.model.clean_statistics == (recipe == "released")


def test_the_gate_can_standardise_by_the_evaluation_batch_and_keeps_no_trace():
    model, graphs = mixture(gate_statistics="batch").eval(), random_graphs(ATOMS, BONDS)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    whole, part = (model(Batch.from_data_list(each)) for each in (graphs, graphs[:3]))
    torch.testing.assert_close(whole.expert_logits[:, :3], part.expert_logits)
    assert not torch.allclose(whole.gate[:3], part.gate)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize("average_epochs", [0, 1])
def test_the_gate_s_epochs_start_from_the_best_and_end_as_the_result(
    tmp_path, monkeypatch, average_epochs
):
    graphs, kept = easy_graphs(40), {}
    options = {"hidden_channels": 4, "num_layers": 1, "num_experts": 2, "batch_size": 8}
    options |= {"split": "random", "epochs": 3, "gate_epochs": 2, "warm_up_epochs": 0}
    options |= {"finish_from_best": True, "average_epochs": average_epochs, "resume": True}

    def best_at_first(trainer, record):
        kept[record["epoch"]] = trainer.model.heads.first.weight.detach().clone()
        return {"val": (1 / record["epoch"], {})}

    def cut_short(trainer, epoch, progress, run_epoch=Trainer._run_epoch):
        if epoch == 3:
            raise KeyboardInterrupt
        return run_epoch(trainer, epoch, progress)

    monkeypatch.setattr(Trainer, "_evaluate", best_at_first)
    run = moefast.fit(graphs, out=tmp_path / "whole", **options)
    assert run.scores[0]["epoch"] == 5
    assert run.models[0].heads.first.weight.equal(kept[1])
    assert not kept[3].equal(kept[1])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Trainer, "_run_epoch", cut_short)
        moefast.fit(graphs, out=tmp_path / "cut", **options)
    moefast.fit(graphs, out=tmp_path / "cut", **options)
    files = (tmp_path / name / "seed-0/best_val.safetensors" for name in ("cut", "whole"))
    torch.testing.assert_close(*map(load_file, files), rtol=0, atol=0)


def test_graphmetro_s_experts_can_take_statistics_from_clean_graphs():
    batch, results = random_batch(4), []
    for clean in (False, True):
        torch.manual_seed(0)
        model = GraphMETRO(4, 3, hidden_channels=6, dropout=0.0, draws=1, clean_statistics=clean)
        moments = model.experts.layers[0].norm.moments
        results.append((model.training_loss(batch).total, moments.running_mean[1:].clone()))
    (loss, shifted), (same_loss, both) = results
    moments.running_mean.zero_()
    model(batch)
    torch.testing.assert_close(same_loss, loss)
    torch.testing.assert_close(both, 0.9 * moments.running_mean[1:] + shifted)
