"""The conversion of a task's exceptions to results."""

import errno
import pickle
from functools import partial

import pytest
from worker_tasks import raise_error

from voxwarp import InputError, __version__
from voxwarp.cohort.worker import run_task
from voxwarp.errors import ExecutionError


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (InputError("a.nii: is corrupt."), "a.nii: is corrupt."),
        (OSError(errno.EACCES, "Permission denied", "a.nii"), "a.nii: Permission denied."),
        (MemoryError(), "Out of memory."),
        (ValueError("x"), "Internal error in voxwarp: ValueError('x')."),
    ],
)
def test_exception_becomes_the_error_of_its_task(error, expected):
    result = run_task(__version__, pickle.dumps(partial(raise_error, error)), 1, 0)
    assert result.error.startswith(expected)
    assert result.fatal_error is None


def test_other_version_of_the_caller_is_fatal():
    result = run_task("0.0.0", pickle.dumps(int), 1, 0)
    assert isinstance(result.fatal_error, ExecutionError)
    assert "Install voxwarp 0.0.0" in str(result.fatal_error)
