"""Compilation, caching and parallel launch of the Numba kernels."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from platformdirs import user_cache_path

from voxwarp.kernels.backend import FloatArray
from voxwarp.kernels.cpu.numba_internals import INLINE_OPTIONS, KERNEL_OPTIONS, enable_cache
from voxwarp.runtime.threads import get_thread_count, map_in_threads

# This replaces None, for which Numba would compile another signature.
ABSENT = np.empty((0, 0, 0, 0), np.float32)
_VOXELS_PER_TASK = 40_000  # A smaller task finishes before another thread can start.


@cache
def get_cache_directory() -> Path:
    """Return the kernel cache directory, whose name is a hash of all the kernels' source.

    Numba's own invalidation does not detect edits to functions inlined from other files.
    """
    package_directory = Path(__file__).parent
    source = b"".join(
        path.read_bytes() for path in [*sorted(package_directory.glob("*.py")), package_directory.parent / "backend.py"]
    )
    digest = hashlib.sha256(source + f"{package_directory} {numba.__version__} {numba.config.BOUNDSCHECK}".encode())
    return Path(numba.config.CACHE_DIR or user_cache_path("voxwarp")) / f"kernels-{digest.hexdigest()[:12]}"


def is_first_run() -> bool:
    """Return whether the cache directory holds no compiled kernel."""
    return not any(get_cache_directory().glob("*/*.nbi"))


def inline(function: Callable[..., Any]) -> Any:
    """Compile `function` for inlining into kernels. It cannot be called from Python."""
    return numba.njit(function, forceinline=True, error_model="numpy", **INLINE_OPTIONS)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile and cache `function(start, stop, ...)`, which processes rows [start, stop) of a volume's D × H rows."""
    compiled = numba.njit(function, nogil=True, error_model="numpy", **KERNEL_OPTIONS)
    enable_cache(compiled, get_cache_directory())
    return compiled


def map_rows(function: Callable[..., Any], shape: tuple[int, ...], *arguments: Any) -> None:
    """Run the kernel `function` over all rows of a volume of `shape`, in parallel if the volume is large enough."""
    row_count = shape[-3] * shape[-2]
    threads = get_thread_count()
    task_count = min(row_count * shape[-1] // _VOXELS_PER_TASK, row_count, 4 * threads)
    if threads == 1 or task_count < 2:
        function(0, row_count, *arguments)
    else:
        map_in_threads(
            lambda i: function(row_count * i // task_count, row_count * (i + 1) // task_count, *arguments),
            range(task_count),
        )


def reduce_rows(
    function: Callable[..., Any], shape: tuple[int, ...], sum_shape: tuple[int, ...], *arguments: Any
) -> FloatArray:
    """Run a kernel that accumulates into its last argument, of `sum_shape`, and return the float64 total.

    The division into tasks is independent of the thread count, so the total is too.
    """
    row_count = shape[-3] * shape[-2]
    task_count = min(row_count * shape[-1] // _VOXELS_PER_TASK + 1, row_count, 16)
    partial_sums = np.zeros((task_count, *sum_shape))
    map_in_threads(
        lambda i: function(row_count * i // task_count, row_count * (i + 1) // task_count, *arguments, partial_sums[i]),
        range(task_count),
    )
    return partial_sums.sum(0)


def allocate_row_sums(shape: tuple[int, ...], *sum_shape: int) -> FloatArray:
    """Return an uninitialised float64 array with one entry of `sum_shape` for each row of a volume of `shape`.

    Summing per row makes the total independent of the thread count.
    """
    return np.empty((shape[-3] * shape[-2], *sum_shape))


def to_optional_argument(volume: FloatArray | None) -> FloatArray:
    """Return `volume`, or the empty array `ABSENT` for None."""
    return ABSENT if volume is None else volume
