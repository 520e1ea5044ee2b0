"""Data-parallel training in the processes that `torchrun` starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed
from torch import Tensor

from pinsage.system.console import logger

T = TypeVar("T")

# The other ranks wait in a collective while rank 0 validates, builds the item-item statistics and
# fits the ensemble. On a large catalog that exceeds the default timeout (10 minutes under NCCL).
# A failed rank does not depend on the timeout, because `torchrun` then terminates the others.
COLLECTIVE_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class DistributedContext:
    """This process's role among those that train one model. Rank 0 evaluates, logs and writes."""

    rank: int = 0
    distributed: bool = False

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def log_on_main_process(self, message: str) -> None:
        """Log `message` at level INFO, on rank 0 only."""
        if self.is_main_process:
            logger.info(message)

    def broadcast_object(self, value: T) -> T:
        """Return rank 0's `value` on every rank."""
        objects = [value]
        if self.distributed:
            torch.distributed.broadcast_object_list(objects)
        return objects[0]

    def wrap_ddp(self, model: torch.nn.Module) -> torch.nn.Module:
        """Wrap `model` so that its gradients are averaged over the ranks, if there are several."""
        if not self.distributed:
            return model
        return torch.nn.parallel.DistributedDataParallel(model)

    def all_reduce_mean(self, value: Tensor) -> float:
        """Return the mean of the scalar `value` over the ranks."""
        if self.distributed:
            value = value / torch.distributed.get_world_size()
            torch.distributed.all_reduce(value)
        return float(value)


@contextmanager
def init_distributed(device: torch.device) -> Iterator[DistributedContext]:
    """Join the process group if `torchrun` started this process: NCCL on a GPU, otherwise gloo."""
    if "LOCAL_RANK" not in os.environ:
        yield DistributedContext()
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    try:
        yield DistributedContext(torch.distributed.get_rank(), distributed=True)
    finally:
        torch.distributed.destroy_process_group()
