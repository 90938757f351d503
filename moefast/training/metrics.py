"""Scoring a split, and picking a run's results from its history."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moefast.data.graphs import GraphBatch
from moefast.models import Method
from moefast.training.scoring import Scorer, merit
from moefast.training.team import Team

MIN_GAIN = 1e-3

History = list[dict[str, Any]]  # a record for each epoch


@torch.no_grad()
def evaluate(
    model: Method, batches: Iterable[GraphBatch], scorer: Scorer = Scorer(), team: Team = Team()
) -> tuple[float, dict[str, Any]]:
    """The metric over a whole split, of which each process has some batches, and the means of
    the method's diagnostics."""
    model.eval()
    found: dict[str, list[Tensor]] = defaultdict(list)
    for batch in batches:
        out = model(batch)
        for name, values in {"logits": out.logits, "y": batch.y, **model.diagnostics(out)}.items():
            found[name].append(values)
    parts = team.gather({name: torch.cat(values).cpu() for name, values in found.items()})
    whole = {name: torch.cat([part[name] for part in parts if part]) for name in parts[0]}
    logits, y = whole.pop("logits"), whole.pop("y")
    if not logits.isfinite().all():
        raise FloatingPointError("the predictions are not finite: training diverged; lower --lr")
    means = {name: values.nanmean(0).nan_to_num().tolist() for name, values in whole.items()}
    return scorer.score(scorer.values(logits), y), means


def best_epoch(history: History, split: str, metric: str = "accuracy") -> dict[str, Any]:
    """The first epoch with the best score: a later one must be strictly better."""
    return max(history, key=lambda record: merit(metric, record["scores"][split]))


def learning_rate(
    initial: float, history: History, patience: int, metric: str = "accuracy"
) -> float:
    """The rate, halved after every `patience` epochs without a gain on `val`."""
    rate, best, waited = initial, -float("inf"), 0
    for record in history:
        waited += 1
        if (score := merit(metric, record["scores"]["val"])) > best + MIN_GAIN:
            best, waited = score, 0
        elif waited == patience:
            rate, waited = rate / 2, 0
    return rate


def summarise(seed: int, history: History, metric: str) -> dict[str, Any]:
    """The scores at the best `val`, and apart from them those at the best `id_val`."""
    best = best_epoch(history, "val", metric)
    summary = {"seed": seed, **best["scores"], "epoch": best["epoch"]}
    summary["seconds"] = sum(record["seconds"] for record in history)
    summary["diagnostics"] = best["diagnostics"]
    if "id_val" in best["scores"]:
        best = best_epoch(history, "id_val", metric)
        summary["at_best_id_val"] = {**best["scores"], "epoch": best["epoch"]}
    return summary
