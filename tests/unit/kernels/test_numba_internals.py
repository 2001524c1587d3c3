"""Numba's private API. If one of these fails after a Numba upgrade, adapt `voxwarp.kernels.cpu.numba_internals`."""

import re
from pathlib import Path

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import voxwarp
from voxwarp.kernels.cpu import numba_internals
from voxwarp.kernels.cpu.simd import LANES, gather_pairs, iota, load, store, to_int


def increment(value):
    return value + 1


def compile_with_cache(directory):
    dispatcher = numba.njit(increment, **numba_internals.KERNEL_OPTIONS)
    numba_internals.enable_cache(dispatcher, directory)
    assert dispatcher(1) == 2
    return dispatcher


def test_cache_is_written_to_the_given_directory(tmp_path):
    compile_with_cache(tmp_path)
    assert list(tmp_path.glob("*/*.nbi"))


def test_cached_function_loads_without_refreshing_the_target_context(tmp_path, monkeypatch):
    context_type = type(compile_with_cache(tmp_path).targetctx)
    monkeypatch.setattr(context_type, "refresh", lambda self: pytest.fail("The cache refreshed the target context."))
    assert sum(compile_with_cache(tmp_path).stats.cache_hits.values()) == 1


def test_inline_options_compile_a_function_that_kernels_can_call():
    inlined = numba.njit(increment, **numba_internals.INLINE_OPTIONS)
    assert numba.njit(lambda value: inlined(value))(1) == 2


def test_cpu_features_are_llvm_feature_flags():
    assert all(re.fullmatch(r"[+-][\w.-]+", feature) for feature in numba_internals.get_cpu_features() if feature)


def test_code_generation_helpers_compile_vector_operations():
    @numba.njit
    def combine_neighbours(values, out):
        current, following = gather_pairs(values, 0, to_int(iota(0)))
        store(out, 0, LANES, current * 2 + following + load(values, 0, LANES))

    values = np.arange(LANES + 1, dtype=np.float32)
    actual = np.empty(LANES, np.float32)
    combine_neighbours(values, actual)
    assert_array_equal(actual, 3 * values[:-1] + values[1:])


def test_no_other_module_imports_from_numba_core():
    paths = Path(voxwarp.__file__).parent.rglob("*.py")
    assert [path.name for path in paths if b"numba.core" in path.read_bytes()] == ["numba_internals.py"]
