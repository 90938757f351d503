"""What a study searches, and the settings of its next trial."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import fields
from itertools import count
from typing import Any

from moefast.common.checks import check_choice
from moefast.common.optional import optional_import
from moefast.models import METHODS
from moefast.models.method import SearchSpace
from moefast.runs.config import option_names

ROUND = 10  # trials that learn from the same earlier ones, and so can run at once
GUIDED_TRIES = 5  # after so many proposals that were tried before, a setting is drawn at random
SPACES: dict[str, SearchSpace] = {
    "graph": {"lr": [1e-3, 5e-4, 1e-4], "batch_size": [32, 64, 128, 256, 512]},
    "node": {"lr": [1e-2, 5e-3, 1e-3]},
}


def open_space(method: str, level: str, fixed: dict[str, Any]) -> SearchSpace:
    """The method's space and the loop's, without the options that are `fixed`."""
    own = METHODS[method].search_space
    for name, values in own.items():
        check_choice(f"option in the search_space of {method}", name, option_names(method))
        if not _is_range(values) and not (isinstance(values, list) and values):
            wanted = "a list of values, or a range (low, high)"
            raise ValueError(f"{name} in search_space must be {wanted}, got {values!r}")
    space = own | SPACES[level] | own  # the order decides the draws
    if missed := [name for name in _added_options(method) if name not in space | fixed]:
        advice = f"list values to try in the search_space of {method}"
        warnings.warn(f"{', '.join(missed)} is not searched: {advice}", stacklevel=2)
    if not (left := {name: values for name, values in space.items() if name not in fixed}):
        raise ValueError(f"the flags fix all that is searched: {', '.join(space)}")
    return left


def _is_range(values: Any) -> bool:
    is_pair = isinstance(values, tuple) and len(values) == 2
    return is_pair and all(type(end) in (int, float) for end in values) and values[0] < values[1]


def _added_options(method: str) -> list[str]:
    """Those of a user's method that the built-in one beneath it lacks."""
    built_in = [METHODS[name] for name in METHODS.keys() - METHODS.own().keys()]
    base = next((cls for cls in METHODS[method].__mro__ if cls in built_in), METHODS[method])
    inherited = {field.name for field in fields(base.Config)}
    return [f.name for f in fields(METHODS[method].Config) if f.name not in inherited]


def distributions(space: SearchSpace) -> dict[str, Any]:
    """Optuna's, by the option."""
    return {name: _distribution(values) for name, values in space.items()}


def _distribution(values: Any) -> Any:
    kinds = optional_import("optuna.distributions", "tune")
    if isinstance(values, list):
        return kinds.CategoricalDistribution(list(dict.fromkeys(values)))
    low, high = values
    if type(low) is type(high) is int:
        return kinds.IntDistribution(low, high)
    if low > 0 and high >= 100 * low:
        return kinds.FloatDistribution(low, high, log=True)
    in_hundredths = (round(low, 2), round(high, 2)) == values
    return kinds.FloatDistribution(low, high, step=0.01 if in_hundredths else None)


def is_exhausted(space: SearchSpace, trials: Sequence[Any]) -> bool:
    settings = math.prod(map(_size, distributions(space).values()))
    return len({_key(trial.params) for trial in trials}) >= settings


def untried_settings(space: SearchSpace, trials: Sequence[Any], direction: Any) -> Any:
    """Those of the next trial. They follow from its position and the earlier rounds' scores,
    whichever process asks. None if those scores are not all in, or all have been tried."""
    optuna, wanted = optional_import("optuna", "tune"), distributions(space)
    position, tried = len(trials), {_key(trial.params) for trial in trials}
    earlier = trials[: position // ROUND * ROUND]
    if is_exhausted(space, trials) or not all(trial.state.is_finished() for trial in earlier):
        return None
    known = [trial for trial in earlier if trial.value is not None]
    samplers = optuna.samplers.TPESampler(seed=position), optuna.samplers.RandomSampler(position)
    for attempt in count():
        guided = attempt < GUIDED_TRIES
        scratch = optuna.create_study(direction=direction, sampler=samplers[not guided])
        scratch.add_trials(known if guided else [])
        if _key(settings := scratch.ask(wanted).params) not in tried:
            return settings


def _key(settings: dict[str, Any]) -> frozenset[tuple[str, Any]]:
    """Samplers round a step's multiples differently."""
    return frozenset((n, f"{x:.12g}" if type(x) is float else x) for n, x in settings.items())


def _size(distribution: Any) -> float:
    if hasattr(distribution, "choices"):
        return len(distribution.choices)
    step = distribution.step
    return round((distribution.high - distribution.low) / step) + 1 if step else math.inf
