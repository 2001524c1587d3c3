"""The interface that all transforms share, and the factored form of a displacement field."""

import numpy as np
import pytest
from grid_strategies import make_dense_transform, oblique_grids
from hypothesis import given
from numpy.testing import assert_allclose
from phantoms import compute_voxel_centres, make_affine, make_grid

from voxwarp import Affine, Transform, invert
from voxwarp.geometry.composite import compose_transforms, trace_points

GRID = make_grid((20, 22, 18), 3)
AFFINE = Affine(make_affine((5, -3, 4), (1, 2, 3)))
DENSE = make_dense_transform(GRID)
TRANSFORMS = {
    "affine": AFFINE,
    "dense": DENSE,
    "inverse": invert(DENSE),
    "composite": compose_transforms(AFFINE, DENSE),
}
INTERIOR_GRID = make_grid((5, 6, 4), 4, (10, 20, 30))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_every_transform_has_the_base_class(name):
    assert isinstance(TRANSFORMS[name], Transform)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_field_on_a_grid_matches_the_transformed_points(name):
    transform = TRANSFORMS[name]
    points = compute_voxel_centres(INTERIOR_GRID)
    assert_allclose(points + transform.on(INTERIOR_GRID).displacement, transform(points), atol=0.01)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_inverse_restores_the_points(name):
    transform = TRANSFORMS[name]
    points = compute_voxel_centres(INTERIOR_GRID)
    assert_allclose(invert(transform)(transform(points)), points, atol=0.01)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_trace_points_marks_the_points_outside_a_field(name):
    _, outside_mask = trace_points(TRANSFORMS[name], np.array([[0.0, 0, 0], [500, 0, 0]]))
    assert outside_mask.tolist() == [False, name != "affine"]


@given(grid=oblique_grids())
def test_factoring_out_the_linear_part_keeps_the_transform(grid):
    transform = make_dense_transform(grid)
    restored = transform.to_affine_and_field().on(grid)
    assert_allclose(restored.vectors, transform.vectors, atol=grid.finest_spacing / 500)


@given(grid=oblique_grids())
def test_dense_transform_is_linear_outside_its_grid(grid):
    transform = make_dense_transform(grid)
    outside_point = np.array([[500.0, 0, 0]])
    assert_allclose(transform(outside_point), transform.linear(outside_point))
