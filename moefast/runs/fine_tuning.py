"""Starting a run from another's weights. Inputs are matched by what they mean, not by position."""

import warnings
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moefast.data.formats import descriptors
from moefast.data.formats.table import listed
from moefast.data.graphs import Dataset
from moefast.data.schema import Coding, Schema
from moefast.models import METHODS, Method
from moefast.runs import folder as run_folder
from moefast.runs.checkpoints import Blueprint, SeedFolder, read_checkpoint
from moefast.runs.config import RunConfig
from moefast.runs.trained import TrainedRun

Meanings = Sequence[Hashable]  # of the positions along a dimension of the weights


class Shared(NamedTuple):
    """The positions along a dimension that mean the same in the old and in the new model."""

    dim: int
    old: list[int]
    new: list[int]


class Transfer:
    """What the run of --init gives to a new model. Making one refuses a run that does not fit."""

    def __init__(self, config: RunConfig, blueprint: Blueprint, dataset: Dataset) -> None:
        self.folder = Path(config.training.init)
        source = TrainedRun(self.folder, torch.device("cpu"))
        self.checkpoints = {
            seed: SeedFolder(self.folder, seed).checkpoint("best_val") for seed in source.models
        }
        old = read_checkpoint(next(iter(self.checkpoints.values()))).blueprint
        try:
            _require_like_data(source.schema, dataset.schema, old, blueprint)
            axes = _changed_axes(source.config, source.schema, config, dataset.schema, old)
            self.plan = _plan(old, blueprint, axes)
        except ValueError as error:
            raise ValueError(f"cannot start from {self.folder}: {error}") from error
        self.blueprint = blueprint
        new = {name.partition(".")[0] for name in _shapes(blueprint).keys() - _shapes(old).keys()}
        self.summary = f"{self.folder}, with " + (
            "a new head, since the labels differ" if "num_classes" in axes else "its head"
        )
        self.summary += f"; untrained are {listed(sorted(new))}" if new else ""
        _warn_of_seen_molecules(self.folder, dataset)

    def build(self, seed: int) -> Method:
        """From the same seed's model if there is one. What is not taken over keeps its draw."""
        model, paths = self.blueprint.build(), list(self.checkpoints.values())
        stored = read_checkpoint(self.checkpoints.get(seed, paths[seed % len(paths)])).tensors
        state = model.state_dict()
        for name, shared in self.plan.items():
            _copy(stored[f"model/{name}"], state[name], shared)
        return model


def _copy(old: Tensor, new: Tensor, shared: list[Shared]) -> None:
    if not shared:
        new.copy_(old)
        return
    (dim, old_positions, new_positions), *others = shared
    taken, places = torch.tensor(old_positions), torch.tensor(new_positions)
    part = new.index_select(dim, places)
    _copy(old.index_select(dim, taken), part, others)
    new.index_copy_(dim, places, part)


def _require_like_data(old: Schema, new: Schema, *blueprints: Blueprint) -> None:
    for blueprint in blueprints:
        if not METHODS[blueprint.method].descends:
            raise ValueError(f"{blueprint.method} has no weights to fine-tune")
    if old.level != new.level or (old.inputs == "molecules") != (new.inputs == "molecules"):
        raise ValueError(f"it was trained on {old.inputs}, and the data has {new.inputs}")
    codings = {"edge": (old.edges, new.edges)} if any(map(_reads_edges, blueprints)) else {}
    if not (old.features and new.features):
        codings["node"] = old.nodes, new.nodes
    elif not set(old.features) & set(new.features):
        raise ValueError(f"the data has none of its features, {listed(old.features)}")
    for kind, pair in codings.items():
        before, now = (f"{c.width} float and {len(c.vocabularies)} integer" for c in pair)
        if before != now:
            raise ValueError(f"its {kind}s had {before} features, and the data's have {now}")


def _reads_edges(blueprint: Blueprint) -> bool:
    return _shapes(blueprint) != _shapes(_with(blueprint, "edge_channels", None))


def _changed_axes(
    old_config: RunConfig, old: Schema, config: RunConfig, new: Schema, blueprint: Blueprint
) -> dict[str, tuple[Meanings, Meanings]]:
    """The model's arguments that follow from the data, where they mean something else now."""
    named = bool(old.features and new.features)
    axes = {
        "in_channels": tuple(s.features if named else _meanings(s.nodes) for s in (old, new)),
        "edge_channels": (_meanings(old.edges), _meanings(new.edges)),
        "graph_channels": (_graph_inputs(old_config, old), _graph_inputs(config, new)),
    }
    changed = {name: (before, now) for name, (before, now) in axes.items() if before != now}
    labels = [(s.targets.task, s.targets.names, s.targets.classes) for s in (old, new)]
    # The earliest runs stored no names for a benchmark's classes.
    same_benchmark = config.data.dataset and config.data.dataset == old_config.data.dataset
    same_count = old.targets.num_outputs == new.targets.num_outputs
    unshared = ["num_environments", "training_nodes"]
    if labels[0] != labels[1] and not (same_benchmark and same_count):
        unshared.append("num_classes")
    changed |= dict.fromkeys(unshared, ((), ()))
    return {name: pair for name, pair in changed.items() if blueprint.arguments.get(name)}


def _meanings(coding: Coding) -> Meanings:
    categories = enumerate(coding.vocabularies)
    return [*range(coding.width), *((i, value) for i, values in categories for value in values)]


def _graph_inputs(config: RunConfig, schema: Schema) -> Meanings:
    parts = descriptors.KINDS[config.training.molecule_features]
    return [*schema.graph_columns, *((make, i) for width, make in parts for i in range(width))]


def _plan(
    old: Blueprint, new: Blueprint, axes: dict[str, tuple[Meanings, Meanings]]
) -> dict[str, list[Shared]]:
    """The tensors that are taken over, each with those of its dimensions that only partly are.

    A dimension belongs to an argument if it grows with it, so no method has to name its head.
    """
    before, now = _shapes(old), _shapes(new)
    plan: dict[str, list[Shared]] = {name: [] for name in before}
    for argument, (old_meanings, new_meanings) in axes.items():
        size, place = old.arguments[argument], {each: i for i, each in enumerate(new_meanings)}
        larger = _shapes(
            _with(old, argument, size + 1 if isinstance(size, int) else [size[0] + 1, *size[1:]])
        )
        kept = [i for i, each in enumerate(old_meanings) if each in place]
        places = [place[old_meanings[i]] for i in kept]
        for name in list(plan):
            dims = [dim for dim, length in enumerate(before[name]) if larger[name][dim] != length]
            if dims and not (kept and all(before[name][dim] == len(old_meanings) for dim in dims)):
                del plan[name]
            else:
                plan[name] += [Shared(dim, kept, places) for dim in dims]
    for name, shared in plan.items():
        free = {each.dim for each in shared}
        fixed = [
            [length for dim, length in enumerate(shapes[name]) if dim not in free]
            for shapes in (before, now)
            if name in shapes
        ]
        if len(fixed) < 2 or fixed[0] != fixed[1]:
            raise ValueError(f"the model has no place for its {name}{_differences(old, new)}")
    return plan


def _differences(old: Blueprint, new: Blueprint) -> str:
    of_data = "in_channels", "edge_channels", "num_classes", "num_environments", "task"
    before, now = ({"method": each.method} | each.arguments for each in (old, new))
    differing = [name for name in before if before[name] != now.get(name, before[name])]
    had = [f"--{n.replace('_', '-')} {before[n]}" for n in differing if n not in of_data]
    if "graph_channels" in before and "graph_channels" not in now:
        had.append("--features or --molecule-features")
    return f"; it was trained with {', '.join(had)}" if had else ""


def _with(blueprint: Blueprint, argument: str, value: object) -> Blueprint:
    return blueprint._replace(arguments=blueprint.arguments | {argument: value})


def _shapes(blueprint: Blueprint) -> dict[str, torch.Size]:
    with torch.device("meta"):
        return {name: value.shape for name, value in blueprint.build().state_dict().items()}


def _warn_of_seen_molecules(folder: Path, dataset: Dataset) -> None:
    smiles = dataset.graphs.texts
    if dataset.inputs != "molecules" or not smiles:
        return
    seen = run_folder.training_molecules(folder)
    for split in (name for name in dataset.splits if name != "train"):
        rows = dataset.splits[split].tolist()
        if count := sum(smiles[row] in seen for row in rows):
            warnings.warn(
                f"{folder} was trained on {count} of the {len(rows)} molecules in {split}, whose "
                "score may therefore be too good",
                stacklevel=2,
            )
