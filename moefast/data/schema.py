"""How a dataset's features reach a model and what its outputs mean. A run stores this."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

TASKS = ("classification", "multilabel", "regression")
LEVELS: tuple[str, ...] = ("graph", "node")
MOST_CATEGORIES = 4096
# Of the rules by which users' data is read. Revision 1 took words for an order, knew few marks for
# missing labels, and found a split only in a column called "split".
REVISION = 2


@dataclass(frozen=True)
class Coding:
    """The features of nodes or of edges: `width` float columns, and categorical ones."""

    width: int = 0
    vocabularies: list[list[int]] = field(default_factory=list)  # each column's values, rising

    @classmethod
    def of_sizes(cls, sizes: tuple[int, ...]) -> "Coding":
        return cls(0, [list(range(size)) for size in sizes])

    @classmethod
    def fitted(cls, name: str, floats: Tensor, categories: Tensor) -> "Coding":
        coding = cls(floats.size(1), [column.unique().tolist() for column in categories.T])
        if (total := sum(map(len, coding.vocabularies))) > MOST_CATEGORIES:
            raise ValueError(
                f"the integer {name} features are read as categories, of which they have {total} "
                f"and may have {MOST_CATEGORIES}; store amounts as floats"
            )
        return coding

    @property
    def channels(self) -> int | list[int] | None:
        """A model's `in_channels` for these features. Categories beside floats are one-hot."""
        sizes = [len(values) for values in self.vocabularies]
        return self.width + sum(sizes) if self.width else sizes or None

    def encode(self, name: str, floats: Tensor, categories: Tensor) -> tuple[Tensor | None, Tensor]:
        """The model's input, and which of its rows hold a category that is not known."""
        if (floats.size(1), categories.size(1)) != (self.width, len(self.vocabularies)):
            raise ValueError(
                f"the {name}s have {floats.size(1)} float and {categories.size(1)} integer "
                f"features, and the run's had {self.width} and {len(self.vocabularies)}"
            )
        unknown = torch.zeros(floats.size(0), dtype=torch.bool)
        if not self.vocabularies:
            return floats if self.width else None, unknown
        codes = torch.empty(categories.shape, dtype=torch.int64)
        for column, values in enumerate(map(torch.tensor, self.vocabularies)):
            given = categories[:, column].long().contiguous()
            codes[:, column] = torch.searchsorted(values, given).clamp(max=len(values) - 1)
            unknown |= values[codes[:, column]] != given
        if not self.width:
            return codes, unknown
        pairs = zip(codes.T, self.vocabularies, strict=True)
        one_hot = [column[:, None] == torch.arange(len(values)) for column, values in pairs]
        return torch.cat([floats, *one_hot], dim=1), unknown


@dataclass(frozen=True)
class Targets:
    task: str
    names: list[str]  # the columns
    classes: list[list[str]]  # for each column; empty in regression
    # In regression a model sees (y - center) / scale.
    center: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)

    @property
    def num_outputs(self) -> int:
        return len(self.classes[0] if self.task == "classification" else self.names)


@dataclass(frozen=True)
class Schema:
    inputs: str  # "graphs", "molecules", "sentences" or "nodes"
    nodes: Coding
    edges: Coding
    targets: Targets
    prior: list[float] = field(default_factory=list)  # the classes' shares of the training split
    features: list[str] = field(default_factory=list)  # the columns of a table of nodes
    revision: int = REVISION
    graph_columns: list[str] = field(default_factory=list)  # the columns in `graph_attr`

    @property
    def level(self) -> str:
        """Whether a label belongs to a "graph" or to a "node"."""
        return level_of(self.inputs)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Schema":
        parts = Coding(**stored["nodes"]), Coding(**stored["edges"]), Targets(**stored["targets"])
        later = stored.get("features", []), stored.get("revision", 1)
        return cls(
            stored["inputs"], *parts, stored["prior"], *later, stored.get("graph_columns", [])
        )


def level_of(inputs: str) -> str:
    return "node" if inputs == "nodes" else "graph"


def class_shares(y: Tensor, num_classes: int) -> list[float]:
    return (y.bincount(minlength=num_classes).double() / len(y)).tolist()
