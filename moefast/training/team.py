"""The processes that train one run together. Only the leader reads and writes its folder."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from inspect import signature
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from moefast.common.checks import usable_device
from moefast.models import Method

T = TypeVar("T")
_RENAMED = "forward_sync_buffers" in signature(DistributedDataParallel).parameters  # in PyTorch
_SYNC_BUFFERS = "forward_sync_buffers" if _RENAMED else "broadcast_buffers"


class _Objective(nn.Module):
    def __init__(self, model: Method) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any, phase: int) -> Any:
        loss = self.model.training_loss(batch, phase)
        if loss.total.requires_grad:
            return loss
        # The other ranks wait for this one's backward pass.
        trained = next(p for p in self.model.parameters() if p.requires_grad)
        return loss._replace(total=loss.total + 0 * trained.sum())


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def from_leader(self, make: Callable[[], T]) -> T:
        found: list[Any] = [make() if self.is_leader else None]
        if self.size > 1:
            distributed.broadcast_object_list(found)
        return found[0]

    def gather(self, part: T) -> list[T]:
        parts = [part] * self.size
        if self.size > 1:
            distributed.all_gather_object(parts, part)
        return parts

    def share_of_batches(self, order: Tensor, batch_size: int) -> tuple[Tensor, int]:
        """This rank's graphs of every batch, and their number.

        A last batch that does not divide is filled from the start, so all ranks take each step.
        """
        filled = order[torch.arange(-(-len(order) // self.size) * self.size) % len(order)]
        return filled[self.rank :: self.size], batch_size // self.size

    def synchronised(self, model: Method) -> Callable[[Any, int], Any]:
        """The model's training loss, averaging the gradients of what trains at present."""
        if self.size == 1:
            return model.training_loss
        options: dict[str, Any] = {_SYNC_BUFFERS: False, "find_unused_parameters": not model.static}
        return DistributedDataParallel(_Objective(model), **options)

    def share_buffers(self, model: nn.Module) -> None:
        for buffer in model.buffers() if self.size > 1 else ():
            distributed.broadcast(buffer, 0)


@contextmanager
def launched_team(device: torch.device) -> Iterator[tuple[Team, torch.device]]:
    """Under torchrun, this process's place and its own GPU; otherwise a team of one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield Team(), device
        return
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(usable_device(device))
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    team = Team(distributed.get_rank(), distributed.get_world_size())
    try:
        with redirect_stdout(sys.stdout if team.is_leader else None):
            yield team, device
    finally:
        distributed.destroy_process_group()
