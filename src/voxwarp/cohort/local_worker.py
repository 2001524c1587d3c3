"""The code that `local.LocalPool` calls in each of its worker processes."""

import os
import signal
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from multiprocessing.connection import Connection

from voxwarp import __version__
from voxwarp.cohort.worker import MAX_ACTIVE_TASKS, TaskResult, run_task

_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2

_task_threads = ThreadPoolExecutor(MAX_ACTIVE_TASKS, "voxwarp-task")
_task_names: dict[Future[TaskResult], str] = {}


def initialize_worker(caller_connection: Connection) -> None:
    """Prepare a new worker process, which exits as soon as the other end of `caller_connection` is closed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, and the caller handles it.
    threading.Thread(target=_exit_on_disconnect, args=(caller_connection,), daemon=True).start()
    # Errors and warnings are returned in each `TaskResult`. Output of libraries would corrupt the caller's display.
    null_descriptor = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_descriptor, _STDOUT_DESCRIPTOR)
    os.dup2(null_descriptor, _STDERR_DESCRIPTOR)


def _exit_on_disconnect(caller_connection: Connection) -> None:
    """Block until the pipe closes, then exit. The operating system also closes it after `kill -9` of the caller."""
    with suppress(EOFError, OSError):
        caller_connection.recv_bytes()
    os._exit(0)


def submit_and_collect(pickled_tasks: dict[str, bytes], thread_count: int, worker_index: int) -> dict[str, TaskResult]:
    """Start `pickled_tasks`, wait until any task of this worker has finished, and return the finished ones by name.

    loky runs one call at a time in a process. Tasks continue in threads between the calls, so that one task's reading
    and writing overlap with another's computation.
    """
    for name, pickled_task in pickled_tasks.items():
        _task_names[_task_threads.submit(run_task, __version__, pickled_task, thread_count, worker_index)] = name
    finished = wait(_task_names, return_when=FIRST_COMPLETED).done
    return {_task_names.pop(future): future.result() for future in finished}
