"""Scoring a split, and picking a run's results from its history."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moefast.data.graphs import GraphBatch
from moefast.models import Method

METRIC = "accuracy"
MIN_GAIN = 1e-3

History = list[dict[str, Any]]  # a record for each epoch


@torch.no_grad()
def evaluate(model: Method, batches: Iterable[GraphBatch]) -> tuple[float, dict[str, Any]]:
    """The metric over a whole split, and the means of the method's diagnostics."""
    model.eval()
    logits, labels = [], []
    diagnostics: dict[str, list[Tensor]] = defaultdict(list)
    for batch in batches:
        out = model(batch)
        logits.append(out.logits)
        labels.append(batch.y)
        for name, values in model.diagnostics(out).items():
            diagnostics[name].append(values)
    scores = torch.cat(logits)
    if not scores.isfinite().all():
        raise FloatingPointError("the predictions are not finite: training diverged; lower --lr")
    correct = scores.argmax(1) == torch.cat(labels)
    means = {k: torch.cat(v).nanmean(0).nan_to_num().tolist() for k, v in diagnostics.items()}
    return int(correct.sum()) / len(correct), means


def best_epoch(history: History, split: str) -> dict[str, Any]:
    """The first epoch with the best score: a later one must be strictly better."""
    return max(history, key=lambda record: record["scores"][split])


def learning_rate(initial: float, history: History, patience: int) -> float:
    """The rate, halved after every `patience` epochs without a gain on `val`."""
    rate, best, waited = initial, -float("inf"), 0
    for record in history:
        waited += 1
        if record["scores"]["val"] > best + MIN_GAIN:
            best, waited = record["scores"]["val"], 0
        elif waited == patience:
            rate, waited = rate / 2, 0
    return rate


def summarise(seed: int, history: History) -> dict[str, Any]:
    """The scores at the best `val`, and apart from them those at the best `id_val`."""
    best = best_epoch(history, "val")
    summary = {"seed": seed, **best["scores"], "epoch": best["epoch"]}
    summary["seconds"] = sum(record["seconds"] for record in history)
    summary["diagnostics"] = best["diagnostics"]
    if "id_val" in best["scores"]:
        best = best_epoch(history, "id_val")
        summary["at_best_id_val"] = {**best["scores"], "epoch": best["epoch"]}
    return summary
