"""One thread pool for all CPU work, and each caller's limit on its thread count.

Numba's own `prange` is avoided: it crashes forked children, aborts under concurrent callers, and sums
in an order that depends on the thread count.
"""

import math
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from importlib import import_module
from numbers import Integral
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from voxwarp.errors import ArgumentError

Item = TypeVar("Item")
Result = TypeVar("Result")

_MIN_POOL_SIZE = 64  # Allows for concurrent callers, and for a thread limit above the core count.
_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")
_thread_budget: ContextVar[int | None] = ContextVar("threads", default=None)
_blas_limit_lock = threading.RLock()
_torch_limit_blocks: list[tuple[int, int]] = []  # The thread ID and the saved count of each open block, oldest first


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(_MIN_POOL_SIZE, os.cpu_count() or 1), "voxwarp")  # Threads start on demand.


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)  # A child inherits the pool, not its threads.


@cache
def _read_cpu_quota() -> float:
    """Return the cgroup's CPU quota in cores. A container may see all cores, but be limited to the time of a few."""
    try:
        quota, period = _QUOTA_FILE.read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # No such file, or "max"
        return math.inf


def count_available_cores() -> int:
    """Return the number of cores that this process may use, given its affinity mask and its cgroup."""
    # `loky.cpu_count` does the same, but importing loky would add about 4% to the import time of a registration.
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(min(core_count, _read_cpu_quota()))


def get_thread_count() -> int:
    """Return the number of threads that the caller may use."""
    return _thread_budget.get() or count_available_cores()


def get_loaded_torch() -> Any:
    """Return torch if it has been imported, or None. Unlike `sys.modules`, this waits for another thread's import."""
    return import_module("torch") if "torch" in sys.modules else None


@contextmanager
def limit_torch_threads(count: int) -> Iterator[None]:
    """Limit torch to `count` threads within the block, if it is loaded."""
    with ExitStack() as stack:
        if torch := get_loaded_torch():
            # A new thread inherits the count that any thread set last, which may be another caller's limit.
            # So a thread's outermost block restores the count that the oldest open block saved.
            thread_id = threading.get_ident()
            current_count = torch.get_num_threads()
            open_blocks = list(_torch_limit_blocks)
            is_nested = any(block_thread_id == thread_id for block_thread_id, _ in open_blocks)
            saved_count = open_blocks[0][1] if open_blocks and not is_nested else current_count
            _torch_limit_blocks.append((thread_id, saved_count))
            stack.callback(_torch_limit_blocks.remove, (thread_id, saved_count))
            stack.callback(torch.set_num_threads, saved_count)
            torch.set_num_threads(count)
        yield


@contextmanager
def set_thread_budget(count: int) -> Iterator[None]:
    """Use `count` threads for this thread's calls to the kernels and to torch within the block."""
    token = _thread_budget.set(count)
    try:
        with limit_torch_threads(count):
            yield
    finally:
        _thread_budget.reset(token)


def require_count(name: str, count: object) -> None:
    """Raise `ArgumentError` unless the parameter `name` is a positive integer."""
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
        raise ArgumentError(f"{name}: expected a positive integer, got {count!r}. Give 1 or more.")


@contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    """Apply the user's thread limit to the kernels, torch and BLAS within the block. None is no change."""
    with ExitStack() as stack:
        if count is not None:
            require_count("threads", count)
            # The BLAS limit is process-wide. An overlapping caller would save the first caller's limit as the
            # original value, and restore it after that caller has left. So only one thread at a time sets it.
            if _blas_limit_lock.acquire(blocking=False):
                stack.callback(_blas_limit_lock.release)
                from threadpoolctl import threadpool_limits

                stack.enter_context(threadpool_limits(int(count), user_api="blas"))
            stack.enter_context(set_thread_budget(int(count)))
        yield


def _run_tasks(queue: SimpleQueue[Callable[[], None]]) -> None:
    """Run tasks until `queue` is empty. If one raises, discard the rest, which stops the other threads too.

    It refers only to the queue, so a cancelled future that is still in a busy pool keeps no volume alive.
    """
    try:
        while True:
            try:
                task = queue.get_nowait()
            except Empty:
                return
            task()
    except BaseException:
        with suppress(Empty):
            while True:
                queue.get_nowait()
        raise


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Return `list(map(function, items))`, computed on the pool. No task starts after an error or Ctrl-C.

    The calling thread runs tasks too, so nested calls cannot deadlock.
    """
    queue: SimpleQueue[Callable[[], None]] = SimpleQueue()
    results: list[Any] = list(items)

    def compute_result(index: int) -> None:
        results[index] = function(results[index])

    for index in range(len(results)):
        queue.put(partial(compute_result, index))
    thread_count = min(get_thread_count(), len(results))
    futures = [_get_pool().submit(copy_context().run, _run_tasks, queue) for _ in range(thread_count - 1)]
    try:
        _run_tasks(queue)
    finally:
        errors = [future.exception() for future in futures if not future.cancel()]
    if error := next(filter(None, errors), None):
        raise error
    return results
