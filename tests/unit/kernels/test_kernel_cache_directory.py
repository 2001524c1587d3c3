"""Kernels use voxwarp's cache directory, and do not change that of Numba."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba

from voxwarp.kernels.cpu.jit import get_cache_directory, kernel


def count_rows(start, stop):
    return stop - start


def test_concurrent_kernel_definitions_restore_the_numba_cache_directory():
    original_directory = numba.config.CACHE_DIR
    with ThreadPoolExecutor(8) as executor:
        dispatchers = list(executor.map(kernel, [count_rows] * 400))
    assert all(Path(dispatcher.stats.cache_path).is_relative_to(get_cache_directory()) for dispatcher in dispatchers)
    assert original_directory == numba.config.CACHE_DIR
