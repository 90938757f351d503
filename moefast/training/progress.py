"""A bar on a terminal, and one line an epoch; in a notebook, one line a seed that changes."""

import time
from uuid import uuid4

from tqdm import tqdm

from moefast.common.log import hides_bars, logger
from moefast.common.notebook import in_notebook
from moefast.training.measures import METRICS
from moefast.training.metrics import CHOOSING_SPLITS, History
from moefast.training.scoring import format_scores


class Progress:
    def __init__(
        self, seed: int, history: History, epochs: int, metric: str, visible: bool
    ) -> None:
        self.seed, self.history, self.epochs, self.metric = seed, history, epochs, metric
        self.key, self.steps, self.shown_at = uuid4().hex, 0, time.monotonic()
        self.text, self.redraws = f"seed {seed}  epoch 0/{epochs}", visible and in_notebook()
        if history:
            self._show(
                f"seed {seed}: resuming after epoch {len(history)} of {epochs}", len(history)
            )
        elif self.redraws:
            self._show(self.text, 0)
        self.bar = tqdm(
            desc=f"seed {seed}",
            total=epochs,
            initial=len(history),
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
            smoothing=0,  # the plain average, so that the time left includes evaluation
            leave=False,
            disable=hides_bars() if visible else True,
        )

    def close(self) -> None:
        self.bar.close()

    def end_step(self, steps: int) -> None:
        self.bar.update(min(1 / steps, self.epochs - self.bar.n))
        self.steps += 1
        if self.redraws and time.monotonic() - self.shown_at > 1:
            self._show(self.text, len(self.history) + self.steps / steps)

    def stop_early(self, patience: int) -> None:
        reason = f"val has not gained in {patience} epochs"
        self._show(
            f"seed {self.seed}  stops after epoch {len(self.history)}: {reason}", self.epochs
        )

    def end_epoch(self) -> None:
        record = self.history[-1]
        seconds = sum(each["seconds"] for each in self.history) / len(self.history)
        unit = METRICS[self.metric].unit
        scores = {name: x for name, x in record["scores"].items() if name in CHOOSING_SPLITS}
        parts = [
            f"seed {self.seed}  epoch {record['epoch']:>{len(str(self.epochs))}}/{self.epochs}",
            f"loss {record['loss']['total']:.3f}",
            *(f"{name} {format_scores(self.metric, [x])}{unit}" for name, x in scores.items()),
            f"{tqdm.format_interval(seconds * (self.epochs - record['epoch']))} left",
        ]
        self.steps = 0
        self._show("  ".join([*parts, record["stage"]]).rstrip(), record["epoch"])

    def _show(self, text: str, epochs_done: float) -> None:
        self.text, self.shown_at = text, time.monotonic()
        logger.info(text, extra={"line": (self.key, epochs_done / self.epochs)})
