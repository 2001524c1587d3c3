"""Operations on displacement fields as plain (3, Z, Y, X) arrays."""

import numpy as np

from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import IDENTITY_MAP, Backend, DeviceArray, FloatArray, SamplingMap

_MAX_FIT_SAMPLES_PER_AXIS = 16
_FIT_RANK_TOLERANCE = 1e-9  # Relative. The points of a 2-D grid do not determine the matrix along its normal.


def invert_field(field: DeviceArray, backend: Backend = cpu) -> DeviceArray:
    """Return the inverse of a displacement field in voxel units, on the same voxels."""
    targets = backend.empty(field.shape)
    backend.compute_positions(None, IDENTITY_MAP, 0, targets)
    inverse = backend.empty(field.shape)
    backend.invert(field, targets, inverse)
    inverse -= targets
    return inverse


def compute_grid_points(grid: Grid, backend: Backend = cpu) -> DeviceArray:
    """Return the (3, Z, Y, X) voxel centres of `grid`, in RAS mm."""
    points = backend.empty((3, *grid.array_shape))
    backend.compute_positions(None, SamplingMap.from_matrix(grid.array_affine), 0, points)
    return points


def fit_affine_matrix(vectors: FloatArray, grid: Grid) -> FloatArray:
    """Return the 4×4 matrix that best fits x + vectors(x), by least squares on a subsample of `grid`, in RAS mm.

    Vectors with a NaN are ignored.
    """
    indices = np.ix_(
        *(np.linspace(0, size - 1, min(size, _MAX_FIT_SAMPLES_PER_AXIS)).astype(int) for size in grid.shape)
    )
    voxels = np.stack(np.broadcast_arrays(*indices), -1).reshape(-1, 3)
    design_matrix = np.insert(grid.to_world(voxels) - grid.centre, 3, 1, 1)
    samples = vectors.T[indices].reshape(-1, 3)
    is_valid = ~np.isnan(samples).any(1)
    coefficients = np.linalg.lstsq(design_matrix[is_valid], samples[is_valid], _FIT_RANK_TOLERANCE)[0].T
    gradient = coefficients[:, :3]
    return build_affine(np.eye(3) + gradient, coefficients[:, 3] - gradient @ grid.centre)


def compute_affine_vectors(matrix: FloatArray, grid: Grid) -> FloatArray:
    """Return the (3, Z, Y, X) displacements of a 4×4 `matrix` on `grid`, in RAS mm and without quantisation."""
    vectors = cpu.empty((3, *grid.array_shape))
    cpu.compute_positions(None, SamplingMap.from_matrix((matrix - np.eye(4)) @ grid.array_affine), 0, vectors)
    return vectors
