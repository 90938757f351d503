"""The options that say which data a run uses, and how it is read."""

from dataclasses import dataclass
from pathlib import Path

from moefast.common.options import check_options, option
from moefast.data.benchmarks.datasets import DATASETS, SHIFTS
from moefast.data.schema import TASKS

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
        None, "size, scaffold, degree, random, a column or a file (default: the data's own split)"
    )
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
