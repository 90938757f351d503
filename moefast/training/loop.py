"""Training one seed, resumably."""

import math
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moefast._storage import write_json
from moefast.data.loader import Loader
from moefast.data.splits import SPLITS
from moefast.training import metrics
from moefast.training.capture import CapturedSteps
from moefast.training.checkpoints import (
    Blueprint,
    read_checkpoint,
    restore_checkpoint,
    save_checkpoint,
)
from moefast.training.config import TrainConfig
from moefast.training.progress import Progress
from moefast.training.scoring import Scorer
from moefast.training.step import fused_adam, set_learning_rate, train_step
from moefast.training.team import Team

HISTORY_KIND, HISTORY_VERSION = "history", 1


def eval_batch_size(device: torch.device) -> int:
    """Predictions do not depend on it."""
    return 1024 if device.type == "cuda" else 64


class Trainer:
    """Each epoch is a function of the checkpoint before it and of (seed, epoch), and ends by
    replacing that checkpoint. A killed run therefore repeats at most one epoch, bit for bit."""

    def __init__(
        self,
        blueprint: Blueprint,
        loader: Loader,
        splits: dict[str, Tensor],
        config: TrainConfig,
        seed: int,
        folder: Path,
        scorer: Scorer,
        team: Team,
    ) -> None:
        self.blueprint, self.loader, self.splits, self.config = blueprint, loader, splits, config
        self.seed, self.folder, self.scorer, self.team = seed, folder, scorer, team
        self.device = loader.device
        self._seed_generators(0)
        self.model = blueprint.build().to(self.device)
        self.optimizer = fused_adam(self.model, config.lr, config.weight_decay)
        self.latest = folder / "latest.safetensors"
        self.history: metrics.History = []
        if checkpoint := team.from_leader(lambda: read_checkpoint(self.latest)):
            self.history = restore_checkpoint(checkpoint, self.model, self.optimizer)
        self.step = partial(train_step, self.model, self.optimizer, precision=config.precision)
        use_graphs = config.cuda_graphs and self.device.type == "cuda" and team.size == 1
        self.networks: dict[str, torch.nn.Module] = {}
        self.captured = CapturedSteps(self.step, loader.graphs) if use_graphs else None

    def run(self) -> metrics.History:
        epochs = self.model.total_epochs(self.config.epochs)
        steps = math.ceil(len(self.splits["train"]) / self.config.batch_size)
        with Progress(
            self.seed, self.history, epochs, steps, self.scorer.metric, self.team.leads
        ) as progress:
            for epoch in range(len(self.history), epochs):
                self.history.append(self._run_epoch(epoch, progress))
                if self.team.leads:
                    self._save()
                progress.end_epoch()
        if self.team.leads:
            self._write_history()  # a kill may have come between the last checkpoint and this file
        return self.history

    def _run_epoch(self, epoch: int, progress: Progress) -> dict[str, Any]:
        start = time.perf_counter()
        config, model, splits = self.config, self.model, self.splits
        self._seed_generators(epoch + 1)
        stage = model.start_epoch(epoch, config.epochs)
        rate = metrics.learning_rate(config.lr, self.history, config.patience, self.scorer.metric)
        set_learning_rate(self.optimizer, rate)

        order, size = self.team.share_of_batches(self._draw_order(), config.batch_size)
        if not self.team.leads:
            self._seed_generators(epoch + 1, self.team.rank)  # its own noise and dropout
        loss = self._train(order, size, stage, progress)
        if not math.isfinite(loss["total"]):
            raise FloatingPointError(
                f"the loss is {loss['total']} in epoch {epoch + 1}; lower --lr"
            )

        if config.refresh_batches:
            # Whole batches only: a short one would weigh as much in the average.
            count = max(1, min(config.refresh_batches, len(order) // size))
            model.refresh_batch_norm(self.loader.batches(order[: count * size], size))
        self.team.share_buffers(model)
        results = {name: self._evaluate(splits[name]) for name in SPLITS[1:] if name in splits}
        return {
            "epoch": epoch + 1,
            "stage": stage,
            "lr": rate,
            "loss": loss,
            "scores": {name: score for name, (score, _) in results.items()},
            "diagnostics": {name: values for name, (_, values) in results.items()},
            "seconds": time.perf_counter() - start,
        }

    def _draw_order(self) -> Tensor:
        train = self.splits["train"]
        if not self.config.balance:
            return train[torch.randperm(len(train))]
        classes, order = self.loader.graphs.y.cpu()[train].sort(stable=True)
        counts = classes.unique_consecutive(return_counts=True)[1]
        drawn = torch.randint(len(counts), train.shape)
        member = torch.randint(2**62, train.shape) % counts[drawn]
        return train[order[(counts.cumsum(0) - counts)[drawn] + member]]

    def _train(self, order: Tensor, size: int, stage: str, progress: Progress) -> dict[str, float]:
        """One pass; returns the means of the loss's terms."""
        self.model.train()
        if stage not in self.networks:  # a stage may train other parameters
            self.networks = {stage: self.team.synchronised(self.model)}
        losses = []
        for index, sizes in self.loader.selections(order, size):
            if self.captured is None:
                batch = self.loader.graphs.collate(index, sizes)
                losses.append(self.step(batch, network=self.networks[stage]))
            else:
                losses.append(self.captured(index, sizes, stage))
            progress.end_step()
        own = {name: torch.stack([x[name] for x in losses]).mean().item() for name in losses[0]}
        parts = self.team.gather(own)
        return {name: sum(part[name] for part in parts) / len(parts) for name in own}

    def _evaluate(self, index: Tensor) -> tuple[float, dict[str, Any]]:
        share = index[self.team.rank :: self.team.size]
        batches = self.loader.batches(share, eval_batch_size(self.device))
        return metrics.evaluate(self.model, batches, self.scorer, self.team)

    def _save(self) -> None:
        for split in ("val", "id_val"):
            last = self.history[-1]
            if (
                split in last["scores"]
                and metrics.best_epoch(self.history, split, self.scorer.metric) is last
            ):
                path = self.folder / f"best_{split}.safetensors"
                save_checkpoint(path, self.blueprint, self.model, self.history)
        save_checkpoint(self.latest, self.blueprint, self.model, self.history, self.optimizer)
        self._write_history()

    def _write_history(self) -> None:
        content = {"format": HISTORY_KIND, "version": HISTORY_VERSION, "epochs": self.history}
        write_json(self.folder / "history.json", content)

    def _seed_generators(self, *stream: int) -> None:
        torch.manual_seed(int(np.random.SeedSequence([self.seed, *stream]).generate_state(1)[0]))
