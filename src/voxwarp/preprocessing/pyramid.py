"""The image pyramid: a normalised image, its foreground bounds, and its downsampled levels."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import Image
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import (
    MAX_INTENSITY,
    Backend,
    BoundaryMode,
    DeviceArray,
    SamplingMap,
    build_gaussian_kernel,
    get_namespace,
)
from voxwarp.preprocessing.normalization import (
    compute_intensity_range,
    find_padding_value,
    replace_interior_background,
    sample_intensities,
)

# Normalised intensities are 0 in the background and 1 in the brightest tissue.
FOREGROUND_THRESHOLD = 0.02
TISSUE_THRESHOLD = 0.12  # Above any noise

_MAX_CACHED_LEVELS = 24  # Each moving image of a study may request new spacings from the fixed image.
_MIN_DOWNSAMPLING_FACTOR = 1.15
_THICK_SLICE_FACTOR = 1.9  # Relative to the requested spacing
_MIN_AXIS_SIZE = 6  # Voxels. A thin slab thus keeps its third dimension on every level.


@dataclass(frozen=True, eq=False)
class PyramidLevel:
    """An image at one resolution."""

    volume: DeviceArray  # (C, Z, Y, X), with NaN for missing voxels
    grid: Grid

    def resample(self, grid: Grid, backend: Backend) -> "PyramidLevel":
        """Return this level linearly interpolated on `grid`, with NaN outside its field of view."""
        if grid.matches(self.grid):
            return self
        volume = backend.empty((len(self.volume), *grid.array_shape))
        sampling_map = SamplingMap.from_matrix(grid.get_index_map(self.grid))
        backend.warp(self.volume, None, sampling_map, BoundaryMode.MISSING, volume)
        return PyramidLevel(volume, grid)


@dataclass(frozen=True, eq=False)
class ImagePyramid:
    """A normalised image on a backend's device. Coarser levels are computed on demand, and cached."""

    finest_level: PyramidLevel
    foreground_bounds: Grid  # The part of `grid` that encloses the foreground
    has_missing_voxels: bool
    backend: Backend
    name: str
    intensity_range: tuple[float, float] = (0, 1)  # The original intensities that were mapped to 0 and 1
    _levels: dict[float, PyramidLevel] = field(default_factory=dict, init=False)

    @property
    def grid(self) -> Grid:
        return self.finest_level.grid

    def get_level(self, spacing: float) -> PyramidLevel:
        """Return the whole image with voxels of about `spacing` mm. An axis that is already coarser is unchanged."""
        if spacing < _MIN_DOWNSAMPLING_FACTOR * self.grid.finest_spacing:
            return self.finest_level
        if (level := self._levels.get(spacing)) is None:
            level = self._downsample_level(self.get_level(spacing / 2), spacing)
            if len(self._levels) >= _MAX_CACHED_LEVELS:
                self._levels.clear()
            self._levels[spacing] = level
        return level

    def get_foreground_level(self, spacing: float, margin: int = 3) -> PyramidLevel:
        """Return a copy of `get_level(spacing)`, cropped to the foreground plus `margin` voxels."""
        level = self.get_level(spacing)
        start, stop = level.grid.find_bounds(self.foreground_bounds.corners, margin)
        cropped = level.volume[(slice(None), *map(slice, start[::-1], stop[::-1]))]
        volume = self.backend.empty(cropped.shape)
        volume[:] = cropped
        return PyramidLevel(volume, level.grid.crop_to_bounds(start, stop))

    def upsample_thick_slices(self, spacing: float) -> "ImagePyramid":
        """Return the image interpolated to about `spacing` mm along each axis whose voxels are much longer."""
        is_thick = self.grid.spatial_axis_mask & (self.grid.spacing > _THICK_SLICE_FACTOR * spacing)
        if not is_thick.any():
            return self

        def upsample_grid(grid: Grid) -> Grid:
            return grid.resize(np.where(is_thick, np.rint(grid.extent / spacing), grid.shape))

        finest_level = self.finest_level.resample(upsample_grid(self.grid), self.backend)
        return replace(self, finest_level=finest_level, foreground_bounds=upsample_grid(self.foreground_bounds))

    def warp(self, transform: Transform, grid: Grid) -> DeviceArray:
        """Return the image resampled through `transform` on `grid`, with NaN outside its field of view."""
        source = self.finest_level.volume
        moved = self.backend.empty((len(source), *grid.array_shape))
        displacement, sampling_map = transform.get_sampling_map(grid, self.grid, self.backend)
        self.backend.warp(source, displacement, sampling_map, BoundaryMode.MISSING, moved)
        return moved

    def _downsample_level(self, level: PyramidLevel, spacing: float) -> PyramidLevel:
        backend = self.backend
        target_shape = np.maximum(np.rint(self.grid.extent / spacing), _MIN_AXIS_SIZE)
        is_downsampled = _MIN_DOWNSAMPLING_FACTOR * target_shape < level.grid.shape
        grid = level.grid.resize(np.where(is_downsampled, target_shape, level.grid.shape))
        antialiasing_sigmas = 0.5 * np.sqrt(np.maximum((grid.spacing / level.grid.spacing) ** 2 - 1, 0))
        kernel = build_gaussian_kernel(antialiasing_sigmas[::-1])
        sampling_map = SamplingMap.from_matrix(grid.get_index_map(level.grid))

        def downsample_volume(volume: DeviceArray) -> DeviceArray:
            smoothed = backend.empty(volume.shape)
            downsampled = backend.empty((len(volume), *grid.array_shape))
            backend.convolve(volume, kernel, BoundaryMode.EDGE, smoothed)
            backend.warp(smoothed, None, sampling_map, BoundaryMode.EDGE, downsampled)
            return downsampled

        if not self.has_missing_voxels:
            return PyramidLevel(downsample_volume(level.volume), grid)
        # Normalised convolution: missing voxels neither spread nor darken their neighbours.
        is_valid = level.volume == level.volume
        valid_fraction = downsample_volume(backend.zeros(level.volume.shape) + is_valid)
        valid_fraction[valid_fraction < 0.5] = np.nan
        return PyramidLevel(downsample_volume(backend.xp.where(is_valid, level.volume, 0)) / valid_fraction, grid)


def preprocess_image(image: Image, orientation: Grid | None = None, backend: Backend = cpu) -> ImagePyramid:
    """Return the pyramid of `image`, with its axes ordered like those of `orientation` for memory locality."""
    return preprocess_array(image.array, image.grid, image.name, orientation, backend)


def preprocess_array(
    data: Any, source_grid: Grid, name: str, orientation: Grid | None, backend: Backend
) -> ImagePyramid:
    """Return `preprocess_image` of a (1, Z, Y, X) array or tensor on `source_grid`. A tensor stays on its device."""
    if source_grid.ndim < 2:
        raise InputError(f"{name}: has {source_grid}, but registration needs a 2-D or 3-D image.")
    xp = get_namespace(data)
    sample = sample_intensities(data)
    padding = find_padding_value(sample)
    if padding is None and (replaced := replace_interior_background(data, sample)) is not None:
        data, sample = replaced, sample_intensities(replaced)
    is_integer = xp is np and data.dtype.kind != "f"
    has_missing_voxels = padding is not None or not (is_integer or xp.isfinite(data).all())
    if has_missing_voxels:
        is_valid = xp.isfinite(data) if padding is None else xp.isfinite(data) & (data != padding)
        data = xp.where(is_valid, data, np.float32(np.nan))
    low, high = intensity_range = compute_intensity_range(data, sample, has_missing_voxels, name)
    if max(abs(low), abs(high)) > 1e30 or abs(high - low) < 1e-30 + 1e-3 * abs(low):  # Beyond float32
        data = (data - low) / (high - low)
        low, high = 0, 1
    grid = source_grid.reorient((orientation or source_grid).directions)
    permutation = np.rint(grid.get_index_map(source_grid))[:3, :3]
    flipped_axes = (1 + np.flatnonzero(permutation.sum(1) < 0)).tolist()
    data = xp.moveaxis(xp.flip(data, flipped_axes), (1 + np.abs(permutation).argmax(0)).tolist(), [1, 2, 3])
    volume = backend.empty(data.shape)
    backend.rescale(backend.to_device(data), low, high, MAX_INTENSITY, volume)
    bounds = _find_foreground_bounds(volume, grid, backend)
    return ImagePyramid(PyramidLevel(volume, grid), bounds, has_missing_voxels, backend, name, intensity_range)


def _find_foreground_bounds(volume: DeviceArray, grid: Grid, backend: Backend) -> Grid:
    is_foreground = volume[0] > FOREGROUND_THRESHOLD
    xy_projection = is_foreground.any(0)
    profiles = (xy_projection.any(0), xy_projection.any(1), is_foreground.any(2).any(1))
    occupied_indices = [np.flatnonzero(backend.to_host(profile)) for profile in profiles]
    min_shape = np.minimum(grid.shape, _MIN_AXIS_SIZE)  # A flat object keeps the dimensions of its image.
    start = np.minimum([indices[0] for indices in occupied_indices], grid.shape - min_shape)
    stop = np.maximum([indices[-1] + 1 for indices in occupied_indices], start + min_shape)
    return grid.crop_to_bounds(start, stop)
