from torch import Tensor
from torch.nn.functional import leaky_relu

from moefast.reference.pool import pool


def attention(
    source_score: Tensor,  # [K, N]
    target_score: Tensor,  # [K, N]
    edge_score: Tensor | None,  # [K, E]
    source: Tensor,
    target: Tensor,
    slope: float,
) -> Tensor:
    scores = source_score.index_select(1, source) + target_score.index_select(1, target)
    scores = leaky_relu(scores if edge_score is None else scores + edge_score, slope)

    def over_incoming(values: Tensor, reduce: str) -> Tensor:
        return pool(values[..., None], target, source_score.size(1), reduce)[:, target, 0]

    weights = (scores - over_incoming(scores.detach(), "max")).exp()
    return weights / over_incoming(weights, "sum")
