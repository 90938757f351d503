"""One optimisation step, during which the host never waits for the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from moefast.data.graphs import GraphBatch
from moefast.models import Method

PRECISIONS = ("float32", "tf32", "bfloat16")


def fused_adam(model: nn.Module, rate: float, weight_decay: float) -> torch.optim.Adam:
    """On a GPU the rate is a device tensor, so that it can change between a graph's replays."""
    first = next(model.parameters())
    lr = torch.tensor(rate, device=first.device) if first.is_cuda else rate
    return torch.optim.Adam(
        model.parameters(), lr, weight_decay=weight_decay, fused=True, capturable=first.is_cuda
    )


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def train_step(
    model: Method,
    optimizer: torch.optim.Optimizer,
    batch: GraphBatch,
    precision: str = "float32",
    network: nn.Module | None = None,
) -> dict[str, Tensor]:
    """Returns the loss's terms, still on the device. `network` is a wrapper of the model."""
    optimizer.zero_grad()
    device, half = batch.x.device.type, precision == "bfloat16"
    with _tf32(precision == "tf32"):
        # A cached cast would outlive the capture of a CUDA graph.
        with torch.autocast(device, torch.bfloat16, enabled=half, cache_enabled=False):
            loss = model.loss((network or model)(batch), batch.y)
        loss.total.backward()
    optimizer.step()
    return {name: value.detach() for name, value in loss._asdict().items()}


@contextmanager
def _tf32(enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    products = torch.backends.cuda.matmul
    previous, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        yield
    finally:
        products.fp32_precision = previous
