"""Symmetric registration through a midway space, for measuring change within one subject.

Both images are warped by equal and opposite displacements. They are therefore interpolated alike, and exchanging
them gives the inverse transform.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from voxwarp.geometry.fields import invert_field
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.transform import Affine, AffineAndField
from voxwarp.kernels.backend import FloatArray
from voxwarp.optimization.affine import LinearTransformType, optimize_affine
from voxwarp.optimization.deformable import DeformableObjective, optimize_deformation
from voxwarp.optimization.regularizer import Regularizer
from voxwarp.optimization.schedule import LevelSchedule
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel
from voxwarp.runtime.progress import AdvanceCallback
from voxwarp.similarity.metric import SimilarityMetric
from voxwarp.similarity.terms import SymmetricSimilarityTerm

_MARGIN = 3  # Voxels around the common foreground


def compute_matrix_square_root(matrix: FloatArray) -> FloatArray:
    """Return the principal square root of a 4×4 matrix, by the Denman-Beavers iteration.

    Unlike `scipy.linalg.sqrtm`, it stays real, and adds no import to the start-up time.
    """
    root, inverse_root = matrix, np.eye(4)
    for _ in range(30):
        root, inverse_root = (root + np.linalg.inv(inverse_root)) / 2, (inverse_root + np.linalg.inv(root)) / 2
    return root


def optimize_symmetric_affine(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    transform_type: LinearTransformType,
    metric: SimilarityMetric,
    spacing: float,
    initial: Affine,
) -> Affine:
    """Return the geometric mean of the forward fit and the inverse of the backward fit."""
    forward = optimize_affine(fixed, moving, transform_type, metric, spacing, initial)
    backward = optimize_affine(moving, fixed, transform_type, metric, spacing, forward.inverse)
    return Affine(forward.matrix @ compute_matrix_square_root(np.linalg.inv(backward.matrix @ forward.matrix)))


def optimize_symmetric_deformation(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    linear: Affine,
    metric: SimilarityMetric,
    regularizer: Regularizer,
    schedule: Sequence[LevelSchedule],
    working_spacing: float,
    advance: AdvanceCallback,
) -> AffineAndField:
    """Return the fixed-to-moving transform with the linear part `linear`, optimised in the midway space."""
    half_matrix = compute_matrix_square_root(linear.matrix)
    objective = DeformableObjective(partial(_create_midway_term, fixed, moving, metric, half_matrix), (), regularizer)
    identity = AffineAndField(fixed.grid, None, Affine(np.eye(4)))
    midway = optimize_deformation(objective, identity, schedule, working_spacing, advance)
    # A fixed point p corresponds to the midway point h = p + field(h), which maps to h + field(h) = p + 2 (h - p).
    field = invert_field(-midway.field, fixed.backend)
    field *= 2
    return AffineAndField(midway.grid.apply_affine(np.linalg.inv(half_matrix)), field, linear)


def _create_midway_term(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    metric: SimilarityMetric,
    half_matrix: FloatArray,
    spacing: float,
    window_radius_mm: float,
) -> SymmetricSimilarityTerm:
    """Return the term on a grid around the common foreground. `half_matrix` maps fixed to midway to moving."""
    inverse_half = np.linalg.inv(half_matrix)
    lattice = fixed.get_level(spacing).grid
    fixed_corners = lattice.to_voxels(Affine(half_matrix)(fixed.foreground_bounds.corners))
    moving_corners = lattice.to_voxels(Affine(inverse_half)(moving.foreground_bounds.corners))
    lower = np.floor(np.maximum(fixed_corners.min(0), moving_corners.min(0))) - _MARGIN
    start = np.where(lattice.spatial_axis_mask, lower, (fixed_corners.mean(0) + moving_corners.mean(0)) / 2)
    sizes = np.maximum(np.ceil(np.minimum(fixed_corners.max(0), moving_corners.max(0)) - start) + _MARGIN + 1, 2)
    shape = tuple(np.where(lattice.spatial_axis_mask, sizes, 1))
    grid = Grid(shape, build_affine(lattice.affine[:3, :3], lattice.to_world(start)))
    fixed_level, moving_level = (
        PyramidLevel(image.get_level(spacing).resample(grid.apply_affine(matrix), fixed.backend).volume, grid)
        for image, matrix in ((fixed, inverse_half), (moving, half_matrix))
    )
    return SymmetricSimilarityTerm(fixed_level, moving_level, metric, window_radius_mm, fixed.backend)
