"""Separable filters, against the reference implementation and SciPy."""

import numpy as np
import pytest
from kernel_checks import assert_matches_reference, make_noise, parametrize_shapes
from kernel_checks import provide_fused_backend as provide_fused_backend
from numpy.testing import assert_allclose
from scipy import ndimage

from voxwarp.kernels import cpu
from voxwarp.kernels.backend import BoundaryMode, build_gaussian_kernel

TAPS = build_gaussian_kernel([1.2])[0], np.array([1.0, 2, 5]), build_gaussian_kernel([2.0])[0]


@parametrize_shapes
@pytest.mark.parametrize("border", [BoundaryMode.ZERO, BoundaryMode.EDGE, BoundaryMode.MIRROR])
def test_convolve_matches_reference(backend, shape, border):
    assert_matches_reference(backend, "convolve", make_noise(2, shape), TAPS, border, make_noise(2, shape))


@parametrize_shapes
@pytest.mark.parametrize(
    ("border", "mode"),
    [(BoundaryMode.ZERO, "constant"), (BoundaryMode.EDGE, "nearest"), (BoundaryMode.MIRROR, "mirror")],
)
def test_convolve_matches_scipy(shape, border, mode):
    expected = make_noise(2, shape)
    actual = np.empty_like(expected)
    cpu.convolve(expected, TAPS, border, actual)
    for axis, weights in enumerate(TAPS, 1):
        expected = ndimage.correlate1d(expected, weights, axis, mode=mode)
    assert_allclose(actual, expected, atol=1e-5)
