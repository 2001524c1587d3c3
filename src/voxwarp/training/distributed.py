"""Data-parallel training under `torchrun`: each process computes the gradient of some of a step's pairs.

Gradients are summed explicitly, not by the hooks of `DistributedDataParallel`, because a process works on its pairs
in several threads at once, and because a pair without labels leaves some parameters unused.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from torch import Tensor, distributed

from voxwarp.kernels.devices import Device
from voxwarp.runtime.threads import count_available_cores

_TIMEOUT = timedelta(days=1)  # The other processes wait while the main process prepares the dataset.


@dataclass(frozen=True)
class DistributedContext:
    """The position of this process in its process group. The default is a single process."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        """Whether this is the process that prepares the dataset, validates and writes files."""
        return self.rank == 0

    @property
    def core_count(self) -> int | None:
        """The machine's cores divided among its processes, or None for a single process."""
        if self.world_size == 1:
            return None
        return max(count_available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)

    def select_device(self, device: Device) -> Device:
        """Return the device of this process. `cuda` without an index gives each process of a machine its own GPU."""
        if self.world_size > 1 and str(device).lower() == "cuda":
            return f"cuda:{os.environ.get('LOCAL_RANK', self.rank)}"
        return device

    def broadcast_value[T](self, value: T) -> T:
        """Return the `value` of the main process, for which the other processes wait."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def wait_for_main_process(self) -> None:
        """Block until the main process has called this method."""
        self.broadcast_value(None)

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Replace `values` by their sum over all processes, and return them."""
        if self.world_size > 1:
            distributed.all_reduce(values)
        return values


@contextmanager
def initialize_process_group(use_gpus: bool) -> Iterator[DistributedContext]:
    """Yield the context of this process. Under `torchrun`, a process group is created unless the caller has one."""
    is_under_torchrun = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    owns_group = is_under_torchrun and not distributed.is_initialized()
    if owns_group:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if use_gpus else "gloo", timeout=_TIMEOUT)
    try:
        if distributed.is_initialized():
            yield DistributedContext(distributed.get_rank(), distributed.get_world_size())
        else:
            yield DistributedContext()
    finally:
        if owns_group:
            distributed.destroy_process_group()
