"""A global search for rigid alignments: all translations at once by FFT, for each of a set of rotations."""

import itertools
from functools import cache
from typing import Any

import numpy as np

from voxwarp.geometry.alignment import (
    build_rotation_matrix,
    compute_header_affine,
    compute_mean_extent,
    compute_plane_normal,
)
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, BoundaryMode, DeviceArray, FloatArray, SamplingMap
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel
from voxwarp.runtime.threads import map_in_threads

# The size of the search grid, by the number of dimensions
_VOXELS_ACROSS_SMALLER_IMAGE = {2: 40, 3: 13}
_MAX_VOXELS_ACROSS_LARGER_IMAGE = {2: 160, 3: 32}
_MIN_VARIANCE = 1e-3


def search_rigid_candidates(
    fixed: ImagePyramid, moving: ImagePyramid, candidate_count: int, level_spacings: list[float]
) -> list[FloatArray]:
    """Return the rigid matrices with the highest correlation over a large overlap, at most one per rotation.

    The images are sampled from one of `level_spacings`, whose pyramid levels the caller needs anyway.
    """
    backend = fixed.backend
    ndim = fixed.grid.ndim
    fixed_length, moving_length = (
        float(image.foreground_bounds.extent[image.grid.spatial_axis_mask].max()) for image in (fixed, moving)
    )
    smaller_extent = min(compute_mean_extent(image.foreground_bounds) for image in (fixed, moving))
    search_spacing = max(
        smaller_extent / _VOXELS_ACROSS_SMALLER_IMAGE[ndim],
        max(fixed_length, moving_length) / _MAX_VOXELS_ACROSS_LARGER_IMAGE[ndim],
    )
    level_spacing = min(level_spacings, key=lambda spacing: abs(np.log(spacing / search_spacing)))
    bounds = fixed.foreground_bounds
    fixed_grid = _build_search_grid(fixed.grid, search_spacing, bounds.extent, bounds.centre)
    moving_grid = _build_search_grid(fixed.grid, search_spacing, moving_length, np.zeros(3))
    fixed_volume = fixed.get_level(level_spacing).resample(fixed_grid, backend).volume[0]
    correlator = _MaskedCorrelator(fixed_volume, moving_grid.array_shape, backend.xp)

    header_rotation = compute_header_affine(fixed.grid, moving.grid)[:3, :3]
    moving_centre = moving.foreground_bounds.centre
    matrices = np.array(
        [build_affine(header_rotation @ rotation, moving_centre) for rotation in _list_rotations(fixed.grid)]
    )
    source = moving.get_level(level_spacing)
    batches = matrices[:, None] if backend is cpu else [matrices]  # To fit a core's cache, or to saturate a GPU
    peaks = map_in_threads(
        lambda batch: correlator.find_peaks(_resample_batch(source, moving_grid, batch, backend)), batches
    )
    scores, peak_indices = (backend.to_host(backend.xp.concatenate(parts)) for parts in zip(*peaks, strict=True))
    fixed_origin = fixed_grid.to_world([0, 0, 0])
    candidates = []
    for index in np.argsort(-scores, kind="stable")[:candidate_count]:
        translation = moving_grid.to_world(correlator.get_shift(peak_indices[index])[::-1]) - fixed_origin
        candidates.append(matrices[index] @ build_affine(np.eye(3), translation))
    return candidates


def _list_rotations(grid: Grid) -> list[FloatArray]:
    """Return the rotations to search: the whole circle in steps of 15° for a slice."""
    if grid.ndim == 3:
        return _build_volume_rotations()
    normal = compute_plane_normal(grid)
    return [build_rotation_matrix(normal * np.radians(degrees)) for degrees in range(0, 360, 15)]


@cache
def _build_volume_rotations() -> list[FloatArray]:
    """Return a lattice of rotations in steps of 30° up to 67°, and the right-angle rotations of a wrong header."""
    lattice = map(np.array, itertools.product((0, -1, 1, -2, 2), repeat=3))
    vectors = [np.radians(30) * point for point in lattice if point @ point <= 5]
    vectors += [np.radians(degrees) * axis for degrees in (90, -90, 180) for axis in np.eye(3)]
    return list(map(build_rotation_matrix, vectors))


def _build_search_grid(orientation: Grid, spacing: float, extent: FloatArray | float, centre: FloatArray) -> Grid:
    """Return an isotropic grid along the axes of `orientation`. Its sizes are odd, so that it samples a thin slab."""
    axis_mask = orientation.spatial_axis_mask
    axes = orientation.directions * np.where(axis_mask, spacing, orientation.spacing)
    shape = np.where(axis_mask, np.rint(extent / spacing / 2) * 2 + 3, 1)
    return Grid(tuple(shape), build_affine(axes, centre - axes @ (shape - 1) / 2))


def _resample_batch(source: PyramidLevel, grid: Grid, matrices: FloatArray, backend: Backend) -> DeviceArray:
    """Return `source` on `grid` through each of the (N, 4, 4) `matrices`, as (N, Z, Y, X), with a single warp."""
    coefficients = backend.to_device(grid.get_index_map(source.grid, matrices)[:, :3].T)[..., None, None, None]
    z, y, x = (backend.to_device(indices) for indices in np.indices(grid.array_shape, sparse=True))
    positions = coefficients[3] + coefficients[0] * z + coefficients[1] * y + coefficients[2] * x
    positions = backend.to_device(positions.reshape(3, -1, *grid.array_shape[1:]))
    resampled = backend.empty((1, *positions.shape[1:]))
    backend.warp(source.volume, positions, SamplingMap(np.zeros((3, 4)), np.eye(3)), BoundaryMode.MISSING, resampled)
    return resampled.reshape(len(matrices), *grid.array_shape)


class _MaskedCorrelator:
    """The normalised cross-correlation with `fixed` for all shifts, over the voxels that are valid in both arrays."""

    def __init__(self, fixed: DeviceArray, moving_shape: tuple[int, ...], xp: Any) -> None:
        self._xp = xp
        # Shifts with less overlap than this may alias onto each other, since their scores are too low to win.
        min_overlap = np.minimum(fixed.shape, moving_shape) // 5
        self._first_negative_index = moving_shape - min_overlap
        min_sizes = self._first_negative_index + fixed.shape - min_overlap - 1
        self._fft_shape = tuple(map(_find_fft_size, min_sizes.tolist()))
        self._fixed_spectra = self._compute_spectra(fixed[None]).conj()

    def find_peaks(self, moving_batch: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
        """Return the highest score of each array in `moving_batch`, and its flat index for `get_shift`."""
        xp = self._xp
        moving_spectra = self._compute_spectra(moving_batch)
        powers = ((0, 0), (1, 0), (2, 0), (0, 1), (0, 2), (1, 1))  # Of the fixed and the moving intensity
        products = xp.stack([self._fixed_spectra[first] * moving_spectra[second] for first, second in powers])
        count, sum_f, sum_ff, sum_m, sum_mm, sum_fm = xp.fft.irfftn(products, self._fft_shape, (2, 3, 4))
        count = count.clip(min=1)
        fixed_variance = xp.maximum(sum_ff - sum_f * sum_f / count, _MIN_VARIANCE * count)
        moving_variance = xp.maximum(sum_mm - sum_m * sum_m / count, _MIN_VARIANCE * count)
        scores = (sum_fm - sum_f * sum_m / count) ** 2 / (fixed_variance * moving_variance) * xp.sqrt(count)
        scores = scores.reshape(len(moving_batch), -1)
        return xp.amax(scores, 1), scores.argmax(1)

    def get_shift(self, flat_index: int) -> FloatArray:
        """Return the index in the moving array that corresponds to the first voxel of the fixed array."""
        peak = np.array(np.unravel_index(flat_index, self._fft_shape))
        return np.where(peak >= self._first_negative_index, peak - self._fft_shape, peak)

    def _compute_spectra(self, batch: DeviceArray) -> DeviceArray:
        """Return the spectra of the intensities to the powers 0, 1 and 2, with missing voxels set to zero."""
        is_valid = batch == batch
        values = self._xp.where(is_valid, batch, 0)
        return self._xp.fft.rfftn(self._xp.stack([is_valid, values, values * values]), self._fft_shape, (2, 3, 4))


def _find_fft_size(min_size: int) -> int:
    """Return the next size with no prime factor above 5. Importing `scipy.fft` for this would slow the start-up."""
    return next(size for size in itertools.count(min_size) if 30**8 % size == 0)
