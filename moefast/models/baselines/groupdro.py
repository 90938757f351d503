"""Group distributionally robust optimisation: riskier environments weigh more."""

from typing import ClassVar

from torch import Tensor

from moefast.models.backbone_method import mean
from moefast.models.baselines.common import PenaltyConfig, tuned
from moefast.models.baselines.erm import ERM, Labelled
from moefast.models.method import SearchSpace


class GroupDRO(ERM):
    Config = PenaltyConfig
    needs_environments = True
    presets = tuned("penalty_weight", 0.001, 0.1, 0.01, 0.1, 0.01, 0.001, 0.1)
    search_space: ClassVar[SearchSpace] = {"penalty_weight": [0.001, 0.01, 0.1]}

    def penalty(self, seen: Labelled) -> Tensor:
        """The weighted risk takes the plain one's place. `penalty_weight` is the step size eta."""
        risks = seen.by_environment(seen.losses)
        weights = (self.config.penalty_weight * risks.detach()).softmax(0)
        return (weights * risks).sum() - mean(seen.losses)
