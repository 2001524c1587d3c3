"""Helpers for the tests of studies."""

import csv
import pickle
import time
from contextlib import suppress
from pathlib import Path

import psutil

from voxwarp import __version__
from voxwarp.cohort.executor import TaskExecutor
from voxwarp.cohort.worker import run_task

_TIMEOUT_SECONDS = 120


class InProcessPool:
    """A `WorkerPool` that pickles each task as the real pools do, and runs it in the calling thread."""

    def run_tasks(self, tasks):
        for name, task in tasks.items():
            yield name, run_task(__version__, pickle.dumps(task), thread_count=1, worker_index=0)

    def close(self):
        pass


def use_in_process_pool(monkeypatch):
    """Run the tasks of studies in this process. Starting workers takes far longer than registering small phantoms."""
    monkeypatch.setattr(TaskExecutor, "_open_pool", lambda *_: InProcessPool())


def read_table(path):
    return list(csv.DictReader(Path(path).read_text("utf-8-sig").splitlines()))


def get_result_times(study_directory):
    """Return the modification time of each finished result, by pair name."""
    return {path.parent.name: path.stat().st_mtime_ns for path in study_directory.glob("pairs/*/summary.json")}


def create_empty_files(directory, *names):
    paths = [directory / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return paths


def wait_until(condition):
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_exited(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True
