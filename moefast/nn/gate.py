from torch import Tensor, nn

from moefast.nn.linear import GroupedMLP
from moefast.nn.norm import RunningMoments
from moefast.ops import entmax


class EntmaxGate(nn.Module):
    """Scores every expert with one MLP on its standardised features: [B, K, F] -> [B, K]."""

    def __init__(self, in_channels: int, hidden_channels: int = 64, alpha: float = 1.38) -> None:
        super().__init__()
        self.alpha = alpha
        self.moments = RunningMoments(1, in_channels)
        self.mlp = GroupedMLP(1, in_channels, hidden_channels, 1)

    def forward(self, features: Tensor) -> Tensor:
        """The features get no gradient."""
        rows = features.detach().flatten(0, 1)[None]
        mean, rstd, _ = self.moments(rows)
        scores = self.mlp(((rows - mean) * rstd).to(rows.dtype))
        return entmax(scores.view(features.shape[:2]).to(features.dtype), self.alpha)
