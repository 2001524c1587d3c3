"""The workers of a running Dask cluster. Its scheduler imports this module too, so it imports little."""

import itertools
import logging
import pickle
import re
import uuid
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from distributed import Client, KilledWorker, as_completed, get_worker

from voxwarp import __version__
from voxwarp.cohort.worker import Task, TaskResult, run_task
from voxwarp.errors import ExecutionError

logger = logging.getLogger(__name__)

_MAX_SUBMITTED_TASKS = 1000  # The scheduler's memory must not grow with the size of the study.
_CONNECT_TIMEOUT_SECONDS = 10
_MAX_CAUSE_LENGTH = 200


class ClusterPool:
    """A connection to `scheduler`: the address of a Dask cluster, the cluster itself, or a client of it."""

    def __init__(self, scheduler: Any) -> None:
        self._owns_client = not isinstance(scheduler, Client)
        self._client = _connect_client(scheduler) if self._owns_client else scheduler
        if worker_count := len(self._client.nthreads()):
            logger.info("Workers: %d", worker_count)
        else:
            logger.info("The cluster has no workers yet. Waiting for them.")

    def run_tasks(self, tasks: Mapping[str, Task]) -> Iterator[tuple[str, TaskResult | None]]:
        """Yield each task's name and result in the order of completion. The result is None if its worker died."""
        names_by_key = {}

        def submit_task(name: str) -> Any:
            call = partial(_run_task_on_worker, __version__, pickle.dumps(tasks[name]))
            future = self._client.submit(call, key=f"voxwarp-{uuid.uuid4().hex}")
            names_by_key[future.key] = name
            return future

        unsubmitted = map(submit_task, tasks)
        futures = as_completed(itertools.islice(unsubmitted, _MAX_SUBMITTED_TASKS), loop=self._client.loop)
        for future in futures:
            result = _get_result(future)
            future.release()
            futures.update(itertools.islice(unsubmitted, 1))
            yield names_by_key.pop(future.key), result

    def close(self) -> None:
        """Close the connection, unless the client is the caller's."""
        if self._owns_client:
            self._client.close()


def _connect_client(scheduler: Any) -> Any:
    try:
        return Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise ExecutionError(
            f"`scheduler`: no Dask scheduler responds at {scheduler}. Give the address that it printed at start-up."
        ) from error


def _get_result(future: Any) -> TaskResult | None:
    try:
        return future.result()
    except KilledWorker:
        return None
    except Exception as error:
        cause = " ".join(repr(error).split())[:_MAX_CAUSE_LENGTH]
        raise ExecutionError(
            f"The Dask cluster failed ({cause}). "
            "Check that it is running and has voxwarp installed, then repeat the command to resume."
        ) from error


def _run_task_on_worker(caller_version: str, pickled_task: bytes) -> TaskResult:
    """Run a task with all threads of the current Dask worker, whose index is the number at the end of its name."""
    worker = get_worker()
    index_match = re.search(r"\d+$", str(worker.name))
    return run_task(caller_version, pickled_task, worker.state.nthreads, int(index_match[0]) if index_match else 0)
