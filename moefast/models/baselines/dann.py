"""Domain-adversarial training: the embedding should not give away the environment."""

from typing import ClassVar

from torch import Tensor, nn

from moefast.models.baselines.common import PenaltyConfig, ramp, reverse_gradient, tuned
from moefast.models.baselines.erm import ERM, Labelled
from moefast.models.method import SearchSpace


class DANN(ERM):
    Config = PenaltyConfig
    needs_environments = True
    presets = tuned("penalty_weight", 0.1, 0.001, 0.01, 0.1, 1, 0.1, 0.01)
    search_space: ClassVar[SearchSpace] = {"penalty_weight": [0.001, 0.01, 0.1, 1.0]}

    def build(self) -> None:
        super().build()
        self.discriminator = nn.Linear(self.config.hidden_channels, self.num_environments)

    def penalty(self, seen: Labelled) -> Tensor:
        guesses = self.discriminator(reverse_gradient(seen.embedding, ramp(self.progress)))
        return self.config.penalty_weight * nn.functional.cross_entropy(guesses, seen.environments)
