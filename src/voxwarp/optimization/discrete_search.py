"""A discrete search for large displacements, which a gradient cannot see.

Each cell of a coarse grid scores every displacement within a radius. Selection then alternates with smoothing, under a
growing quadratic penalty that couples the two (Steinbrücker et al., ICCV 2009; Heinrich et al., WBIR 2014).
"""

import numpy as np

from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.transform import Affine, AffineAndField
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import BoundaryMode, FloatArray, build_gaussian_kernel
from voxwarp.kernels.cpu.cost_volume import MAX_SEARCH_RADIUS, compute_correlation_volume, select_displacements
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel
from voxwarp.similarity.mind import compute_unit_descriptor

# These lengths are in voxels of the level.
_SEARCH_RADIUS = {2: 7, 3: 5}  # By the number of dimensions
_CELL_SIZE = 2
_SMOOTHING_SIGMA = 2  # Of the scores, and of the displacements
_CONTRAST_SIGMA = 2

_VARIANCE_FLOOR = 1e-3
_COUPLING_WEIGHTS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1)  # Units of correlation per squared voxel


def search_displacements(fixed: ImagePyramid, moving: ImagePyramid, linear: Affine, spacing: float) -> AffineAndField:
    """Return `linear` with a smooth field of large displacements, searched on voxels of `spacing` mm."""
    backend = fixed.backend
    level = fixed.get_foreground_level(spacing, 0)
    axis_scales = level.grid.mm_to_voxels(spacing)
    cell_shape = np.rint(_CELL_SIZE * axis_scales).clip(1).astype(int)
    cell_counts = -(-np.array(level.grid.array_shape) // cell_shape)
    max_radii = np.minimum(np.array(level.grid.array_shape) // 2, MAX_SEARCH_RADIUS)
    radii = np.minimum(np.rint(_SEARCH_RADIUS[level.grid.ndim] * axis_scales), max_radii).astype(int)
    fixed_grid = level.grid.crop_to_bounds((0, 0, 0), (cell_counts * cell_shape)[::-1])
    moving_grid = fixed_grid.crop_to_bounds(-radii[::-1], fixed_grid.shape + radii[::-1])
    fixed_volume = level.resample(fixed_grid, backend).volume
    moved_volume = moving.get_level(spacing).resample(moving_grid.apply_affine(linear.matrix), backend).volume
    scores = compute_correlation_volume(
        _compute_features(PyramidLevel(backend.to_host(fixed_volume), fixed_grid)) / np.float32(cell_shape.prod()),
        _compute_features(PyramidLevel(backend.to_host(moved_volume), moving_grid)),
        tuple(cell_shape),
    )
    to_voxels = build_affine(np.diag(cell_shape[::-1]), (cell_shape[::-1] - 1) / 2)
    cell_grid = Grid(tuple(cell_counts[::-1]), fixed_grid.affine @ to_voxels)
    sigmas = cell_grid.mm_to_voxels(_SMOOTHING_SIGMA * spacing)
    scores = _smooth_scores(scores, sigmas)
    axis_weights = (fixed_grid.spacing[::-1] / spacing) ** 2
    field = cpu.zeros((3, *cell_counts))
    for weight in _COUPLING_WEIGHTS:
        field = _smooth_volume(select_displacements(scores, radii[2], field, weight * axis_weights), sigmas)
    return AffineAndField(cell_grid, backend.to_device(field / cell_shape[:, None, None, None]), linear)


def _compute_features(level: PyramidLevel) -> FloatArray:
    """Return features whose dot product is a local correlation. A missing voxel has zeros, and so scores as chance."""
    is_valid = cpu.to_device(level.volume == level.volume)
    values = np.nan_to_num(level.volume)
    sigmas = level.grid.mm_to_voxels(_CONTRAST_SIGMA * level.grid.finest_spacing)
    valid_fraction = _smooth_volume(is_valid, sigmas) + 1e-6
    detail = (values - _smooth_volume(values, sigmas) / valid_fraction) * is_valid
    contrast = detail / np.sqrt(_smooth_volume(detail**2, sigmas) / valid_fraction + _VARIANCE_FLOOR)
    return np.concatenate([contrast, compute_unit_descriptor(level, cpu)]) * np.float32(0.5**0.5)


def _smooth_scores(scores: FloatArray, sigmas: FloatArray) -> FloatArray:
    """Smooth a correlation volume over its cells. A volume has three spatial axes, so that takes two passes."""
    depth, height, width = scores.shape[:3]
    in_plane = _smooth_volume(scores.reshape(depth, height, width, -1), np.array([*sigmas[1:], 0]))
    return _smooth_volume(in_plane.reshape(1, depth, height * width, -1), sigmas * [1, 0, 0]).reshape(scores.shape)


def _smooth_volume(volume: FloatArray, sigmas: FloatArray) -> FloatArray:
    smoothed = cpu.empty(volume.shape)
    cpu.convolve(cpu.to_device(volume), build_gaussian_kernel(sigmas), BoundaryMode.EDGE, smoothed)
    return smoothed
