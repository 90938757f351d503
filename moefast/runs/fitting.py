"""Training from Python."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from moefast.common.log import logger
from moefast.data.config import IN_MEMORY, DataConfig
from moefast.data.formats.records import Records
from moefast.data.graphs import Dataset
from moefast.data.user.arguments import with_labels, with_split
from moefast.data.user.sources import read_records
from moefast.runs.config import normalised
from moefast.runs.folds import fold_folders, train_folds
from moefast.runs.inference import Run, load_run
from moefast.runs.run import Outcome, start_run
from moefast.runs.runner import OnEpoch, Work, opened_runner, runner_options


def fit(
    graphs: Any,
    y: Sequence[Any] | torch.Tensor | str | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    split: str | os.PathLike[str] | Sequence[Any] | Mapping[str, Any] | None = None,
    device: str | torch.device = "cpu",
    resume: bool = False,
    on_epoch: OnEpoch | None = None,
    **options: Any,
) -> Run:
    """Train on your own graphs, as `moefast train --data` does.

    Args:
        graphs: PyG graphs, SMILES, RDKit molecules, a DataFrame, a path, a dict of those under
            "train", "val" and "test", or what `load_dataset` returns. A single graph with a label
            for each node is a node task, and a negative label there is a blank.
        y: a label for each graph or node, in place of those that the graphs hold; or a column.
        out: the run folder, by default runs/graphs-N.
        split: what --split takes, such as "scaffold", a column or a file; a value for each
            row; or the rows of each part, as in `{"train": rows, "valid": rows, "test": rows}`.
        on_epoch: called with each epoch's record in history.json, and its `seed` and `folder`, once
            the epoch is saved.
        **options: the command's other flags, such as `epochs=10`, `seeds=[0, 1]` or `quiet=True`.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from moefast import fit
        >>> edges = torch.tensor([[0, 1], [1, 0]])
        >>> graphs = [Data(torch.randn(2, 4), edges, y=i % 2) for i in range(40)]
        >>> run = fit(graphs, split="random", epochs=1, hidden_channels=8)
        data: ...
        >>> run.predict(graphs[:3]).probabilities.shape
        torch.Size([3, 2])
    """
    here = _device_here(device, options)
    outcome = _train(start_run, graphs, y, out, split, device, resume, on_epoch, options)
    return load_run(outcome.folder, here)


def cross_validate(
    graphs: Any,
    y: Sequence[Any] | torch.Tensor | str | None = None,
    *,
    folds: int = 5,
    out: str | os.PathLike[str] | None = None,
    split: str | os.PathLike[str] | Sequence[Any] | None = None,
    device: str | torch.device = "cpu",
    resume: bool = False,
    on_epoch: OnEpoch | None = None,
    **options: Any,
) -> list[Run]:
    """As `fit`, with a run for each fold. Together their test splits hold every row once.

    Args:
        split: "scaffold", "random", or the groups that no fold may divide: a column, or a value
            for each row.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> edges = torch.tensor([[0, 1], [1, 0]])
        >>> graphs = [Data(torch.randn(2, 4), edges, y=i % 2) for i in range(40)]
        >>> runs = moefast.cross_validate(graphs, folds=2, epochs=1, hidden_channels=8)
        <BLANKLINE>
        fold 0 of 2...
        >>> [len(run.splits["test"]) for run in runs]
        [20, 20]
    """
    if options.get("fold") is not None:
        raise ValueError("cross_validate trains all folds: for one, pass folds and fold to fit")
    options["folds"], here = folds, _device_here(device, options)
    outcome = _train(train_folds, graphs, y, out, split, device, resume, on_epoch, options)
    return [load_run(folder, here) for folder in fold_folders(outcome.folder)]


def _device_here(device: str | torch.device, options: dict[str, Any]) -> str | torch.device:
    """With a cluster, `device` is one of other machines."""
    return device if options.get("executor") is None else "cpu"


def _train(
    start: Callable[..., Work[Outcome]],
    graphs: Any,
    y: Any,
    out: str | os.PathLike[str] | None,
    split: Any,
    device: str | torch.device,
    resume: bool,
    on_epoch: OnEpoch | None,
    options: dict[str, Any],
) -> Outcome:
    folder = None if out is None else Path(out).expanduser()
    with opened_runner(device, on_epoch=on_epoch, **runner_options(options)) as runner:
        given, records = _options_and_records(graphs, y, split, options)
        # Training seeds PyTorch's generators, which are the caller's.
        gpus = [runner.device] if runner.device and runner.device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            outcome = runner.finish(start(given, folder, runner, resume, records))
        logger.info("\n" + outcome.table)
    return outcome


def _options_and_records(
    graphs: Any, y: Any, split: Any, options: dict[str, Any]
) -> tuple[dict[str, Any], Records | Dataset | None]:
    if isinstance(y, str):
        options, y = options | {"target": y}, None
    split = os.fspath(split) if isinstance(split, os.PathLike) else split
    listed = None if isinstance(split, str) else split
    given = options | {"split": split if listed is None else "split", "data": graphs}
    edges, records = options.get("edges"), None
    if edges is not None and not isinstance(edges, (str, os.PathLike)):
        given["edges"] = IN_MEMORY
    from_files = isinstance(graphs, (str, os.PathLike)) and given.get("edges") != IN_MEMORY
    if not from_files or y is not None or listed is not None:
        given["data"] = IN_MEMORY
        records = _read(graphs, y, listed, edges, normalised(given))
    return given, records


def _read(graphs: Any, y: Any, split: Any, edges: Any, given: dict[str, Any]) -> Records | Dataset:
    options = {field.name: given[field.name] for field in fields(DataConfig) if field.name in given}
    if isinstance(graphs, Dataset) and y is None and options.keys() == {"data"}:
        return graphs  # with its own environments, metric and splits
    level = None
    if y is not None:
        nodes, count = getattr(graphs, "num_nodes", None), getattr(graphs, "num_graphs", 1)
        level = "node" if 1 < len(y) == nodes != count else "graph"
    records = read_records(graphs, DataConfig(**options), level, edges)
    if split is not None:
        records = with_split(records, split, graphs)
    return records if y is None else with_labels(records, y, graphs)
