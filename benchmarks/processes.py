"""Measurement of the wall time and the peak memory of voxwarp's commands and of the peers."""

import math
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

VOXWARP_COMMAND = [sys.executable, "-m", "voxwarp"]
FAILED_VERDICT_STATUS = 3
# A child's peak memory starts at its parent's size, so each command gets this small parent, which prints the peak.
_LAUNCHER_SOURCE = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print("\\n", usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status) % 256)
"""
_MAXRSS_PER_GIB = 2**30 if sys.platform == "darwin" else 2**20
_ERROR_LINE_COUNT = 20
_POLL_INTERVAL_SECONDS = 0.1


class Measurement(NamedTuple):
    """The wall time and the peak memory of a process, and the lines of its standard output and standard error."""

    seconds: float
    peak_gib: float
    output_lines: list[str]


class PeerMeasurement(NamedTuple):
    """The wall time of a peer's process and of its work without imports, and its peak memory."""

    process_seconds: float
    work_seconds: float
    peak_gib: float


class CommandError(RuntimeError):
    """A measured command failed. The message has the command and the end of its output."""

    def __init__(self, command, output_lines):
        super().__init__("\n".join([" ".join(map(str, command)), *output_lines[-_ERROR_LINE_COUNT:]]))


def run_process(command, expected_status=0, environment=None):
    """Return the `Measurement` of `command`, run with the additional variables in `environment`.

    Raises:
        CommandError: If the exit status is not `expected_status`. None accepts any status.
    """
    launcher = [sys.executable, "-S", "-c", _LAUNCHER_SOURCE, *map(str, command)]
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        status = subprocess.call(launcher, stdout=log, stderr=log, env=os.environ | (environment or {}))
        seconds = time.perf_counter() - start
        log.seek(0)
        *output_lines, maxrss = filter(str.strip, log.read().splitlines())
    if expected_status not in (status, None):
        raise CommandError(command, output_lines)
    return Measurement(seconds, int(maxrss) / _MAXRSS_PER_GIB, output_lines)


def run_python(*arguments, python=sys.executable, environment=None):
    """Return the `Measurement` of the interpreter `python` with `arguments`."""
    return run_process([python, *arguments], environment=environment)


def run_voxwarp(*arguments, environment=None):
    """Return the `Measurement` of a voxwarp command. Its peak is that of the largest process."""
    return run_process([*VOXWARP_COMMAND, *arguments], environment=environment)


def start_voxwarp(*arguments, environment=None):
    """Start a voxwarp command without output, and return its `psutil.Popen`."""
    return psutil.Popen(
        [*VOXWARP_COMMAND, *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | (environment or {}),
    )


def run_voxwarp_with_workers(*arguments):
    """Return the `Measurement` of a voxwarp command. Its peak is the sum over the command and its workers."""
    start = time.perf_counter()
    process = start_voxwarp(*arguments)
    peak_bytes = 0
    while process.poll() is None:
        with suppress(psutil.Error):  # A process can exit at any time.
            process_tree = [process, *process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in process_tree))
        time.sleep(_POLL_INTERVAL_SECONDS)
    if process.returncode not in (0, FAILED_VERDICT_STATUS):
        raise CommandError(["voxwarp", *arguments], [f"exit status {process.returncode}"])
    return Measurement(time.perf_counter() - start, peak_bytes / 2**30, [])


def run_peer(python, job_name, *arguments, timeout=0):
    """Return the `PeerMeasurement` of a job of peers.py in the interpreter `python`.

    Its times are infinite if it is killed after `timeout` seconds. A `timeout` of 0 is no limit.
    """
    command = ["timeout", "-s", "KILL", timeout, python, Path(__file__).with_name("peers.py"), job_name, *arguments]
    process_seconds, peak_gib, output_lines = run_process(command, None if timeout else 0)
    work_seconds = [float(line.split()[1]) for line in output_lines if line.startswith("seconds")]
    if work_seconds:
        return PeerMeasurement(process_seconds, work_seconds[0], peak_gib)
    if process_seconds < timeout:
        raise CommandError(command, output_lines)
    return PeerMeasurement(math.inf, math.inf, peak_gib)
