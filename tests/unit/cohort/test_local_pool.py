"""Local workers, as real processes that are killed."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import psutil
import pytest
import worker_tasks
from studies import has_exited, wait_until
from torch.utils.data import DataLoader

from voxwarp.cohort.executor import ExecutorConfig, TaskExecutor
from voxwarp.cohort.layout import WorkerLayout
from voxwarp.cohort.local import LocalPool
from voxwarp.errors import ExecutionError
from voxwarp.runtime.threads import get_thread_count


@pytest.fixture(scope="module")
def pool():
    """Two workers with three threads and two concurrent tasks each."""
    with closing(LocalPool(WorkerLayout(2, 3, 2))) as pool:
        yield pool


def run_copies(pool, task, count):
    """Run `task` `count` times, and return the values in the order of submission."""
    results = dict(pool.run_tasks({str(index): task for index in range(count)}))
    assert [result.error for result in results.values()] == [None] * count
    return [results[str(index)].value for index in range(count)]


def run_with_one_worker(task):
    with TaskExecutor(ExecutorConfig(worker_count=1)) as executor:
        return dict(executor.run({"task": task}))["task"]


def get_worker_and_caller_pids(_batch=None):
    return run_with_one_worker(os.getpid).value, os.getpid()


def test_each_worker_gets_a_task_before_any_gets_two(pool):
    assert len(set(run_copies(pool, os.getpid, 2))) == 2


def test_two_tasks_overlap_in_each_worker(pool):
    assert run_copies(pool, worker_tasks.wait_for_second_task, 4) == [None] * 4


def test_task_has_the_threads_of_the_layout(pool):
    assert run_copies(pool, get_thread_count, 1) == [3]


def test_workers_use_different_gpus(pool):
    assert run_copies(pool, worker_tasks.select_device_among_two_gpus, 2) == ["cuda:0", "cuda:1"]


def test_workers_keep_freed_memory(pool):
    assert run_copies(pool, partial(os.getenv, "MALLOC_TRIM_THRESHOLD_"), 1) == [str(2**30)]


def test_workers_and_caller_open_no_port():
    earlier_connections = psutil.Process().net_connections()
    with closing(LocalPool(WorkerLayout(1, 1, 1))) as pool:
        [pid] = run_copies(pool, os.getpid, 1)
        assert psutil.Process(pid).net_connections("all") == []
        assert set(psutil.Process().net_connections()) <= set(earlier_connections)


def test_worker_that_grows_keeps_its_cache(pool):
    """By default, loky checks once a second whether a worker has grown by 300 MB, and then restarts it."""
    for expected_count, (byte_count, seconds) in enumerate([(0, 0), (400 * 10**6, 1.1), (0, 0)], 1):
        assert run_copies(pool, partial(worker_tasks.grow_cache, byte_count, seconds), 1) == [expected_count]


def test_task_that_kills_its_worker_fails_alone():
    # The killed worker also holds another task, which succeeds in its retry.
    tasks = {"killer": worker_tasks.kill_process}
    tasks |= {str(index): partial(worker_tasks.return_after, 0.2, index) for index in range(6)}
    with TaskExecutor(ExecutorConfig(worker_count=2)) as executor:
        results = dict(executor.run(tasks))
    assert "died, also in a retry" in results.pop("killer").error
    assert {name: result.value for name, result in results.items()} == {str(index): index for index in range(6)}


def test_task_succeeds_if_its_worker_dies_once(tmp_path):
    assert run_with_one_worker(partial(worker_tasks.kill_process_once, tmp_path / "marker")).value == "recovered"


def test_worker_that_is_killed_while_idle_is_replaced():
    with TaskExecutor(ExecutorConfig(worker_count=1)) as executor:
        worker = psutil.Process(dict(executor.run({"pid": os.getpid}))["pid"].value)
        worker.kill()
        wait_until(partial(has_exited, worker))
        assert dict(executor.run({"pid": os.getpid}))["pid"].value not in (None, worker.pid)


def test_worker_that_dies_during_startup_stops_the_run(monkeypatch):
    monkeypatch.setattr("voxwarp.cohort.local.initialize_worker", worker_tasks.kill_process)
    task_larger_than_a_pipe = partial(len, bytes(10**6))
    with pytest.raises(ExecutionError, match="terminated while it started"):
        run_with_one_worker(task_larger_than_a_pipe)


def test_leaving_the_executor_stops_running_tasks():
    tasks = {"pid": os.getpid, "endless": partial(time.sleep, 3600)}
    with TaskExecutor(ExecutorConfig(worker_count=1)) as executor:
        _, result = next(executor.run(tasks))
        worker = psutil.Process(result.value)
    assert has_exited(worker)


def test_thread_can_be_the_caller():
    with ThreadPoolExecutor(1) as threads:
        worker_pid, caller_pid = threads.submit(get_worker_and_caller_pids).result()
    assert worker_pid not in (None, caller_pid)


@pytest.mark.filterwarnings("ignore:This process.*is multi-threaded")
def test_data_loader_worker_can_be_the_caller():
    loader = DataLoader([0], num_workers=1, collate_fn=get_worker_and_caller_pids, multiprocessing_context="fork")
    [(worker_pid, caller_pid)] = loader
    assert caller_pid != os.getpid()
    assert worker_pid not in (None, caller_pid)
