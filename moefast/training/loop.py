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
from moefast.training.checkpoints import Blueprint, restore_checkpoint, save_checkpoint
from moefast.training.config import TrainConfig
from moefast.training.progress import Progress
from moefast.training.step import fused_adam, set_learning_rate, train_step

EVAL_BATCH_SIZE = {"cpu": 64, "cuda": 1024}  # predictions do not depend on it
HISTORY_KIND, HISTORY_VERSION = "history", 1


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
    ) -> None:
        self.blueprint, self.loader, self.splits, self.config = blueprint, loader, splits, config
        self.seed, self.folder = seed, folder
        self.device = loader.device
        self._seed_generators(0)
        self.model = blueprint.build().to(self.device)
        self.optimizer = fused_adam(self.model, config.lr, config.weight_decay)
        self.latest = folder / "latest.safetensors"
        self.history: metrics.History = []
        if self.latest.exists():
            self.history = restore_checkpoint(self.latest, self.model, self.optimizer)
        self.step = partial(train_step, self.model, self.optimizer, precision=config.precision)
        use_graphs = config.cuda_graphs and self.device.type == "cuda"
        self.captured = CapturedSteps(self.step, loader.graphs) if use_graphs else None

    def run(self) -> metrics.History:
        epochs = self.model.total_epochs(self.config.epochs)
        steps = math.ceil(len(self.splits["train"]) / self.config.batch_size)
        with Progress(self.seed, self.history, epochs, steps) as progress:
            for epoch in range(len(self.history), epochs):
                self.history.append(self._run_epoch(epoch, progress))
                self._save()
                progress.end_epoch()
        self._write_history()  # a kill may have come between the last checkpoint and this file
        return self.history

    def _run_epoch(self, epoch: int, progress: Progress) -> dict[str, Any]:
        start = time.perf_counter()
        config, model, splits = self.config, self.model, self.splits
        self._seed_generators(epoch + 1)
        stage = model.start_epoch(epoch, config.epochs)
        rate = metrics.learning_rate(config.lr, self.history, config.patience)
        set_learning_rate(self.optimizer, rate)

        model.train()
        order = splits["train"][torch.randperm(len(splits["train"]))]
        losses = []
        for index, sizes in self.loader.selections(order, config.batch_size):
            if self.captured is None:
                losses.append(self.step(self.loader.graphs.collate(index, sizes)))
            else:
                losses.append(self.captured(index, sizes, stage))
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
                self.loader.batches(order[: count * config.batch_size], config.batch_size)
            )
        size = EVAL_BATCH_SIZE.get(self.device.type, config.batch_size)
        results = {
            name: metrics.evaluate(model, self.loader.batches(splits[name], size))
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

    def _seed_generators(self, stream: int) -> None:
        torch.manual_seed(int(np.random.SeedSequence([self.seed, stream]).generate_state(1)[0]))
