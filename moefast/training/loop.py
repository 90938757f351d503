"""Training one seed, resumably."""

import math
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import starmap, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moefast.data.loader import Loader
from moefast.data.splits import SPLITS
from moefast.models import Method
from moefast.training import capture, metrics
from moefast.training.averaging import WeightAverage
from moefast.training.config import TrainConfig
from moefast.training.progress import Progress
from moefast.training.replays import Replays
from moefast.training.scoring import Scorer
from moefast.training.step import fused_adam, products_in, set_learning_rate, train_step
from moefast.training.team import Team


class Trainer:
    """Each epoch is a function of (seed, epoch) and of the model, its average, the optimiser and
    the history before it. A run that restores those therefore goes on bit for bit."""

    def __init__(
        self,
        build_model: Callable[[], Method],
        loader: Loader,
        splits: dict[str, Tensor],
        config: TrainConfig,
        seed: int,
        scorer: Scorer,
        team: Team,
    ) -> None:
        self.loader, self.splits, self.config = loader, splits, config
        self.seed, self.scorer, self.team, self.device = seed, scorer, team, loader.device
        self._seed_generators(0)
        self.model = model = build_model().to(self.device)
        rates = {name: share * config.lr for name, share in model.rate_shares().items()}
        self.optimizer = fused_adam(
            model, config.lr, config.weight_decay, rates | model.own_rates()
        )
        horizon = config.average_epochs
        self.average = WeightAverage(model, horizon) if horizon else None
        has_last_stage = model.total_epochs(config.epochs) > config.epochs
        self.best: dict[str, Tensor] = {}  # the model that the last stage starts from
        if config.finish_from_best and has_last_stage:
            self.best = {name: value.clone() for name, value in model.state_dict().items()}
        self.history: metrics.History = []
        self.step = partial(train_step, self.model, self.optimizer, precision=config.precision)
        use_graphs = config.cuda_graphs and team.size == 1 and model.can_replay
        use_graphs = use_graphs and capture.can_capture(self.device)
        self.objectives: dict[str, Any] = {}
        self.lead_epochs = self.model.lead_epochs(config.epochs)
        self.is_node_task = loader.graphs.links is not None
        self.replays = Replays(model, self.step, loader.graphs) if use_graphs else None

    def run(self, after_epoch: Callable[[], None]) -> None:
        """Train the epochs that the history lacks."""
        remaining = range(self._next_epoch(), self.model.total_epochs(self.config.epochs))
        epochs = len(self.history) + len(remaining)
        metric, visible = self.scorer.metric, self.team.is_leader
        with closing(Progress(self.seed, self.history, epochs, metric, visible)) as progress:
            for main_epoch in remaining:
                if metrics.has_stalled(self.history, self.config.stop_after, metric):
                    progress.stop_early(self.config.stop_after)
                    break
                self.history.append(self._run_epoch(main_epoch, progress))
                if self.best and "val" in metrics.splits_at_their_best(self.history, metric):
                    for name, value in self.model.state_dict().items():
                        self.best[name].copy_(value)
                after_epoch()
                progress.end_epoch()

    def own_tensors(self) -> dict[str, Tensor]:
        """What resuming needs beside the model and the optimiser."""
        aside = self.average.aside if self.average else {}
        sections = {"unaveraged": aside, "best": self.best}
        return {f"{part}/{name}": t for part in sections for name, t in sections[part].items()}

    def _next_epoch(self) -> int:
        """From 0 at the first that is scored. The history may be of a run that was shorter, whose
        closing stage does not count, and comes again at the new end."""
        stages = [record["stage"] for record in self.history if record["scores"]]
        if not stages:
            return min(len(self.history) - self.lead_epochs, 0)
        epochs = self.config.epochs
        if self.model.total_epochs(epochs) <= epochs:
            return len(stages)
        last_stage = self.model.start_epoch(epochs, epochs)
        is_closing = [stage == last_stage for stage in stages]
        done = is_closing.count(False)
        return done if done < epochs else done + sum(takewhile(bool, reversed(is_closing)))

    def _run_epoch(self, main_epoch: int, progress: Progress) -> dict[str, Any]:
        start = time.perf_counter()
        config, model, splits = self.config, self.model, self.splits
        epoch = len(self.history)
        self._seed_generators(epoch + 1)
        if self.best and main_epoch == config.epochs:
            model.load_state_dict(self.best)
        stage = model.start_epoch(main_epoch, config.epochs)
        set_learning_rate(self.optimizer, rate := self._rate(main_epoch))
        if self.average:
            in_stage = takewhile(lambda record: record["stage"] == stage, reversed(self.history))
            self.average.start_epoch(len(list(in_stage)))

        rows = model.prepare_epoch(self.loader, splits["train"], splits["val"])
        orders = [self._draw_order(rows) for _ in range(config.passes)]
        shares = [self.team.share_of_batches(order, config.batch_size) for order in orders]
        if not self.team.is_leader:
            self._seed_generators(epoch + 1, self.team.rank)  # its own noise and dropout
        selections = [each for share in shares for each in self.loader.selections(*share)]
        loss = self._train(selections, main_epoch, stage, progress)
        if not math.isfinite(total := loss["total"]):
            raise FloatingPointError(f"the loss is {total} in epoch {epoch + 1}; lower --lr")

        if self.average:
            self.average.exchange()
        if config.refresh_batches:
            with products_in(config.precision, self.device):
                self._refresh(*shares[0], stage)
        self.team.share_buffers(model)
        record = {
            "epoch": epoch + 1,
            "stage": stage,
            "eligible": main_epoch >= min(int(config.burn_in * config.epochs), config.epochs - 1),
            "lr": rate,
            "loss": loss,
        }
        if self.best and main_epoch >= config.epochs:
            is_last = main_epoch + 1 == model.total_epochs(config.epochs)
            record |= {"eligible": is_last, "supersedes": is_last}
        with products_in(config.precision, self.device):
            results = self._evaluate(record) if main_epoch >= 0 else {}
        return record | _tabled(results) | {"seconds": time.perf_counter() - start}

    def _rate(self, epoch: int) -> float:
        config, share = self.config, max(epoch, 0) / self.config.epochs
        if config.schedule == "plateau":
            metric = self.scorer.metric
            return metrics.learning_rate(config.lr, self.history, config.patience, metric)
        if config.schedule == "cosine":
            return config.lr * (1 + math.cos(math.pi * min(share, 1))) / 2
        has_decayed = config.schedule == "step" and share >= config.decay_at
        return config.lr / 10 if has_decayed else config.lr

    def _draw_order(self, rows: Tensor) -> Tensor:
        size = self.config.batch_size
        drops = self.config.drop_last and not self.is_node_task and len(rows) > size
        end = len(rows) // size * size if drops else None
        if not self.config.balance:
            return rows[torch.randperm(len(rows))][:end]
        classes, order = self.loader.graphs.y.cpu()[rows].sort(stable=True)
        counts = classes.unique_consecutive(return_counts=True)[1]
        drawn_class = torch.randint(len(counts), rows.shape)
        member = torch.randint(2**62, rows.shape) % counts[drawn_class]
        return rows[order[(counts.cumsum(0) - counts)[drawn_class] + member]][:end]

    def _train(
        self, selections: list[tuple[Tensor, Any]], epoch: int, stage: str, progress: Progress
    ) -> dict[str, float]:
        """Returns the means of the loss's terms."""
        self.model.train()
        if stage not in self.objectives:  # a stage may train other parameters
            self.objectives = {stage: self.team.synchronised(self.model)}
        losses = []
        for position, (index, sizes) in enumerate(selections):
            self.model.progress = (epoch + position / len(selections)) / self.config.epochs
            if self.replays is None:
                batch = self.loader.graphs.collate(index, sizes)
                losses.append(self.step(batch, objective=self.objectives[stage]))
            else:
                losses.append(self.replays.train(index, sizes, stage))
            if self.average:
                self.average.add_step(1 / len(selections))
            progress.end_step(len(selections))
        own = {name: torch.stack([x[name] for x in losses]).mean().item() for name in losses[0]}
        parts = self.team.gather(own)
        return {name: sum(part[name] for part in parts) / len(parts) for name in own}

    def _refresh(self, order: Tensor, size: int, stage: str) -> None:
        # Whole batches only: a short one would weigh as much in the average.
        order = order[: size * max(1, min(self.config.refresh_batches, len(order) // size))]
        if self.replays is None:
            self.model.refresh_batch_norm(self.loader.batches(order, size))
        else:
            self.replays.refresh_batch_norm(self.loader.selections(order, size), stage)

    def _evaluate(self, record: dict[str, Any]) -> dict[str, metrics.Evaluation]:
        """The splits that choose the best epochs, and the test splits if they are wanted."""
        splits = {name: self.splits[name] for name in SPLITS[1:] if name in self.splits}
        if self.is_node_task:
            return metrics.evaluate_nodes(self.model, self.loader.graphs, splits, self.scorer)
        results = {name: self._score(name) for name in splits if name in metrics.CHOOSING_SPLITS}
        history = [*self.history, record | _tabled(results)]
        is_best = metrics.splits_at_their_best(history, self.scorer.metric)
        if is_best or self.config.test_every_epoch:
            return {name: results.get(name) or self._score(name) for name in splits}
        return results

    def _score(self, split: str) -> metrics.Evaluation:
        share = self.splits[split][self.team.rank :: self.team.size]
        if self.replays is None:
            batches = self.loader.evaluation_batches(share)
            return metrics.evaluate(self.model, batches, self.scorer, self.team)
        self.model.eval()
        observed = starmap(self.replays.observe, self.loader.evaluation_selections(share))
        return metrics.score_observed(observed, self.scorer, self.team)

    def _seed_generators(self, *stream: int) -> None:
        torch.manual_seed(int(np.random.SeedSequence([self.seed, *stream]).generate_state(1)[0]))


def _tabled(results: dict[str, metrics.Evaluation]) -> dict[str, Any]:
    """As the history holds them."""
    return {
        "scores": {name: score for name, (score, _) in results.items()},
        "diagnostics": {name: values for name, (_, values) in results.items()},
    }
