"""Users' datasets by name. A run treats one as their own data, stored as `data = "<NAME>"`."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, NamedTuple

from moefast.common.checks import check_choice
from moefast.common.registry import Registry
from moefast.data.benchmarks.datasets import DATASETS
from moefast.data.config import IN_MEMORY, DataConfig, fits_source


class OwnDataset(NamedTuple):
    load: Callable[[], Any]
    options: dict[str, Any]  # the defaults of the flags that say how it is read


OWN_DATASETS = Registry[OwnDataset]("dataset", {})
OWN_DATASETS.reserved |= {*DATASETS, IN_MEMORY.strip("<>")}


def register_dataset(name: str, load: Callable[[], Any], **options: Any) -> None:
    """Make your graphs known as `--dataset NAME`. Registering a name again replaces it.

    Args:
        load: returns whatever `fit` takes as graphs, and the same each time. It is called only
            when a run needs the data.
        **options: defaults for the flags of `--data`, such as `split="size"` or `target="pIC50"`.

    Example:
        >>> from torch_geometric.datasets import TUDataset
        >>> moefast.register_dataset("nci1", lambda: TUDataset("data", "NCI1"), split="size")
    """
    if not callable(load):
        raise TypeError(f"load must be a function that returns graphs, got {type(load).__name__}")
    known = [f.name for f in fields(DataConfig) if f.name != "data" and fits_source(f.name, True)]
    for option in options:
        check_choice("option of a dataset", option, known)
    OWN_DATASETS.add(name, OwnDataset(load, options))


def as_data(name: str) -> str:
    return f"<{name}>"


def dataset_name(data: Any) -> str | None:
    """The name in a run's `data`, if that stands for a registered dataset."""
    is_named = isinstance(data, str) and data != IN_MEMORY and data == as_data(data[1:-1])
    return data[1:-1] if is_named else None
