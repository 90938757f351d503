"""Choosing among a product's configurations, by timing them once on this model of GPU."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache

import torch
import triton
from torch import Tensor
from triton.testing import do_bench

from moefast.common import VERSION, choices
from moefast.common.checks import KernelFailure
from moefast.common.storage import cache_folder, checksum

TOLERANCE = 0.02  # of a result's norm; it allows for bfloat16


def choose(
    product: str, names: Sequence[str], run: Callable[[str], None], results: Sequence[Tensor]
) -> str:
    """The run's choice, else the cached one, else the fastest of `names` that agrees with the
    first. `run(name)` fills the `results`."""
    cached = _cached_for(results[0].device)
    known = (each.names.get(product) for each in (*choices.of_runs, cached))
    name = next((each for each in known if each in names), None)
    if name is None:
        if not can_time(results[0].device):
            return names[0]
        cached.keep(product, name := _fastest(product, names, run, results))
    for run_choices in choices.of_runs:
        name = run_choices.agree(product, name, names)
    return name


def can_time(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.cuda.is_current_stream_capturing()


def milliseconds(work: Callable[[], None]) -> float:
    return do_bench(work, warmup=2, rep=10, return_mode="median")


@cache
def _cached_for(device: torch.device) -> choices.Choices:
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "interpreter"
    about = f"{card} {VERSION} {torch.__version__} {triton.__version__}"
    return choices.CachedChoices(cache_folder() / f"kernel-choices-{checksum({}, about)}.json")


def _fastest(
    product: str, names: Sequence[str], run: Callable[[str], None], results: Sequence[Tensor]
) -> str:
    run(names[0])
    expected = [result.to(torch.float32, copy=True) for result in results]
    if not all(each.isfinite().all() for each in expected):
        return names[0]
    times = {}
    for name in names:
        try:
            for result in results:
                result.fill_(torch.nan)  # so that what is not written cannot agree
            run(name)
            for got, wanted in zip(results, expected, strict=True):
                if not (got - wanted).norm() <= TOLERANCE * wanted.norm():
                    raise KernelFailure("its result differs")
            times[name] = milliseconds(lambda: run(name))  # noqa: B023
        except (KernelFailure, torch.OutOfMemoryError) as error:
            warnings.warn(f"{name} is left out for {product}: {error}", stacklevel=2)
    return min(times, key=times.__getitem__, default=names[0])
