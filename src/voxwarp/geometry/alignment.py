"""Rotations, and the alignment of two grids that their headers imply."""

import numpy as np

from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.kernels.backend import FloatArray


def build_rotation_matrix(rotation_vector: FloatArray) -> FloatArray:
    """Return the 3×3 rotation about `rotation_vector` by its length in radians (Rodrigues' formula).

    SciPy's `Rotation` is not used, because importing it would add to the start-up time of every registration.
    """
    angle = np.linalg.norm(rotation_vector)
    cross_matrix = np.cross(np.eye(3), rotation_vector)
    # These are sin(angle) / angle and (1 - cos(angle)) / angle², in forms that are defined at 0.
    linear_factor = np.sinc(angle / np.pi)
    quadratic_factor = np.sinc(angle / (2 * np.pi)) ** 2 / 2
    return np.eye(3) + linear_factor * cross_matrix + quadratic_factor * cross_matrix @ cross_matrix


def compute_plane_normal(grid: Grid) -> FloatArray:
    """Return the unit normal of a 2-D `grid`, in RAS."""
    normal = np.cross(*grid.directions.T[grid.spatial_axis_mask])
    return normal / np.linalg.norm(normal)


def compute_header_affine(fixed: Grid, moving: Grid) -> FloatArray:
    """Return the identity for volumes, and for slices the smallest rigid motion from the fixed to the moving plane."""
    if fixed.ndim == 3:
        return np.eye(4)
    fixed_normal = compute_plane_normal(fixed)
    moving_normal = compute_plane_normal(moving)
    if fixed_normal @ moving_normal < 0:
        moving_normal = -moving_normal
    axis = np.cross(fixed_normal, moving_normal)
    angle = np.arctan2(np.linalg.norm(axis), fixed_normal @ moving_normal)
    rotation = build_rotation_matrix(axis / np.sinc(angle / np.pi))
    normal_offset = moving_normal * (moving_normal @ (moving.centre - fixed.centre))
    return build_affine(rotation, fixed.centre + normal_offset - rotation @ fixed.centre)


def find_nearest_rigid_matrix(matrix: FloatArray, centre: FloatArray) -> FloatArray:
    """Return the rigid matrix with the rotation of the affine `matrix`, which maps `centre` to the same point."""
    left, _, right = np.linalg.svd(matrix[:3, :3])
    rotation = left @ right
    return build_affine(rotation, (matrix[:3, :3] - rotation) @ centre + matrix[:3, 3])


def compute_mean_extent(grid: Grid) -> float:
    """Return the geometric mean of the extents of `grid` along its spatial axes, in mm."""
    return float(grid.extent[grid.spatial_axis_mask].prod() ** (1 / grid.ndim))
