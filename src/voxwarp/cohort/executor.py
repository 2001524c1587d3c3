"""Execution of one task per image in worker processes, such that a task that fails or crashes affects no other."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

from voxwarp.cohort.layout import WorkerLayout, estimate_task_bytes
from voxwarp.cohort.worker import Task, TaskResult
from voxwarp.errors import ArgumentError
from voxwarp.kernels.devices import get_free_memory, is_gpu, list_visible_gpus
from voxwarp.runtime.threads import require_count

logger = logging.getLogger(__name__)

_WORKER_DIED = TaskResult(
    error="The worker process died, also in a retry without other tasks. "
    'It may have run out of memory: try `workers=1` or `preset="fast"`.'
)


class WorkerPool(Protocol):
    """Worker processes on this machine or on a cluster."""

    def run_tasks(self, tasks: Mapping[str, Task]) -> Iterator[tuple[str, TaskResult | None]]:
        """Yield each task's name and result in the order of completion. The result is None if its worker died."""

    def close(self) -> None:
        """Release the workers."""


@dataclass(frozen=True)
class ExecutorConfig:
    """The validated options that select where tasks run."""

    scheduler: Any = None  # The address of a running Dask cluster, the cluster itself, or a client of it
    worker_count: int | None = None
    thread_count: int | None = None  # The total of all workers
    device: str = "auto"

    def __post_init__(self) -> None:
        if is_gpu(self.device) and self.scheduler is None:
            list_visible_gpus(self.device)
        is_address = isinstance(self.scheduler, str | None)
        if not (is_address or hasattr(self.scheduler, "scheduler_address") or hasattr(self.scheduler, "submit")):
            raise ArgumentError(
                f"scheduler: got {type(self.scheduler).__name__}. Give an address, a cluster or a client."
            )
        for name, count in (("workers", self.worker_count), ("threads", self.thread_count)):
            if count is None:
                continue
            require_count(name, count)
            if self.scheduler is not None:
                raise ArgumentError(f"`{name}`: applies to this machine, but `scheduler` has its own workers. Omit it.")


class TaskExecutor:
    """A context manager that runs tasks. The workers start with the first task, so a finished study starts none.

    `image_paths` and `uses_model` determine how much memory a local worker needs.
    """

    def __init__(self, config: ExecutorConfig, image_paths: Sequence[Path] = (), uses_model: bool = False) -> None:
        self._config = config
        self._image_paths = image_paths
        self._uses_model = uses_model
        self._pool: WorkerPool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        if self._pool is not None:
            self._pool.close()

    def run(self, tasks: Mapping[str, Task]) -> Iterator[tuple[str, TaskResult]]:
        """Yield each task's name and result in the order of completion.

        Another task may have caused the death of a worker, so its tasks are retried at the end, one at a time.
        """
        interrupted_names = []
        for name, result in self._run_once(tasks):
            if result is None:
                interrupted_names.append(name)
            else:
                yield name, result
        for name in interrupted_names:
            [(_, result)] = self._run_once({name: tasks[name]})
            yield name, result or _WORKER_DIED

    def _run_once(self, tasks: Mapping[str, Task]) -> Iterator[tuple[str, TaskResult | None]]:
        if not tasks:
            return
        if self._pool is None:
            self._pool = self._open_pool(len(tasks))
        for name, result in self._pool.run_tasks(tasks):
            if result and result.fatal_error:
                raise result.fatal_error
            yield name, result

    def _open_pool(self, task_count: int) -> WorkerPool:
        config = self._config
        if config.scheduler is not None:
            from voxwarp.cohort.cluster import ClusterPool

            return ClusterPool(config.scheduler)
        from voxwarp.cohort.local import LocalPool

        gpu_indices = list_visible_gpus(config.device) if is_gpu(config.device) else []
        layout = WorkerLayout.for_this_machine(
            estimate_task_bytes(self._image_paths, self._uses_model, bool(gpu_indices)),
            task_count,
            config.worker_count,
            config.thread_count,
            [get_free_memory(f"cuda:{index}") for index in gpu_indices],
        )
        logger.info("Workers: %d; threads per worker: %d", layout.worker_count, layout.threads_per_worker)
        return LocalPool(layout)
