"""Checks of arguments, each failing with one line that names the cause."""

from collections.abc import Collection
from difflib import get_close_matches

import torch
from torch import Tensor

INDEX_TYPES = (torch.int64, torch.int32)


class KernelFailure(RuntimeError):
    """A GPU kernel could not be compiled or launched."""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        close = get_close_matches(str(value).lower(), choices, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise ValueError(f"unknown {name} {value!r}{hint}; choose from {', '.join(choices)}")


def check_at_least(minimum: float, **values: float) -> None:
    for name, value in values.items():
        if not minimum <= value < float("inf"):
            raise ValueError(f"{name} must be a finite number of at least {minimum}, got {value}")


def named_device(name: str | torch.device) -> torch.device:
    """This machine need not have it."""
    try:
        return torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"cannot use --device {name}: {error}") from error


def usable_device(name: str | torch.device) -> torch.device:
    """With its number, if it is a GPU."""
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use --device {name}: {str(error).splitlines()[0]}") from error


def check_shape(name: str, tensor: Tensor, *shapes: tuple[int | str, ...]) -> None:
    """Require one of `shapes`, in which a string stands for any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    actual = tensor.shape
    for shape in shapes:
        if len(shape) == len(actual):
            for dim, want in enumerate(shape):  # a plain loop, since every op passes through here
                if type(want) is not str and want != actual[dim]:
                    break
            else:
                return
    wanted = " or ".join(f"[{', '.join(map(str, shape))}]" for shape in shapes)
    raise ValueError(f"{name} must have shape {wanted}, got {list(actual)}")


def check_index_type(name: str, tensor: Tensor) -> None:
    if tensor.dtype not in INDEX_TYPES:
        raise TypeError(f"{name} must be int64 or int32, got {tensor.dtype}")


def check_range(name: str, values: Tensor, limit: int) -> None:
    """Require 0 <= values < limit. Reads the values, so it waits for their device."""
    outside = (values < 0) | (values >= limit)
    if outside.any():
        raise ValueError(f"{name} holds {int(values[outside][0])}, outside [0, {limit})")


def check_finite(name: str, values: Tensor) -> None:
    """Refuse NaN and infinity in a matrix. Reads the values, so it waits for their device."""
    values = values.detach()
    # The sum is a fast filter; it can also overflow on finite values.
    if values.is_floating_point() and not values.sum().isfinite():
        bad = (~values.isfinite()).nonzero()
        if len(bad):
            raise ValueError(f"{name} holds NaN or infinity, first in row {int(bad[0, 0])}")
