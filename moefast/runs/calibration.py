"""What a run's answers on `val` say about its others: a temperature, or the usual errors."""

import math
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from moefast.common.storage import checksum, read_tensors, write_tensors
from moefast.models import Method

FILE, KIND, VERSION = "calibration.safetensors", "calibration", 1
SMALLEST_PROBABILITY = 1e-12
# A prior on the temperature's logarithm. Without it, a val free of errors would give certainty.
PRIOR_DEVIATION, LARGEST_LOGARITHM = 0.5, 5.0


class Calibration(NamedTuple):
    """A task has either the first, or the other two."""

    temperatures: Tensor  # [targets]
    errors: Tensor  # [n, targets], absolute, and NaN for a blank label
    uncertainty: Tensor  # [n, targets], of the same rows

    @classmethod
    def of_probabilities(cls, p: Tensor, y: Tensor, task: str) -> "Calibration":
        logits, y = _logits(p, task), y.double().view(len(y), -1)
        pairs = zip(logits.unbind(1), y.T, strict=True)
        return cls(p.new_tensor([_temperature(*pair) for pair in pairs]), p[:0], p[:0])

    @classmethod
    def of_amounts(cls, errors: Tensor, uncertainty: Tensor) -> "Calibration":
        return cls(errors.new_empty(0), errors.abs(), uncertainty)

    def probabilities(self, p: Tensor, task: str) -> Tensor:
        scaled = (_logits(p, task) / self.temperatures[:, None]).softmax(2)
        return scaled[:, 0] if task == "classification" else scaled[..., 1]

    def margins(self, uncertainty: Tensor | None, coverage: float, names: list[str]) -> Tensor:
        """Half the width of each split conformal interval. It grows with any `uncertainty`."""
        scores, width = self.errors, self.errors.new_ones(1, len(names))
        if uncertainty is not None:
            # Or a row of almost no uncertainty would set every other row's width.
            floor = self.uncertainty.mean(0).clamp(min=torch.finfo(torch.float64).tiny)
            scores, width = scores / (self.uncertainty + floor), uncertainty + floor
        each = zip(scores.T, names, strict=True)
        return width * width.new_tensor([_quantile(*column, coverage) for column in each])


def _logits(p: Tensor, task: str) -> Tensor:
    """[n, targets, classes]"""
    classes = p[:, None] if task == "classification" else torch.stack([1 - p, p], 2)
    return classes.clamp(min=SMALLEST_PROBABILITY).log()


def _temperature(logits: Tensor, y: Tensor) -> float:
    from scipy.optimize import minimize_scalar  # slow to import

    if not (known := ~y.isnan()).any():
        return math.nan
    logits, y = logits[known], y[known].long()

    def cost(logarithm: float) -> float:
        loss = torch.nn.functional.cross_entropy(logits / math.exp(logarithm), y, reduction="sum")
        return float(loss) + (logarithm / PRIOR_DEVIATION) ** 2 / 2

    return math.exp(minimize_scalar(cost, bounds=(-LARGEST_LOGARITHM, LARGEST_LOGARITHM)).x)


def _quantile(scores: Tensor, name: str, coverage: float) -> float:
    """The least bound that one more score of the same kind keeps with this probability."""
    scores = scores[~scores.isnan()]
    if (rank := max(math.ceil(round((len(scores) + 1) * coverage, 9)), 1)) <= len(scores):
        return float(scores.kthvalue(rank).values)
    needed = math.ceil(round(coverage / (1 - coverage), 9))
    warnings.warn(
        f"{name!r} has no intervals: a coverage of {coverage:g} needs {needed} labels in val, "
        f"which has {len(scores)}",
        stacklevel=2,
    )
    return math.nan


def _signature(models: dict[int, Method]) -> str:
    states = ((seed, model.state_dict()) for seed, model in models.items())
    return checksum({f"{seed}/{k}": v.cpu() for seed, state in states for k, v in state.items()})


def write_calibration(folder: Path, models: dict[int, Method], calibration: Calibration) -> None:
    write_tensors(folder / FILE, calibration._asdict(), KIND, VERSION, models=_signature(models))


def read_calibration(folder: Path, models: dict[int, Method]) -> Calibration | None:
    """None if the folder has none, or that of other seeds or weights."""
    if not (path := folder / FILE).exists():
        return None
    try:
        tensors, header = read_tensors(path, KIND, VERSION)
    except ValueError as error:
        raise ValueError(f"{error}; without this file, predict calibrates by itself") from error
    if header["models"] != _signature(models):
        return None
    return Calibration(**{name: values.clone() for name, values in tensors.items()})  # unmapped
