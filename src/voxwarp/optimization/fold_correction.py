"""Removing folds from a displacement field, by smoothing it only where it folds."""

from collections.abc import Iterator

import numpy as np

from voxwarp.geometry.transform import AffineAndField
from voxwarp.kernels.backend import Backend, BoundaryMode, DeviceArray, FloatArray, build_gaussian_kernel

_MIN_JACOBIAN = 0.02  # Enough to stay positive when the field is quantised for its file
# After the first pass. No smoothing raises the determinant of a wide, strongly compressed region, so a wider kernel
# would only spread over it.
_MIN_JACOBIAN_FOR_WIDER_KERNELS = 0.01
_MAX_ITERATIONS_PER_PASS = 8
_MAX_BLEND_WEIGHT = 0.5  # A full step folds the compressed voxels at the border of the blended region.
_MAX_PASS_COUNT = 12
_SIGMA_GROWTH = 1.3
_MAX_SIGMA = 4.0  # Voxels


def remove_folds(transform: AffineAndField, backend: Backend) -> None:
    """Smooth the field of `transform` in place, with a wider kernel in each pass, until no voxel folds."""
    field = transform.field
    # The kernel is isotropic in mm: smoothing across thick slices would create more folds than it removes.
    axis_scales = transform.grid.mm_to_voxels(transform.grid.finest_spacing)
    for pass_index in range(_MAX_PASS_COUNT):
        sigma = min(_SIGMA_GROWTH**pass_index, _MAX_SIGMA)
        margin = int(5 * sigma) + 2
        threshold = _MIN_JACOBIAN_FOR_WIDER_KERNELS if pass_index else _MIN_JACOBIAN
        if not _smooth_folded_regions(field, threshold, sigma * axis_scales, margin, _MAX_ITERATIONS_PER_PASS, backend):
            return


def _smooth_folded_regions(
    field: DeviceArray, threshold: float, sigmas: FloatArray, margin: int, iteration_count: int, backend: Backend
) -> bool:
    """Smooth `field` in place around its determinants below `threshold`, and return whether it had any.

    Each of up to `iteration_count` iterations leaves fewer, so it recurses into the regions that still have some.
    """
    determinants = backend.empty((2, *field.shape[1:]))
    backend.compute_jacobian_determinants(field, determinants)
    is_folded = determinants[1:] < threshold
    flat_indices = backend.to_host(backend.xp.where(is_folded.reshape(-1))[0])
    if not len(flat_indices):
        return False
    for region in _find_enclosing_regions(np.array(np.unravel_index(flat_indices, field.shape[1:])), margin):
        smoothed = _smooth_masked_voxels(field[region], is_folded[region], sigmas, backend)
        if iteration_count > 1:
            _smooth_folded_regions(smoothed, threshold, sigmas, margin, iteration_count - 1, backend)
        field[region] = smoothed
    return True


def _find_enclosing_regions(voxels: np.ndarray, margin: int) -> Iterator[tuple[slice, ...]]:
    """Yield boxes around the (3, N) `voxels` plus `margin`, split wherever a gap is wider than two margins."""
    for coordinates in voxels:
        unique_coordinates = np.unique(coordinates)
        gaps = np.diff(unique_coordinates, append=unique_coordinates[-1])
        if gaps.max() > 2 * margin:
            is_before_gap = coordinates <= unique_coordinates[gaps.argmax()]
            yield from _find_enclosing_regions(voxels[:, is_before_gap], margin)
            yield from _find_enclosing_regions(voxels[:, ~is_before_gap], margin)
            return
    yield (slice(None), *map(slice, np.maximum(voxels.min(1) - margin, 0), voxels.max(1) + margin + 1))


def _smooth_masked_voxels(region: DeviceArray, mask: DeviceArray, sigmas: FloatArray, backend: Backend) -> DeviceArray:
    """Return a copy of the field `region`, blended with its smoothed version near the voxels of `mask`."""
    field = backend.empty(region.shape)
    field[:] = region
    kernel = build_gaussian_kernel(sigmas * (np.array(region.shape[1:]) > 1))
    centre_weight = float(np.prod([weights.max() for weights in kernel]))  # So that one folded voxel gets weight 1
    blend_weight = backend.empty(mask.shape)
    backend.convolve(backend.zeros(mask.shape) + mask, kernel, BoundaryMode.ZERO, blend_weight)
    backend.rescale(blend_weight, 0, centre_weight, 1, blend_weight)
    correction = backend.empty(region.shape)
    backend.convolve(field, kernel, BoundaryMode.EDGE, correction)
    correction -= field
    blend_weight *= _MAX_BLEND_WEIGHT
    correction *= blend_weight
    field += correction
    return field
