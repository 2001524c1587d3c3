"""Cubic B-spline interpolation, against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from phantoms import make_affine
from scipy import ndimage

from voxwarp.kernels import cpu
from voxwarp.kernels.backend import IDENTITY_MAP, SamplingMap
from voxwarp.kernels.cpu.spline import CubicSpline

parametrize_shapes = pytest.mark.parametrize("shape", [(9, 20, 37), (1, 17, 16), (2, 3, 5), (6, 1, 4), (5, 7, 1)])


@parametrize_shapes
def test_spline_matches_scipy_inside_and_has_the_fill_value_outside(shape):
    rng = np.random.default_rng(0)
    samples = rng.normal(size=shape)
    sizes = np.reshape(shape, (3, 1, 1, 1))
    positions = cpu.to_device(rng.uniform(-0.7, sizes - 0.3, (3, 2, 5, 23)))
    actual = cpu.empty((1, *positions.shape[1:]))
    CubicSpline.from_samples(samples[None]).sample(positions, SamplingMap(np.zeros((3, 4)), np.eye(3)), -7, actual)
    is_inside = ((positions >= -0.5) & (positions < sizes - 0.5)).all(0)
    assert 0 < is_inside.mean() < 1
    expected = np.where(is_inside, ndimage.map_coordinates(samples, positions, order=3, mode="mirror"), -7)
    assert_allclose(actual[0], expected, atol=2e-5)


@parametrize_shapes
def test_spline_interpolates_integer_samples_without_changing_them(shape):
    samples = np.random.default_rng(0).integers(-1000, 1000, (1, *shape), np.int16)
    original = samples.copy()
    actual = cpu.empty(samples.shape)
    CubicSpline.from_samples(samples).sample(None, IDENTITY_MAP, 0, actual)
    assert_allclose(actual, original, atol=2e-3)
    assert np.array_equal(samples, original)


def test_spline_of_coefficients_matches_scipy_under_an_affine_map():
    coefficients = cpu.to_device(np.random.default_rng(0).normal(size=(1, 20, 21, 40)))
    matrix = make_affine((3, -4, 5), (4, 4, 4), 0.9)
    actual = cpu.empty((1, 9, 10, 27))
    CubicSpline(coefficients).sample(None, SamplingMap.from_matrix(matrix), np.nan, actual)
    expected = ndimage.affine_transform(coefficients[0], matrix, 0, actual.shape[1:], mode="mirror", prefilter=False)
    assert_allclose(actual[0], expected, atol=1e-5)
