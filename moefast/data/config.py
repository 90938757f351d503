"""The options that say which data a run uses, and how it is read."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moefast.common.options import check_options, option
from moefast.data.benchmarks.datasets import DATASETS, SHIFTS
from moefast.data.schema import TASKS
from moefast.data.splits import Shares

MOST_FOLDS = 1000
IN_MEMORY = "<graphs>"  # as `data`: graphs given to `fit`, of which the run folder has a copy
_BENCHMARK_ONLY = ("dataset", "domain", "good_root", "num_graphs")


def fits_source(name: str, own: bool) -> bool:
    """Whether an option of `DataConfig` goes with users' own files, or else with a benchmark."""
    return name == "data_seed" or (name in (*_BENCHMARK_ONLY, "shift")) != own


@dataclass(frozen=True)
class DataConfig:
    dataset: str = option(None, f"a benchmark: {', '.join(DATASETS)}")
    domain: str = option(None, "what differs in the benchmark's test split, such as motif's size")
    shift: str = option("covariate", "the benchmark's kind of distribution shift", choices=SHIFTS)
    good_root: str = option(None, "a folder with GOOD's official processed files", metavar="DIR")
    data_seed: int = option(0, "seed of generated graphs and of the splits", minimum=0)
    num_graphs: int = option(None, "size of a generated dataset", minimum=1)

    data: str = option(
        None, "your own graphs: a table, an SDF or PyG file, or a TU or OGB folder", metavar="PATH"
    )
    split: str = option(
        None,
        "size, scaffold, random-scaffold, degree, random, a column or a file (default: the data's "
        "own split)",
    )
    split_sizes: list = option(
        None,
        "the shares of train, val and test, as in 80 10 10; two more are id_val and id_test",
        metavar="SHARE",
    )
    folds: int = option(
        None,
        "cross-validate: train this many runs, which together test every row once",
        minimum=2,
        maximum=MOST_FOLDS,
    )
    fold: int = option(None, "train only this one of the --folds, from 0", minimum=0)
    split_values: list = option(
        None,
        "the values of the --split column to hold out, as in test=0 val=1",
        metavar="PART=VALUE",
    )
    date_format: str = option(
        None, "how the --split column writes dates, in the codes of strptime", metavar="FORMAT"
    )
    target: list = option(None, "the columns to predict (default: one named like 'label')")
    task: str = option(None, "what is predicted (default: what the labels suggest)", choices=TASKS)
    positive: list = option(None, "of two classes, the one that is scored for", metavar="CLASS")
    missing: list = option(
        None, "the labels that mean 'missing' (default: ND, -, ? and the like)", metavar="MARK"
    )
    features: list = option(
        None, "columns of numbers to read beside each graph or molecule", metavar="COLUMN"
    )
    smiles_column: str = option(None, "the column of molecules (default: one named like 'smiles')")
    id_column: str = option(None, "a column that names the rows, and so is no target")
    environment: str = option(None, "a column of environment labels (default: from the split)")
    edges: str = option(None, "a table of edges; --data is then a table of nodes", metavar="PATH")
    directed: bool = option(None, "do not add each edge's reverse, in --edges or an OGB folder")
    encoding: str = option(None, "the text encoding, such as cp1252 (default: UTF-8)")
    decimal: str = option(
        None, "the decimal mark, where 1.029 or 1,029 is unclear", choices=("point", "comma")
    )

    def __post_init__(self) -> None:
        check_options(self)
        own = self.data is not None
        for name, value in vars(self).items():
            if value is not None and name != "shift" and not fits_source(name, own):
                source = "--data" if own else "--dataset"
                raise ValueError(f"--{name.replace('_', '-')} cannot go with {source}")
        if self.directed and self.edges is None and not Path(self.data).is_dir():
            raise ValueError("--directed needs --edges, or an OGB folder")
        if own and self.shift != "covariate":
            raise ValueError("--shift cannot go with --data: see --split")
        if self.fold is not None and self.fold >= (self.folds or 0):
            raise ValueError(f"--fold {self.fold} counts from 0, and needs more --folds than that")
        shares = self.shares()
        if self.folds and shares and abs(shares.test - 1 / self.folds) > 0.01:
            raise ValueError(
                f"each of {self.folds} folds tests {100 / self.folds:.3g}% of the rows, and "
                f"--split-sizes gives test {100 * shares.test:.3g}%"
            )

    def shares(self) -> Shares | None:
        """Those of `split_sizes`, which are fractions or percentages."""
        if (sizes := self.split_sizes) is None:
            return None
        adds_up = any(math.isclose(sum(sizes), whole, rel_tol=0.011) for whole in (1, 100))
        if len(sizes) not in (3, 5) or not adds_up or min(sizes) < 0 or not all(sizes[:2]):
            raise ValueError(
                "--split-sizes takes the shares of train, val and test, and perhaps of id_val and "
                "id_test. They add up to 1 or 100, and the first two are above 0; got "
                + " ".join(f"{size:g}" for size in sizes)
            )
        return Shares(*(size / sum(sizes) for size in sizes))


def share_numbers(sizes: list[Any]) -> list[float]:
    """From numbers, or from the words of a command line, such as 80%."""
    try:
        return [float(str(size).removesuffix("%")) for size in sizes]
    except ValueError as error:
        raise ValueError(f"--split-sizes takes numbers, as in 80 10 10: {error}") from error
