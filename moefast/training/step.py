"""One optimisation step."""

import torch
from torch import Tensor

from moefast.data.graphs import GraphBatch
from moefast.models import Method


def train_step(
    model: Method, optimizer: torch.optim.Optimizer, batch: GraphBatch
) -> dict[str, Tensor]:
    """Returns the loss's terms, still on the device."""
    assert batch.y is not None
    optimizer.zero_grad()
    loss = model.loss(model(batch), batch.y)
    loss.total.backward()
    optimizer.step()
    return {name: value.detach() for name, value in loss._asdict().items()}
