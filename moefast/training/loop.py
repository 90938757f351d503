"""Training one seed, resumably."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moefast._storage import write_json
from moefast.data.graphs import Dataset, GraphBatch
from moefast.data.splits import SPLITS
from moefast.training import metrics
from moefast.training.checkpoints import Blueprint, restore_checkpoint, save_checkpoint
from moefast.training.config import TrainConfig
from moefast.training.progress import Progress
from moefast.training.step import train_step

EVAL_BATCH_SIZE = {"cpu": 64, "cuda": 1024}  # predictions do not depend on it
HISTORY_KIND, HISTORY_VERSION = "history", 1


class Trainer:
    """Each epoch is a function of the checkpoint before it and of (seed, epoch), and ends by
    replacing that checkpoint. A killed run therefore repeats at most one epoch, bit for bit."""

    def __init__(
        self, blueprint: Blueprint, dataset: Dataset, config: TrainConfig, seed: int, folder: Path
    ) -> None:
        self.blueprint, self.dataset, self.config = blueprint, dataset, config
        self.seed, self.folder = seed, folder
        self.device = dataset.graphs.x.device
        self._seed_generators(0)
        self.model = blueprint.build().to(self.device)
        self.optimizer = torch.optim.Adam(
            self.model.parameters(), config.lr, weight_decay=config.weight_decay, fused=True
        )
        self.latest = folder / "latest.safetensors"
        self.history: metrics.History = []
        if self.latest.exists():
            self.history = restore_checkpoint(self.latest, self.model, self.optimizer)

    def run(self) -> metrics.History:
        epochs = self.model.total_epochs(self.config.epochs)
        steps = math.ceil(len(self.dataset.splits["train"]) / self.config.batch_size)
        with Progress(self.seed, self.history, epochs, steps) as progress:
            for epoch in range(len(self.history), epochs):
                self.history.append(self._run_epoch(epoch, progress))
                self._save()
                progress.end_epoch()
        self._write_history()  # a kill may have come between the last checkpoint and this file
        return self.history

    def _run_epoch(self, epoch: int, progress: Progress) -> dict[str, Any]:
        start = time.perf_counter()
        config, model, splits = self.config, self.model, self.dataset.splits
        self._seed_generators(epoch + 1)
        stage = model.start_epoch(epoch, config.epochs)
        rate = metrics.learning_rate(config.lr, self.history, config.patience)
        for group in self.optimizer.param_groups:
            group["lr"] = rate

        model.train()
        order = splits["train"][torch.randperm(len(splits["train"]))]
        losses = []
        for batch in self._batches(order, config.batch_size):
            losses.append(train_step(model, self.optimizer, batch))
            progress.end_step()
        loss = {name: torch.stack([x[name] for x in losses]).mean().item() for name in losses[0]}
        if not math.isfinite(loss["total"]):
            raise FloatingPointError(
                f"the loss is {loss['total']} in epoch {epoch + 1}; lower --lr"
            )

        if config.refresh_batches:
            # Whole batches only: a short one would weigh as much in the average.
            count = max(1, min(config.refresh_batches, len(order) // config.batch_size))
            model.refresh_batch_norm(
                self._batches(order[: count * config.batch_size], config.batch_size)
            )
        size = EVAL_BATCH_SIZE.get(self.device.type, config.batch_size)
        results = {
            name: metrics.evaluate(model, self._batches(splits[name], size))
            for name in SPLITS[1:]
            if name in splits
        }
        return {
            "epoch": epoch + 1,
            "stage": stage,
            "lr": rate,
            "loss": loss,
            "scores": {name: score for name, (score, _) in results.items()},
            "diagnostics": {name: values for name, (_, values) in results.items()},
            "seconds": time.perf_counter() - start,
        }

    def _save(self) -> None:
        for split in ("val", "id_val"):
            last = self.history[-1]
            if split in last["scores"] and metrics.best_epoch(self.history, split) is last:
                path = self.folder / f"best_{split}.safetensors"
                save_checkpoint(path, self.blueprint, self.model, self.history)
        save_checkpoint(self.latest, self.blueprint, self.model, self.history, self.optimizer)
        self._write_history()

    def _write_history(self) -> None:
        content = {"format": HISTORY_KIND, "version": HISTORY_VERSION, "epochs": self.history}
        write_json(self.folder / "history.json", content)

    def _batches(self, index: Tensor, size: int) -> Iterator[GraphBatch]:
        return map(self.dataset.graphs.collate, index.to(self.device).split(size))

    def _seed_generators(self, stream: int) -> None:
        torch.manual_seed(int(np.random.SeedSequence([self.seed, stream]).generate_state(1)[0]))
