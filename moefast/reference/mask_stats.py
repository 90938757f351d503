import torch
from torch import Tensor

from moefast.reference.pool import pool


def mask_stats(mask: Tensor, edge_graph: Tensor, num_graphs: int) -> tuple[Tensor, Tensor]:
    experts, edges = mask.shape

    def graph_mean(values: Tensor) -> Tensor:  # [E, F] -> [B, F]
        # In double, or a constant soft mask would vary by rounding and correlate.
        exact = values if values.is_mps else values.double()
        return pool(exact[None], edge_graph, num_graphs, "mean")[0].to(values.dtype)

    keep_rate = graph_mean(mask.T)
    centered = mask.T - keep_rate.index_select(0, edge_graph)
    products = (centered[:, :, None] * centered[:, None]).reshape(edges, experts * experts)
    covariance = graph_mean(products).view(num_graphs, experts, experts)
    variance = covariance.diagonal(dim1=1, dim2=2)
    constant = variance <= 1e-12
    rstd = torch.where(constant, 0, variance.masked_fill(constant, 1).rsqrt())
    return keep_rate, covariance * rstd[:, :, None] * rstd[:, None]
