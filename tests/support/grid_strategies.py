"""Random grids for Hypothesis, and images and transforms on them."""

import numpy as np
from hypothesis import strategies as st
from phantoms import compute_voxel_centres, make_affine, make_grid, make_smooth_deformation

from voxwarp import Affine, Dense, Image


@st.composite
def oblique_grids(draw):
    """Draw a small grid with any rotation, handedness and anisotropy."""
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    spacing = rng.uniform(1, 4, 3) * rng.choice([-1, 1], 3)
    return make_grid(tuple(rng.integers(4, 14, 3)), spacing, rng.uniform(-100, 100, 3), rng.uniform(-4, 4, 3))


def make_noise_image(grid):
    return Image(np.random.default_rng(0).random(grid.shape, np.float32), grid)


def make_dense_transform(grid):
    """Return a smooth deformation that is followed by a rotation and a translation."""
    points = compute_voxel_centres(grid)
    linear = Affine(make_affine((10, 20, -5), (1, 2, -1)))
    return Dense.from_displacement(linear(make_smooth_deformation(1)(points)) - points, grid, linear)
