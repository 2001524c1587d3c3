"""Tasks for the tests of the executor. Worker processes import this module, so it imports little."""

import os
import signal
import threading
import time

_barrier = threading.Barrier(2)
_cache = []


def kill_process(*_arguments):
    """End as a process does that the kernel's out-of-memory killer selects."""
    os.kill(os.getpid(), signal.SIGKILL)


def kill_process_once(marker_path):
    if not marker_path.exists():
        marker_path.touch()
        kill_process()
    return "recovered"


def raise_error(error):
    raise error


def return_after(seconds, value):
    time.sleep(seconds)
    return value


def wait_for_second_task():
    """Return only if another task runs in this process at the same time."""
    _barrier.wait(timeout=30)


def grow_cache(byte_count, seconds):
    """Keep `byte_count` more bytes in this process, and return the number of cached buffers after `seconds`."""
    _cache.append(b"x" * byte_count)
    return return_after(seconds, len(_cache))


def select_device_among_two_gpus():
    from unittest.mock import patch

    from voxwarp.cohort.worker import select_worker_device

    with patch("voxwarp.kernels.devices.list_visible_gpus", return_value=[0, 1]):
        return select_worker_device("cuda")
