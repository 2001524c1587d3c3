"""Random acquisition and preprocessing artefacts for synthetic images.

Lengths are in voxels of the grid's finest axis, and intensities are fractions of that of the brightest tissue.
A constant that ends in `_RANGE` gives the bounds of a uniform distribution.
"""

import numpy as np

from voxwarp.geometry.grid import Grid
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, BoundaryMode, DeviceArray, build_gaussian_kernel
from voxwarp.kernels.reference import get_constant
from voxwarp.preprocessing.pyramid import PyramidLevel
from voxwarp.training.augmentation import blur_volume, get_axis_weights, sample_smooth_noise

_MAX_NOISE_SD = 0.07
_NOISE_SD_EXPONENT = 1.5  # It favours low noise.
_SMOOTH_NOISE_PROBABILITY = 0.5
_WHITE_NOISE_GAIN = 0.6
_BLUR_SIGMA_RANGE = (0.1, 0.85)

_MASK_SIGMA_RANGE = (1.2, 3.5)
_MASK_NOISE_SD_RANGE = (0, 0.9)
_MASK_KNOT_SPACING = 12
_MAX_MASK_THRESHOLD = 0.8
_MASK_TIGHTNESS_RANGE = (0.15, 1)

_REMAPPING_PROBABILITY = 0.13
_REMAPPING_TABLE_SIZE = 1000
_REMAPPING_KNOTS = (0, 0.07, 0.3, 0.6, 0.85, 1)
_FIRST_KNOT_FACTOR_RANGE = (0.4, 2)
_KNOT_FACTOR_RANGE = (0.85, 1.15)
_KNOT_INTENSITY_RANGE = (0.05, 1)

_BIAS_SD_RANGE = (0, 0.14)
_BIAS_KNOT_SPACING = 45

_THICK_SLICE_PROBABILITY = 0.2
_SLICE_THICKNESS_RANGE = (1.5, 7)
_LOW_RESOLUTION_PROBABILITY = 0.06
_DOWNSAMPLING_RANGE = (1.2, 3)
_SLICE_PROFILE_RANGE = (0.1, 0.45)  # The sigma of the anti-aliasing filter, per voxel of added thickness

_TRUNCATION_PROBABILITY = 0.05
_TRUNCATED_FRACTION_RANGE = (0, 0.3)


def to_indices(volume: DeviceArray, backend: Backend) -> DeviceArray:
    """Return `volume` truncated to integers, for `apply_lookup_table`."""
    return backend.xp.asarray(volume, dtype=backend.xp.int64)


def apply_lookup_table(table: np.ndarray, indices: DeviceArray, like: DeviceArray, backend: Backend) -> DeviceArray:
    """Return `table[indices]` with the type and device of the volume `like`, without synchronising a GPU."""
    return (cpu.to_device(table) if backend is cpu else get_constant(table, like))[indices]


def add_blur_and_noise(
    image: DeviceArray, grid: Grid, max_intensity: float, rng: np.random.Generator, backend: Backend
) -> DeviceArray:
    """Return the magnitude of `image` with blur and noise. Blurred noise simulates an image that was resampled."""
    noise = backend.sample_normal(image.shape, rng)
    noise = noise * (_MAX_NOISE_SD * rng.random() ** _NOISE_SD_EXPONENT * max_intensity)
    is_noise_smooth = rng.random() < _SMOOTH_NOISE_PROBABILITY
    sigma = rng.uniform(*_BLUR_SIGMA_RANGE)
    if is_noise_smooth:
        return abs(blur_volume(image + noise, grid, sigma, backend))
    return abs(blur_volume(image, grid, sigma, backend) + _WHITE_NOISE_GAIN * noise)


def sample_stripping_mask(
    foreground: DeviceArray, grid: Grid, rng: np.random.Generator, backend: Backend
) -> DeviceArray:
    """Return a mask around `foreground` as skull stripping gives it: from tight to loose, with residual tissue."""
    proximity = blur_volume(foreground, grid, rng.uniform(*_MASK_SIGMA_RANGE), backend)
    noise = sample_smooth_noise(grid, rng.uniform(*_MASK_NOISE_SD_RANGE, 1), _MASK_KNOT_SPACING, rng, backend)
    threshold = _MAX_MASK_THRESHOLD * rng.uniform(*_MASK_TIGHTNESS_RANGE) ** 2
    return (proximity * backend.xp.exp(noise) > threshold) | (foreground > 0)


def remap_intensities(image: DeviceArray, rng: np.random.Generator, backend: Backend) -> DeviceArray:
    """Return `image`, in some calls mapped through a random piecewise linear function.

    The function follows the partial volume effect, so a boundary may differ from both sides, as in inversion recovery.
    """
    if rng.random() >= _REMAPPING_PROBABILITY:
        return image
    knots = np.array(_REMAPPING_KNOTS)
    knots[1] *= rng.uniform(*_FIRST_KNOT_FACTOR_RANGE)
    knots[2:-1] *= rng.uniform(*_KNOT_FACTOR_RANGE, len(knots) - 3)
    intensities = np.append(0, rng.uniform(*_KNOT_INTENSITY_RANGE, len(knots) - 1))
    table = np.interp(np.linspace(0, 1, _REMAPPING_TABLE_SIZE + 1), knots, intensities / intensities.max())
    return apply_lookup_table(table, to_indices(image.clip(max=1) * _REMAPPING_TABLE_SIZE, backend), image, backend)


def sample_bias_field(grid: Grid, rng: np.random.Generator, backend: Backend) -> DeviceArray:
    """Return a smooth multiplicative bias field."""
    return backend.xp.exp(sample_smooth_noise(grid, rng.uniform(*_BIAS_SD_RANGE, 1), _BIAS_KNOT_SPACING, rng, backend))


def reduce_resolution(image: DeviceArray, grid: Grid, rng: np.random.Generator, backend: Backend) -> DeviceArray:
    """Return `image`, in some calls downsampled along one or all axes and upsampled to `grid` again."""
    factors = np.ones(3)
    selector = rng.random()
    if selector < _THICK_SLICE_PROBABILITY:
        thickness = rng.uniform(*_SLICE_THICKNESS_RANGE)
        factors[rng.choice(np.flatnonzero(grid.spatial_axis_mask))] = thickness
    elif selector < _THICK_SLICE_PROBABILITY + _LOW_RESOLUTION_PROBABILITY:
        factors *= rng.uniform(*_DOWNSAMPLING_RANGE)
    else:
        return image
    factors = np.maximum(factors * get_axis_weights(grid), 1)
    coarse_grid = grid.resize(np.ceil(grid.shape / factors))
    kernel = build_gaussian_kernel((factors[::-1] - 1) * rng.uniform(*_SLICE_PROFILE_RANGE))
    blurred = backend.empty(image.shape)
    backend.convolve(image, kernel, BoundaryMode.EDGE, blurred)
    return PyramidLevel(blurred, grid).resample(coarse_grid, backend).resample(grid, backend).volume


def truncate_field_of_view(image: DeviceArray, rng: np.random.Generator) -> None:
    """In some calls, set a slab at one end of one axis of `image` to zero."""
    if rng.random() >= _TRUNCATION_PROBABILITY:
        return
    axis = 1 + rng.integers(3)
    depth = int(rng.uniform(*_TRUNCATED_FRACTION_RANGE) * image.shape[axis])
    slab = slice(depth) if rng.integers(2) else slice(image.shape[axis] - depth, None)
    image[(*[slice(None)] * axis, slab)] = 0
