"""The CPU kernels give identical results for any thread count, concurrent callers and forked processes."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from kernel_checks import make_noise
from numpy.testing import assert_array_equal

from voxwarp.kernels import cpu
from voxwarp.kernels.backend import LocalCCParameters
from voxwarp.runtime.threads import limit_threads


def run_reduction_kernels(thread_count=2):
    fixed, moved = make_noise(1, (41, 70, 67)), make_noise(1, (41, 70, 67), 1)
    grad = np.empty_like(fixed)
    field = make_noise(3, (41, 70, 67))
    with limit_threads(thread_count):
        loss = cpu.local_cc(fixed, moved, None, LocalCCParameters(radii=(2, 2, 2), variance_floor=1e-5), grad, field)
        return np.concatenate([[loss], grad.ravel(), cpu.compute_affine_gradient(field).ravel()])


def test_concurrent_results_are_independent_of_thread_count():
    with ThreadPoolExecutor(4) as executor:
        for result in executor.map(run_reduction_kernels, [2, 3, 7, 16]):
            assert_array_equal(result, run_reduction_kernels(1))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_process_runs_multithreaded_kernels():
    expected = run_reduction_kernels()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(pool.apply_async(run_reduction_kernels).get(60), expected)
