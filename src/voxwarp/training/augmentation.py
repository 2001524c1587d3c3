"""Random changes to the affine alignment, the shape and the intensities of a training image.

Lengths are in voxels of the grid's finest axis, and intensities are fractions of that of the brightest tissue.
"""

import numpy as np

from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.kernels.backend import Backend, BoundaryMode, DeviceArray, FloatArray, SamplingMap, build_gaussian_kernel

_ELASTIC_SD = 0.8
_ELASTIC_KNOT_SPACING = 10
_BIAS_SD = 0.04
_BIAS_KNOT_SPACING = 20
_MAX_BLUR_SIGMA = 0.5
_MAX_NOISE_SD = 0.03


def get_axis_weights(grid: Grid) -> FloatArray:
    """Return the finest spacing in voxels of each axis (X, Y, Z): below 1 for thick slices, and 0 for a single one."""
    return grid.mm_to_voxels(grid.finest_spacing)[::-1]


def sample_affine(grid: Grid, sd: float, rng: np.random.Generator) -> FloatArray:
    """Return a random affine about the centre of `grid`, whose elements differ from the identity with this `sd`."""
    weights = get_axis_weights(grid)
    strain = np.eye(3) + rng.normal(0, sd, (3, 3)) * np.outer(weights, weights)
    linear = grid.directions @ strain @ np.linalg.inv(grid.directions)
    translation = grid.directions @ (rng.normal(0, sd / 2, 3) * weights * grid.extent)
    return build_affine(linear, grid.centre + translation - linear @ grid.centre)


def sample_smooth_noise(
    grid: Grid, sds: FloatArray, knot_spacing: float, rng: np.random.Generator, backend: Backend
) -> DeviceArray:
    """Return (C, Z, Y, X) noise that is interpolated between normally distributed knots, with `sds` by channel."""
    weights = get_axis_weights(grid)[::-1]
    knots_per_voxel = np.divide(1 / knot_spacing, weights, out=np.zeros(3), where=weights > 0)
    knot_counts = np.ceil(knots_per_voxel * grid.array_shape + 1).astype(int).tolist()
    knots = backend.sample_normal((len(sds), *knot_counts), rng)
    for channel, sd in zip(knots, sds.tolist(), strict=True):
        channel *= sd
    noise = backend.empty((len(sds), *grid.array_shape))
    backend.warp(knots, None, SamplingMap.from_matrix(build_affine(np.diag(knots_per_voxel))), BoundaryMode.EDGE, noise)
    return noise


def sample_elastic_field(
    grid: Grid,
    rng: np.random.Generator,
    backend: Backend,
    sd: float = _ELASTIC_SD,
    knot_spacing: float = _ELASTIC_KNOT_SPACING,
) -> DeviceArray:
    """Return a smooth random displacement field, in voxels of `grid`."""
    return sample_smooth_noise(grid, sd * get_axis_weights(grid)[::-1], knot_spacing, rng, backend)


def blur_volume(volume: DeviceArray, grid: Grid, sigmas: FloatArray | float, backend: Backend) -> DeviceArray:
    """Return `volume` smoothed by a Gaussian, with one sigma or with one for each array axis."""
    blurred = backend.empty(volume.shape)
    backend.convolve(volume, build_gaussian_kernel(sigmas * get_axis_weights(grid)[::-1]), BoundaryMode.EDGE, blurred)
    return blurred


def augment_intensity(
    volume: DeviceArray, grid: Grid, intensity_scale: float, rng: np.random.Generator, backend: Backend
) -> DeviceArray:
    """Return `volume` with blur in half of the calls, a bias field, and noise in its foreground."""
    augmented = blur_volume(volume, grid, rng.uniform(0, _MAX_BLUR_SIGMA, 3) * rng.integers(2), backend)
    augmented *= 1 + sample_smooth_noise(grid, np.array([_BIAS_SD]), _BIAS_KNOT_SPACING, rng, backend)
    noise = backend.sample_normal(augmented.shape, rng) * (intensity_scale * rng.uniform(0, _MAX_NOISE_SD))
    return augmented + noise * (augmented > 0)
