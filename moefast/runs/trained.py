"""A run folder's models and data, opened for predictions and analyses."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moefast.common.checks import check_choice
from moefast.data.benchmarks.datasets import DATASETS
from moefast.data.formats import descriptors
from moefast.data.formats.records import Records
from moefast.data.graphs import Dataset, GraphBatch, Graphs
from moefast.data.loader import Loader
from moefast.data.schema import Coding, Schema, Targets
from moefast.runs import folder as run_folder
from moefast.runs.checkpoints import SeedFolder, load_model, read_checkpoint
from moefast.runs.config import RunConfig
from moefast.runs.extensions import require_registered
from moefast.training.scoring import Scorer


class TrainedRun:
    """The internal side of the `Run` that users get."""

    def __init__(self, folder: Path, device: torch.device, checkpoint: str = "best_val") -> None:
        stored = run_folder.require_config(folder)
        require_registered(stored, folder)
        self.folder, self.device = folder, device
        self.config = config = RunConfig.from_options(stored["options"])
        finished = run_folder.finished_seeds(folder, config.seeds)
        self.scores = list(finished.values())
        files = {seed: SeedFolder(folder, seed) for seed in config.seeds}
        paths = {s: path for s in files if (path := files[s].checkpoint(checkpoint)).exists()}
        if not paths and not (finished and checkpoint == "best_val"):
            raise FileNotFoundError(f"{folder} has no checkpoint {checkpoint}")
        for seed in files.keys() & finished.keys():
            files[seed].require_checkpoint(checkpoint)
        if absent := sorted(files.keys() - paths.keys()):
            warnings.warn(f"the seeds {absent} have no model yet, and are left out", stacklevel=3)
        self.models = {seed: load_model(path).to(device) for seed, path in paths.items()}
        self.experts = next(iter(self.models.values())).expert_names
        self.schema = (
            Schema.from_json(stored["schema"])
            if "schema" in stored
            else _schema_of_checkpoint(next(iter(paths.values())), config.data.dataset)
        )
        self.metric = config.training.metric or "accuracy"
        self.scorer = Scorer.of(self.metric, self.schema, config.sees_even_classes())

    @torch.no_grad()
    def outputs(self, seed: int, graphs: Graphs, index: Tensor) -> Iterator[tuple[GraphBatch, Any]]:
        """Each batch of the graphs at `index`, and the output of this seed's model for it."""
        for batch in Loader(graphs, self.device).evaluation_batches(index):
            yield batch, self.models[seed](batch)

    def open_dataset(self) -> Dataset:
        """The data that the run was trained on."""
        dataset = run_folder.dataset_of_run(self.config.data, self.folder)
        return replace(dataset, graphs=self.described(dataset.graphs))

    def kept_dataset(self) -> Dataset:
        """The same before it is `described`, and from the folder's copy if there is one."""
        if (self.folder / run_folder.GRAPHS_FILE).exists():
            return run_folder.kept_dataset(self.folder)
        return run_folder.dataset_of_run(self.config.data, self.folder)

    def encoded(self, records: Records) -> tuple[Graphs, dict[int, str]]:
        """New graphs as the models take them, and all rows that they cannot take."""
        graphs, problems = records.encoded(self.schema)
        return self.described(graphs), problems

    def described(self, graphs: Graphs) -> Graphs:
        """With the molecules' features that the models read."""
        return descriptors.described(graphs, self.config.training.molecule_features)

    def described_rows(self, graphs: Graphs, rows: Tensor) -> tuple[Graphs, Tensor]:
        """Graphs that hold `rows`, and their places there. No other molecule is described."""
        if self.schema.level == "graph":
            graphs, rows = graphs.select(rows), torch.arange(len(rows))
        return self.described(graphs), rows

    def relocate(self, path: Path | None) -> None:
        """Look for the run's file, or its --good-root, at `path`, and for its edges beside it."""
        data = self.config.data
        if path is None:
            return
        if data.data is None:
            data = replace(data, good_root=str(path))
        elif data.edges is None or Path(data.edges).exists():
            data = replace(data, data=str(path))
        else:
            data = replace(data, data=str(path), edges=str(path.with_name(Path(data.edges).name)))
        self.config = replace(self.config, data=data)


def chosen_split(dataset: Dataset, split: str | None) -> str:
    """By default test, or val if there is none."""
    split = split or ("test" if "test" in dataset.splits else "val")
    check_choice("split", split, dataset.splits)
    return split


def _schema_of_checkpoint(path: Path, dataset: str) -> Schema:
    """For a run that stores no schema: those have float node features, and numbered classes."""
    arguments = read_checkpoint(path).blueprint.arguments
    classes = [str(number) for number in range(arguments["num_classes"])]
    nodes = Coding(0 if arguments["in_channels"] == 1 else arguments["in_channels"])
    targets = Targets("classification", ["label"], [classes])
    return Schema(DATASETS[dataset].inputs, nodes, Coding(), targets)
