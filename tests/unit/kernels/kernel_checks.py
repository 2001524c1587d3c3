"""Inputs and assertions that the kernel tests share."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from voxwarp.kernels import cpu
from voxwarp.kernels.backend import AdamStep
from voxwarp.kernels.torch_backend import TorchBackend

parametrize_shapes = pytest.mark.parametrize("shape", [(7, 9, 37), (1, 12, 16), (5, 6, 1), (3, 1, 18), (2, 2, 2)])


@pytest.fixture(name="backend", params=["numba", "triton"])
def provide_fused_backend(request):
    """Provide each fused backend. Test modules import this: a second `conftest` module would shadow the first."""
    return cpu if request.param == "numba" else request.getfixturevalue("triton")


def make_noise(channel_count, shape, seed=0, has_nans=False):
    """Return a standard normal volume. With `has_nans`, a tenth of its voxels are missing."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((channel_count, *shape), np.float32)
    return np.where(rng.random(values.shape) < 0.1 * has_nans, np.float32(np.nan), values)


def _copy_to_backend(backend, argument):
    if isinstance(argument, AdamStep):
        step: AdamStep = argument
        return replace(step, step_number=backend.to_device(step.step_number))
    return backend.to_device(argument.copy()) if isinstance(argument, np.ndarray) else argument


def _run_operation(backend, operation, arguments):
    """Return the result of `operation` on copies of `arguments`, followed by the final value of each array."""
    copies = [_copy_to_backend(backend, argument) for argument in arguments]
    result = getattr(backend, operation)(*copies)
    arrays = [copy for copy, argument in zip(copies, arguments, strict=True) if isinstance(argument, np.ndarray)]
    if operation == "local_cc":
        arrays.pop()  # The contents of the scratch buffer are unspecified.
    return [cpu.to_device(array) for array in (0 if result is None else result, *arrays)]


def assert_matches_reference(backend, operation, *arguments, atol=3e-5):
    """Assert that the method `operation` of `backend` returns and writes the same values as the reference."""
    actual_arrays = _run_operation(backend, operation, arguments)
    expected_arrays = _run_operation(TorchBackend(), operation, arguments)
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert_allclose(actual, expected, rtol=1e-4, atol=atol)
