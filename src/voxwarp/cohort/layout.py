"""The number of local worker processes and threads, from the available cores and memory."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from voxwarp.cohort.worker import MAX_ACTIVE_TASKS
from voxwarp.errors import InputError, collect_warnings
from voxwarp.io.identity import list_input_files
from voxwarp.io.images.dispatch import read_grid
from voxwarp.runtime.threads import count_available_cores

# The components of the peak memory of one registration
_PROCESS_BYTES = 0.25 * 2**30
_MODEL_BYTES = 0.25 * 2**30
_CUDA_BYTES = 1.2 * 2**30  # PyTorch and its CUDA context
_BYTES_PER_VOXEL = 75

_OVERLAP_MEMORY_FACTOR = 1.6  # The peak of a worker that reads one pair while it computes another, relative to one pair
_USABLE_MEMORY_FRACTION = 0.8
_MAX_WORKERS_PER_GPU = 4
_INSPECTED_FILE_COUNT = 3


@dataclass(frozen=True)
class WorkerLayout:
    """The size of a pool of local workers."""

    worker_count: int
    threads_per_worker: int
    tasks_per_worker: int  # The number of pairs that a worker holds in memory

    @classmethod
    def from_capacity(
        cls, core_count: int, memory_bytes: float, task_bytes: float, task_count: int, worker_count: int | None
    ) -> "WorkerLayout":
        """Return a layout with `worker_count` workers, or by default one per core, which has the highest throughput.

        If the memory or the number of tasks allows fewer workers, they divide the cores among them.
        """
        max_overlapping_workers = int(memory_bytes / (_OVERLAP_MEMORY_FACTOR * task_bytes))
        worker_count = min(worker_count or max(min(core_count, max_overlapping_workers), 1), task_count)
        tasks_per_worker = MAX_ACTIVE_TASKS if worker_count <= max_overlapping_workers else 1
        return cls(worker_count, max(core_count // worker_count, 1), tasks_per_worker)

    @classmethod
    def for_this_machine(
        cls,
        task_bytes: float,
        task_count: int,
        worker_count: int | None,
        thread_count: int | None,
        gpu_free_bytes: Sequence[int] = (),
    ) -> "WorkerLayout":
        """Return the layout for this machine, within its CPU affinity and cgroup limits.

        A GPU is shared by several workers, because each spends much of its time reading and writing.
        """
        from distributed.system import memory_limit

        core_count = thread_count or count_available_cores()
        memory_bytes = _USABLE_MEMORY_FRACTION * min(memory_limit(), psutil.virtual_memory().available)
        layout = cls.from_capacity(core_count, memory_bytes, task_bytes, task_count, worker_count)
        if worker_count or not gpu_free_bytes:
            return layout
        gpu_capacity = int(min(gpu_free_bytes) // (_OVERLAP_MEMORY_FACTOR * task_bytes))
        max_worker_count = len(gpu_free_bytes) * min(max(gpu_capacity, 1), _MAX_WORKERS_PER_GPU)
        worker_count = min(layout.worker_count, max_worker_count)
        return cls.from_capacity(core_count, memory_bytes, task_bytes, task_count, worker_count)


def estimate_task_bytes(image_paths: Sequence[Path], uses_model: bool, uses_gpu: bool) -> float:
    """Return the peak memory of a worker with one task, from the grids of the largest files in `image_paths`."""
    voxel_count = 0
    for path in sorted(set(image_paths), key=_get_input_size, reverse=True)[:_INSPECTED_FILE_COUNT]:
        with suppress(InputError), collect_warnings():  # The task that reads the image reports these.
            voxel_count = max(voxel_count, read_grid(path).size)
    return _PROCESS_BYTES + _MODEL_BYTES * uses_model + _CUDA_BYTES * uses_gpu + _BYTES_PER_VOXEL * voxel_count


def _get_input_size(path: Path) -> int:
    """Return the size in bytes of the files of an input, or 0 if they cannot be listed."""
    with suppress(OSError):
        return sum(file.stat().st_size for file in list_input_files(path))
    return 0
