"""Scoring a split, and picking a run's results from its history."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from moefast.data.graphs import GraphBatch, Graphs
from moefast.models import Method
from moefast.ops.tensors import widen
from moefast.training.scoring import Scorer, merit
from moefast.training.team import Team

MIN_GAIN = 1e-3
CHOOSING_SPLITS = ("val", "id_val")  # each has its best epoch

History = list[dict[str, Any]]  # a record for each epoch
Evaluation = tuple[float, dict[str, Any]]  # the metric, and the means of the method's diagnostics


def evaluate(
    model: Method, batches: Iterable[GraphBatch], scorer: Scorer = Scorer(), team: Team = Team()
) -> Evaluation:
    """Score a whole split, of which each process of the team has some batches."""
    model.eval()
    return score_observed((observe(model, batch) for batch in batches), scorer, team)


def score_observed(batches: Iterable[dict[str, Tensor]], scorer: Scorer, team: Team) -> Evaluation:
    found: dict[str, list[Tensor]] = defaultdict(list)
    for batch in batches:
        for name, values in batch.items():
            found[name].append(values)
    parts = team.gather({name: torch.cat(values).cpu() for name, values in found.items()})
    whole = {name: torch.cat([part[name] for part in parts if part]) for name in parts[0]}
    return _scored(whole, scorer)


def evaluate_nodes(
    model: Method, network: Graphs, splits: dict[str, Tensor], scorer: Scorer
) -> dict[str, Evaluation]:
    """One pass over the network serves all splits."""
    whole = observe(model.eval(), network.collate(torch.arange(len(network))))
    whole = {name: values.cpu() for name, values in whole.items()}
    return {
        split: _scored({name: values[index] for name, values in whole.items()}, scorer)
        for split, index in splits.items()
    }


@torch.no_grad()
def observe(model: Method, batch: GraphBatch) -> dict[str, Tensor]:
    """What is scored or reported of a batch."""
    out = model(batch)
    found = {"logits": out.logits, **model.diagnostics(out)}
    return {"y": batch.asked_rows(batch.y)} | {
        name: batch.asked_rows(widen(values)) for name, values in found.items()
    }


def _scored(whole: dict[str, Tensor], scorer: Scorer) -> Evaluation:
    logits, y = whole.pop("logits"), whole.pop("y")
    if not logits.isfinite().all():
        raise FloatingPointError("the predictions are not finite: training diverged; lower --lr")
    means = {name: values.nanmean(0).nan_to_num().tolist() for name, values in whole.items()}
    return scorer.score_outputs(logits, y), means


def eligible(history: History) -> History:
    """The epochs that may be the best. One that `supersedes` rules out those before it."""
    first = max((i for i, record in enumerate(history) if record.get("supersedes")), default=0)
    return [record for record in history[first:] if record.get("eligible", True)]


def best_epoch(history: History, split: str, metric: str = "accuracy") -> dict[str, Any]:
    """The first epoch with the best score: a later one must be strictly better."""
    return max(eligible(history), key=lambda record: merit(metric, record["scores"][split]))


def splits_at_their_best(history: History, metric: str) -> list[str]:
    """Those of val and id_val on which the last epoch is the best."""
    last = history[-1]
    splits = [name for name in CHOOSING_SPLITS if last["eligible"] and name in last["scores"]]
    return [name for name in splits if best_epoch(history, name, metric) is last]


def has_stalled(history: History, epochs: int | None, metric: str) -> bool:
    if epochs is None or not eligible(history):
        return False
    return len(history) - best_epoch(history, "val", metric)["epoch"] >= epochs


def learning_rate(
    initial: float, history: History, patience: int, metric: str = "accuracy"
) -> float:
    """The rate, halved after every `patience` epochs without a gain on `val`."""
    rate, best, waited = initial, -float("inf"), 0
    for record in (each for each in history if each["scores"]):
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
