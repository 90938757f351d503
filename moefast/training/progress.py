"""A progress bar on a terminal, and one line an epoch anywhere."""

from tqdm import tqdm

from moefast.common.log import logger
from moefast.training.measures import METRICS
from moefast.training.metrics import CHOOSING_SPLITS, History
from moefast.training.scoring import format_scores


class Progress:
    def __init__(
        self, seed: int, history: History, epochs: int, metric: str, visible: bool
    ) -> None:
        self.seed, self.history, self.epochs, self.metric = seed, history, epochs, metric
        if history:
            logger.info(f"seed {seed}: resuming after epoch {len(history)} of {epochs}")
        self.bar = tqdm(
            desc=f"seed {seed}",
            total=epochs,
            initial=len(history),
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
            smoothing=0,  # the plain average, so that the time left includes evaluation
            leave=False,
            disable=None if visible else True,
        )

    def close(self) -> None:
        self.bar.close()

    def end_step(self, steps: int) -> None:
        self.bar.update(min(1 / steps, self.epochs - self.bar.n))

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
        logger.info("  ".join([*parts, record["stage"]]).rstrip())
