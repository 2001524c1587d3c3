"""Construction, storage and reorientation of grids."""

import numpy as np
import pytest
from grid_strategies import oblique_grids
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import compute_voxel_centres, make_grid

from voxwarp import Grid


def test_shape_of_two_sizes_gives_a_flat_grid():
    grid = Grid((4, 5), np.eye(4))
    assert grid.shape == (4, 5, 1)
    assert grid.data_shape == (4, 5)


@pytest.mark.parametrize("data_shape", [(4, 5), (4, 5, 1), (4, 5, 6)])
def test_json_round_trip_keeps_data_shape_and_affine(data_shape):
    grid = make_grid(data_shape, [1, -2, 3], (10, 20, 30))
    restored = Grid.from_json(grid.to_json())
    assert restored.data_shape == data_shape
    assert_array_equal(restored.affine, grid.affine)


@given(grid=oblique_grids(), other=oblique_grids())
def test_reorient_keeps_the_voxel_centres(grid, other):
    voxels = grid.to_voxels(compute_voxel_centres(grid.reorient(other.directions))).reshape(-1, 3)
    assert_allclose(voxels, np.rint(voxels), atol=1e-9)
    assert sorted(map(tuple, np.rint(voxels))) == list(np.ndindex(grid.shape))


@given(grid=oblique_grids(), other=oblique_grids())
def test_reorient_follows_the_given_directions(grid, other):
    assert (np.diag(other.directions.T @ grid.reorient(other.directions).directions) >= 0).all()
