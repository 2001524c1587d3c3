"""The gradient of a feature term whose features are on another grid than the field."""

import numpy as np
from numpy.testing import assert_allclose
from phantoms import compute_voxel_centres, make_grid

from voxwarp.kernels import cpu
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel
from voxwarp.similarity.feature_term import FeatureMaps, FeatureTerm

FIELD_GRID = make_grid((40, 36, 20), [-2, 2.5, 4])
FEATURE_GRID = make_grid((26, 26, 26), 4, (20, 30, -40))
FIELD_AXES = FIELD_GRID.array_affine[:3, :3]
SHIFT_MM = np.array([0.6, -0.3, 0.4])
WEIGHT = 3


def make_coordinate_features(offset):
    """Return features whose channel k is world coordinate k, so that their gradient is isotropic."""
    volume = cpu.to_device((compute_voxel_centres(FEATURE_GRID) - offset).T)
    return ImagePyramid(PyramidLevel(volume, FEATURE_GRID), FEATURE_GRID, False, cpu, "coordinates")


def compute_central_gradient(displacement):
    """Return the gradient at the central voxel, for a constant `displacement` in voxels."""
    maps = FeatureMaps(make_coordinate_features(0), make_coordinate_features(SHIFT_MM), WEIGHT)
    field = cpu.zeros((3, *FIELD_GRID.array_shape))
    field += np.reshape(displacement, (3, 1, 1, 1))
    term = FeatureTerm(maps, np.eye(4), FIELD_GRID, 2, 1)
    term.evaluate(field)
    return term.gradient[:, 10, 18, 20]


def test_gradient_opposes_the_shift_in_mm():
    assert_allclose(compute_central_gradient(np.zeros(3)), -2 * WEIGHT * FIELD_AXES.T @ SHIFT_MM, 1e-3)


def test_gradient_vanishes_at_the_true_displacement():
    assert_allclose(compute_central_gradient(np.linalg.solve(FIELD_AXES, SHIFT_MM)), 0, atol=1e-3)
