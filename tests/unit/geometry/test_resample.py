"""Resampling of label maps, single slices and images with missing voxels."""

import numpy as np
import pytest
from grid_strategies import make_noise_image
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import make_affine, make_grid

from voxwarp import Affine, Image
from voxwarp.geometry.resample import resample


@pytest.mark.parametrize("values", [[0, 10, 1000], [0, -5, 2**24 + 1], [3, 2**40 + 1, 2**40]])
def test_label_interpolation_gives_exact_input_labels_in_an_integer_type(values):
    grid = make_grid((12, 12, 12), 1)
    labels = Image(np.random.default_rng(0).choice(values, grid.shape).astype(np.float64), grid)
    moved = resample(labels, Affine(make_affine(shift=(0.4, 0, 0))), grid, "label")
    assert moved.data.dtype.kind in "iu"
    assert_array_equal(moved.data, labels.data)


@pytest.mark.parametrize("interpolation", ["linear", "cubic"])
def test_identity_field_reproduces_an_oblique_slice(interpolation):
    image = make_noise_image(make_grid((32, 32, 1), degrees=(30, 0, 0)))
    identity_field = Affine(np.eye(4)).on(image.grid)
    assert_allclose(resample(image, identity_field, image.grid, interpolation).data, image.data, atol=1e-4)


def test_missing_voxel_does_not_change_its_neighbours():
    grid = make_grid((8, 8, 8), 1)
    data = np.full(grid.shape, 5.0)
    data[3, 3, 3] = np.nan
    moved = resample(Image(data, grid), Affine(make_affine(shift=(0.3, 0, 0))), grid)
    assert_allclose(moved.data, np.nan_to_num(data), rtol=1e-6)
