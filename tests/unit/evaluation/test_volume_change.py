"""Regions of extreme volume change, in radial deformations whose Jacobian is known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from phantoms import apply_matrix, make_affine, make_grid

from voxwarp.evaluation.volume_change import find_extreme_region
from voxwarp.geometry.transform import Affine, AffineAndField
from voxwarp.preprocessing.pyramid import PyramidLevel

GRID = make_grid((128, 128, 128), 1.0, degrees=(10, 0, 25), centre=(5, -20, 30))
SLICE_GRID = make_grid((128, 128, 1), 1.0)
LINEAR = make_affine((0, 20, 0), (7, 0, -3), 1.2)


def get_centre_index(grid):
    return np.array([70, 56, 62 if grid.ndim == 3 else 0])


def find_scaled_ball(grid, radius, determinant, excluded_role=None, noise_sd=0.0):
    """Return the region of a deformation that has `determinant` within `radius` voxels, and then slowly decays."""
    offsets = np.indices(grid.array_shape, np.float32) - get_centre_index(grid)[::-1].reshape(3, 1, 1, 1)
    distances = np.linalg.norm(offsets, axis=0)
    scale = determinant ** (1 / grid.ndim)
    field = offsets * (scale - 1) * radius / np.maximum(distances, radius)
    field += noise_sd * np.random.default_rng(0).standard_normal(field.shape)
    foreground = distances < 55
    moving = np.zeros((1, *grid.array_shape), np.float32)
    if excluded_role == "fixed":
        foreground &= distances > radius
    elif excluded_role == "moving":
        moving[0, distances < scale * radius + 2] = np.nan
    transform = AffineAndField(grid, field.astype(np.float32), Affine(LINEAR))
    return find_extreme_region(transform, foreground, PyramidLevel(moving, grid.apply_affine(LINEAR)))


@pytest.mark.parametrize(("grid", "expected_size"), [(GRID, 4 / 3 * np.pi * 14**3), (SLICE_GRID, np.pi * 14**2)])
def test_compressed_region_is_measured_in_the_fixed_image(grid, expected_size):
    region = find_scaled_ball(grid, 14, 1 / 20)
    assert (region.role, region.ndim) == ("fixed", grid.ndim)
    assert_allclose(region.centre_mm, grid.to_world(get_centre_index(grid)), atol=0.5)
    assert_allclose([region.size, region.volume_ratio], [expected_size, 20], rtol=0.25)


def test_expanded_region_is_measured_in_the_moving_image():
    region = find_scaled_ball(GRID, 8, 20)
    assert region.role == "moving"
    assert_allclose(region.centre_mm, apply_matrix(LINEAR, GRID.to_world(get_centre_index(GRID))), atol=0.5)
    assert_allclose(region.size, 1.2**3 * 20 * 4 / 3 * np.pi * 8**3, rtol=0.25)


@pytest.mark.parametrize(
    "changes",
    [
        {"radius": 6},
        {"determinant": 1 / 6},
        {"excluded_role": "fixed"},
        {"radius": 8, "determinant": 20, "excluded_role": "moving"},
        {"determinant": 1 / 12, "noise_sd": 0.9},
    ],
)
def test_small_moderate_excluded_or_typical_change_is_ignored(changes):
    assert find_scaled_ball(GRID, **({"radius": 14, "determinant": 1 / 20} | changes)) is None
