"""A pool of worker processes on this machine, started by loky.

The workers communicate through pipes, so no port is open. They never import the caller's main module, so a script needs
no `__main__` guard. They exit with the caller, even after `kill -9`.
"""

import multiprocessing
import os
import pickle
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from multiprocessing.connection import Connection

from loky import BrokenProcessPool, ProcessPoolExecutor

from voxwarp.cohort.layout import WorkerLayout
from voxwarp.cohort.local_worker import initialize_worker, submit_and_collect
from voxwarp.cohort.worker import Task, TaskResult
from voxwarp.errors import ExecutionError

_WORKER_ENVIRONMENT = {
    # Workers occupy all cores, so the thread pools of libraries must not add to them. `run_task` sets the limits.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc keeps freed memory for the next pair, which would otherwise incur a page fault for every page.
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    # By default loky restarts a worker that has grown by 300 MB, which would discard its caches and running tasks.
    "LOKY_MAX_MEMORY_LEAK_SIZE": str(sys.maxsize),
    "PYTHONSAFEPATH": "1",  # Files in the working directory must not shadow modules.
}
_daemon_flag_lock = threading.Lock()


class _Worker:
    """One worker process, which starts with its first task and again after it has died.

    Each has its own loky executor, because the death of one process terminates all processes of its executor.
    """

    def __init__(self, index: int, thread_count: int, caller_connection: Connection) -> None:
        self._index = index
        self._thread_count = thread_count
        self._caller_connection = caller_connection
        self._executor: ProcessPoolExecutor | None = None
        self._startup: Future[int] = Future()  # It succeeds once the process is initialised.
        self._unsent_tasks: dict[str, bytes] = {}
        self.task_names: list[str] = []  # Assigned and not yet collected
        self.request: Future[dict[str, TaskResult]] | None = None

    def assign_task(self, name: str, task: Task) -> None:
        self.task_names.append(name)
        self._unsent_tasks[name] = pickle.dumps(task)

    def send_request(self) -> None:
        """Send the newly assigned tasks. `request` completes when any task has finished, or the process has died."""
        executor = self._executor or self._start_process()
        try:
            self.request = executor.submit(submit_and_collect, self._unsent_tasks, self._thread_count, self._index)
        except BrokenProcessPool as error:  # The process has died since the last request.
            self.request = Future()
            self.request.set_exception(error)
        self._unsent_tasks = {}

    def collect_results(self) -> Mapping[str, TaskResult | None]:
        """Return the results of the completed request. If the process has died, all its tasks have the result None."""
        assert self.request is not None
        results: Mapping[str, TaskResult | None]
        try:
            results = self.request.result()
        except BrokenProcessPool as error:
            self.stop_process()
            if self._startup.exception():
                raise ExecutionError(
                    "A worker process terminated while it started. Use fewer `workers`, or check the installation."
                ) from error
            results = dict.fromkeys(self.task_names)
        self.request = None
        self.task_names = [name for name in self.task_names if name not in results]
        return results

    def _start_process(self) -> ProcessPoolExecutor:
        environment = _WORKER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))}
        try:
            self._executor = ProcessPoolExecutor(
                max_workers=1, initializer=initialize_worker, initargs=(self._caller_connection,), env=environment
            )
            with _allow_child_processes():
                self._startup = self._executor.submit(os.getpid)
        except OSError as error:
            raise ExecutionError(
                f"A worker process could not be started ({error.strerror or error}). Use fewer `workers`."
            ) from error
        return self._executor

    def stop_process(self) -> None:
        """Kill the process, and wait until it has exited."""
        if self._executor is not None:
            self._executor.shutdown(kill_workers=True)
            self._executor = None


@contextmanager
def _allow_child_processes() -> Iterator[None]:
    """Within the block, a daemonic process, such as a worker of PyTorch's `DataLoader`, may start processes.

    `multiprocessing` forbids that because the children would be orphaned. Our workers exit with their caller.
    """
    process = multiprocessing.current_process()
    with _daemon_flag_lock:
        is_daemon = process.daemon
        process.daemon = False
        try:
            yield
        finally:
            process.daemon = is_daemon


class LocalPool:
    """The workers of a `WorkerLayout`. They keep their caches between calls of `run_tasks`, until `close`."""

    def __init__(self, layout: WorkerLayout) -> None:
        self._tasks_per_worker = layout.tasks_per_worker
        self._worker_connection, self._caller_connection = multiprocessing.Pipe(duplex=False)
        self._workers = [
            _Worker(index, layout.threads_per_worker, self._worker_connection) for index in range(layout.worker_count)
        ]

    def run_tasks(self, tasks: Mapping[str, Task]) -> Iterator[tuple[str, TaskResult | None]]:
        """Yield each task's name and result in the order of completion. The result is None if its worker died."""
        queue = deque(tasks.items())
        self._dispatch_tasks(queue)
        while workers_by_request := {worker.request: worker for worker in self._workers if worker.request}:
            results: dict[str, TaskResult | None] = {}
            for request in wait(workers_by_request, return_when=FIRST_COMPLETED).done:
                results |= workers_by_request[request].collect_results()
            self._dispatch_tasks(queue)  # First, so that the workers compute while the caller handles the results.
            yield from results.items()

    def _dispatch_tasks(self, queue: deque[tuple[str, Task]]) -> None:
        """Distribute tasks evenly among the workers that have no open request, and send each its next request."""
        ready_workers = [worker for worker in self._workers if worker.request is None]
        for task_count in range(self._tasks_per_worker):
            for worker in ready_workers:
                if queue and len(worker.task_names) == task_count:
                    worker.assign_task(*queue.popleft())
        for worker in ready_workers:
            if worker.task_names:
                worker.send_request()

    def close(self) -> None:
        """Stop all workers, so that none writes to the staging directory while it is removed."""
        self._caller_connection.close()  # All workers exit at once.
        for worker in self._workers:
            worker.stop_process()
        self._worker_connection.close()
