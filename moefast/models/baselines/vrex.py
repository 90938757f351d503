"""Variance risk extrapolation: the environments should have equal risks."""

from typing import ClassVar

from torch import Tensor

from moefast.models.baselines.common import PenaltyConfig, tuned, variance
from moefast.models.baselines.erm import ERM, Labelled
from moefast.models.method import SearchSpace


class VREx(ERM):
    Config = PenaltyConfig
    needs_environments = True
    presets = tuned("penalty_weight", 100, 1, 1, 1000, 1, 100, 100)
    search_space: ClassVar[SearchSpace] = {"penalty_weight": [1.0, 10.0, 100.0, 1000.0]}

    def penalty(self, seen: Labelled) -> Tensor:
        return self.config.penalty_weight * variance(seen.by_environment(seen.losses))
