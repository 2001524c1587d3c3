"""Fold correction removes folds locally."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from phantoms import make_grid
from scipy import ndimage

from voxwarp.geometry.transform import AffineAndField
from voxwarp.kernels import cpu
from voxwarp.optimization.fold_correction import remove_folds


def make_regular_field():
    field = cpu.zeros((3, 30, 60, 60))
    field[:] = 0.5 * np.sin(np.arange(60) / 3)
    return field


@pytest.fixture(scope="module")
def corrected_field():
    field = make_regular_field()
    field[2, 10:14, 10:14, 10:13] += 4
    field[1, 20, 45, 45] -= 3
    remove_folds(AffineAndField(make_grid((60, 60, 30), 1), field, None), cpu)
    return field


def test_corrected_field_has_positive_determinants(corrected_field):
    determinants = cpu.empty((2, 30, 60, 60))
    cpu.compute_jacobian_determinants(corrected_field, determinants)
    assert determinants.min() > 0


def test_field_far_from_folds_is_unchanged(corrected_field):
    assert_array_equal(corrected_field[:, :, 35:, :25], make_regular_field()[:, :, 35:, :25])


def test_thick_slices_keep_their_in_plane_translations():
    expected = cpu.zeros((3, 8, 40, 40))
    expected[2] = 6 * (np.arange(8) % 2)[:, None, None]
    field = expected.copy()
    field[2, 3, 20, 20] += 2
    remove_folds(AffineAndField(make_grid((40, 40, 8), [1, 1, 5]), field, None), cpu)
    assert np.abs(field - expected).max() < 0.8


def test_wide_compression_is_kept():
    """A ball is compressed to a 300th of its volume, as a large ventricle is onto a small one."""
    positions = np.indices((48, 48, 48)) - 23.5
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 0.3, positions.shape), (0, 1.5, 1.5, 1.5))
    expected = noise - 0.85 * positions * np.exp(-(((positions**2).sum(0) / 15**2) ** 2))
    field = cpu.to_device(expected)
    remove_folds(AffineAndField(make_grid((48, 48, 48), 1), field, None), cpu)
    assert 0 < np.abs(field - expected).max() < 0.6
