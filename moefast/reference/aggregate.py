from torch import Tensor

from moefast.reference.pool import pool


def aggregate(
    x: Tensor,  # [1 or K, N, F]
    edge_weight: Tensor | None,  # [K, E]
    self_weight: Tensor | None,  # [K]
    edge_attr: Tensor | None,  # [1 or K, E, F]
    node_weight: Tensor | None,  # [K, N]
    source: Tensor,
    target: Tensor,
    reduce: str,
) -> Tensor:
    if node_weight is not None:
        x = x * node_weight.detach()[..., None]
    messages = x.index_select(1, source)
    if edge_attr is not None:
        messages = (messages + edge_attr).relu()
    if edge_weight is not None:
        messages = messages * edge_weight[..., None]
    out = pool(messages, target, x.size(1), reduce)
    return out if self_weight is None else out + self_weight[:, None, None] * x
