"""Invariant risk minimisation: no environment should gain from rescaling the logits."""

from typing import ClassVar

import torch
from torch import Tensor

from moefast.models.backbone_method import mean
from moefast.models.baselines.common import PenaltyConfig, tuned
from moefast.models.baselines.erm import ERM, Labelled
from moefast.models.method import SearchSpace


class IRM(ERM):
    Config = PenaltyConfig
    needs_environments = True
    presets = tuned("penalty_weight", 1, 0.1, 0.1, 0.1, 0.1, 10, 10)
    search_space: ClassVar[SearchSpace] = {"penalty_weight": [0.1, 1.0, 10.0, 100.0]}

    @torch.enable_grad()
    def penalty(self, seen: Labelled) -> Tensor:
        scale = seen.logits.new_ones(len(seen.logits), 1, requires_grad=True)
        total = self.errors(seen.logits * scale, seen.y).sum()
        (slopes,) = torch.autograd.grad(total, scale, create_graph=True)
        return self.config.penalty_weight * mean(seen.by_environment(slopes[:, 0]).square())
