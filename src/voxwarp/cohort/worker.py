"""The wrapper around each task in a worker process. A Dask scheduler imports this module too, so it imports little."""

import errno
import os
import pickle
import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from voxwarp import __version__
from voxwarp.errors import ExecutionError, InputError, ResourceError, collect_warnings
from voxwarp.runtime.threads import limit_threads

Task = Callable[[], Any]  # It is pickled, so it should hold paths and not images.

# A worker computes one task at a time with all its threads, while one other task reads or writes files.
MAX_ACTIVE_TASKS = 2
COMPUTE_LOCK = threading.Lock()
_active_task_semaphore = threading.Semaphore(MAX_ACTIVE_TASKS)
_worker_index: ContextVar[int] = ContextVar("worker_index", default=0)


@dataclass(frozen=True)
class TaskResult:
    """The return value of a task, or the one-line message of its failure."""

    value: Any = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    fatal_error: InputError | None = None  # Set if every other task would fail in the same way


def run_task(caller_version: str, pickled_task: bytes, thread_count: int, worker_index: int) -> TaskResult:
    """Run a pickled task with `thread_count` threads. An exception is returned as the error of the result."""
    from voxwarp.kernels.devices import translate_gpu_memory_errors

    if caller_version != __version__:
        message = f"`scheduler`: a worker has voxwarp {__version__}. Install voxwarp {caller_version} on every worker."
        return TaskResult(fatal_error=ExecutionError(message))
    _worker_index.set(worker_index)
    with _active_task_semaphore, collect_warnings() as warnings:
        try:
            task = pickle.loads(pickled_task)
            with limit_threads(thread_count), translate_gpu_memory_errors("fewer `workers`"):
                return TaskResult(task(), warnings=warnings)
        except Exception as error:
            if (error_number := _get_full_disk_errno(error)) is not None:
                message = f"`output`: {os.strerror(error_number)}. Free disk space, and repeat the command to resume."
                return TaskResult(fatal_error=ResourceError(message))
            return TaskResult(error=_format_error(error), warnings=warnings)


def _get_full_disk_errno(error: Exception) -> int | None:
    """Return ENOSPC or EDQUOT if that is why an output could not be written, and otherwise None."""
    error_number = getattr(error.__cause__, "errno", None)
    return error_number if isinstance(error, InputError) and error_number in (errno.ENOSPC, errno.EDQUOT) else None


def _format_error(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError):
        return f"{os.fspath(error.filename or 'the system')}: {error.strerror or error}."
    if isinstance(error, MemoryError):
        return 'Out of memory. Use fewer `workers`, or `preset="fast"`.'
    return f"Internal error in voxwarp: {error!r}. Register this pair alone to see the traceback."


def select_worker_device(device: str) -> str:
    """Return the device of the current task. The visible GPUs are assigned round-robin by worker index."""
    from voxwarp.kernels.devices import is_gpu, list_visible_gpus

    if not is_gpu(device):
        return device
    gpu_indices = list_visible_gpus(device)
    return f"cuda:{gpu_indices[_worker_index.get() % len(gpu_indices)]}"
