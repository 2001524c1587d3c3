"""Marking the zeros on both sides of a slab as missing. Resampling a partial scan onto a larger grid writes them."""

import math
from dataclasses import replace

import numpy as np

from voxwarp.kernels.backend import DeviceArray, FloatArray
from voxwarp.preprocessing.pyramid import FOREGROUND_THRESHOLD, ImagePyramid, PyramidLevel

_MAX_SAMPLE_COUNT = 40_000
_MIN_POINT_COUNT = 1000
_LAYER_COUNT = 12
# A smooth object tapers off: its outermost layer holds about a third as much as its fullest, or less.
_MIN_CUT_FRACTION = 0.55
_MIN_CUT_VARIATION = 0.15  # Of the intensities in that layer. A uniform face is that of a phantom.
_SEARCH_ANGLES = np.radians([8, 4, 2, 1, 0.5, 0.25])
_MAX_FILL_INTENSITY = 1e-4
_MIN_FILL_FRACTION = 0.9  # Of the voxels beyond a cut


def mask_slab_padding(image: ImagePyramid) -> ImagePyramid:
    """Return `image` with the zeros beyond a planar cut through its tissue marked as missing, at any obliquity."""
    backend, grid, volume = image.backend, image.grid, image.finest_level.volume
    start, stop = grid.find_bounds(image.foreground_bounds.corners)
    sample_count = min(_MAX_SAMPLE_COUNT, image.foreground_bounds.size // 2)
    # The samples are continuous, because voxel centres would alias with the layers.
    positions = np.random.default_rng(0).uniform(start - 0.5, stop - 0.5, (sample_count, 3))
    indices = np.rint(positions).astype(int).clip(start, stop - 1)
    intensities = backend.to_host(volume[0][*indices.T[::-1].copy()])
    is_tissue = intensities > FOREGROUND_THRESHOLD
    if is_tissue.sum() < _MIN_POINT_COUNT:
        return image
    positions, indices, intensities = positions[is_tissue], indices[is_tissue], intensities[is_tissue]
    axis_mask = grid.spatial_axis_mask
    normal = np.zeros(3)
    normal[axis_mask] = _find_thinnest_direction((indices * grid.spacing)[:, axis_mask])
    masked = volume
    for steps in (normal * grid.spacing, -normal * grid.spacing):  # The height in mm per voxel along each axis
        top = (indices @ steps).max()
        if _is_cut(positions @ steps, top, intensities):
            margin = abs(steps).sum() * (1 - abs(normal).max()) ** 0.5  # An oblique cut is jagged.
            is_beyond = _compute_heights(image, steps) > top - margin + 1e-3 * grid.finest_spacing
            if int((is_beyond & (volume <= _MAX_FILL_INTENSITY)).sum()) > _MIN_FILL_FRACTION * int(is_beyond.sum()):
                masked = backend.xp.where(is_beyond, math.nan, masked)
    if masked is volume:
        return image
    return replace(image, finest_level=PyramidLevel(masked, grid), has_missing_voxels=True)


def _compute_heights(image: ImagePyramid, steps: FloatArray) -> DeviceArray:
    """Return the dot product of each voxel's (X, Y, Z) index with `steps`, as (1, Z, Y, X)."""
    z, y, x = map(image.backend.to_device, np.indices(image.grid.array_shape, sparse=True))
    x_step, y_step, z_step = steps.tolist()
    return (z * z_step + y * y_step + x * x_step)[None]


def _find_thinnest_direction(points: FloatArray) -> FloatArray:
    """Return the unit vector along which the range of the (N, ndim) `points` is smallest."""

    def select_thinnest(directions: FloatArray) -> FloatArray:
        directions = directions / np.linalg.norm(directions, axis=1, keepdims=True)
        return directions[np.ptp(directions @ points.T, axis=1).argmin()]

    principal_axes = np.linalg.eigh(np.cov(points.T))[1].T
    best = select_thinnest(np.vstack([np.eye(points.shape[1]), principal_axes[:1]]))
    steps = np.vstack([0 * best, principal_axes[1:], -principal_axes[1:]])
    for angle in np.repeat(_SEARCH_ANGLES, 2):
        best = select_thinnest(best + angle * steps)
    return best


def _is_cut(heights: FloatArray, top: float, intensities: FloatArray) -> bool:
    """Return whether the tissue ends abruptly at `top`, the height of its outermost voxel centre."""
    counts, edges = np.histogram(heights, _LAYER_COUNT, (float(heights.min()), top))
    face = intensities[heights >= edges[-2]]
    return bool(counts[-1] > _MIN_CUT_FRACTION * counts.max() and face.std() > _MIN_CUT_VARIATION * face.mean())
