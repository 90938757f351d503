import torch
from torch import Tensor


def pool(x: Tensor, group: Tensor, groups: int, reduce: str) -> Tensor:
    """Reduce the rows of x [K, R, F] by group. Ties share max's gradient; empty groups give 0."""
    group = group.long()
    shape = (x.size(0), groups, x.size(2))
    size = group.new_zeros(groups).index_add(0, group, torch.ones_like(group))[:, None]
    if reduce == "max":
        index = group[:, None].expand_as(x)
        largest = x.new_full(shape, -torch.inf).scatter_reduce(1, index, x, "amax")
        return largest.where(size > 0, 0)
    if reduce == "scatter max":  # as in PyG, a maximum of zero has one more tie
        index = group[:, None].expand_as(x)
        return x.new_zeros(shape).scatter_reduce(1, index, x, "amax", include_self=False)
    total = x.new_zeros(shape).index_add(1, group, x)
    return total / size.clamp(min=1) if reduce == "mean" else total
