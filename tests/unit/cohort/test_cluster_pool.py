"""Tasks on a Dask scheduler."""

import socket
from functools import partial

import pytest

from voxwarp.cohort.executor import ExecutorConfig, TaskExecutor
from voxwarp.errors import ExecutionError
from voxwarp.runtime.threads import get_thread_count


def run_tasks(scheduler, tasks):
    with TaskExecutor(ExecutorConfig(scheduler)) as executor:
        return dict(executor.run(tasks))


def test_tasks_beyond_the_submission_limit_run(scheduler, monkeypatch):
    monkeypatch.setattr("voxwarp.cohort.cluster._MAX_SUBMITTED_TASKS", 2)
    results = run_tasks(scheduler, {str(index): partial(abs, -index) for index in range(6)})
    assert {name: result.value for name, result in results.items()} == {str(index): index for index in range(6)}


def test_task_has_the_threads_of_its_worker(scheduler):
    assert run_tasks(scheduler, {"threads": get_thread_count})["threads"].value == 2


def test_unreachable_scheduler_is_named(monkeypatch):
    monkeypatch.setattr("voxwarp.cohort.cluster._CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = "tcp://{}:{}".format(*closed_socket.getsockname())
        with pytest.raises(ExecutionError, match=address):
            run_tasks(address, {"task": int})


def test_task_that_kills_its_dask_worker_fails_alone():
    import dask
    from distributed import LocalCluster
    from worker_tasks import kill_process

    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}), LocalCluster(**options) as cluster:
        results = run_tasks(cluster, {"killer": kill_process, "other": partial(abs, -1)})
    assert "died, also in a retry" in results["killer"].error
    assert results["other"].value == 1
