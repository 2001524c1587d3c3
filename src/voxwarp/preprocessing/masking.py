"""Detecting skull-stripped images, and marking their background as missing."""

import numpy as np

from voxwarp.geometry.alignment import compute_mean_extent
from voxwarp.kernels.backend import BoundaryMode, build_gaussian_kernel
from voxwarp.preprocessing.pyramid import TISSUE_THRESHOLD, ImagePyramid, PyramidLevel

_MAX_BACKGROUND_INTENSITY = 1e-4
_MIN_BACKGROUND_FRACTION = 0.15
_SAMPLE_STRIDE = 37  # A prime, so that the sample does not follow image columns
# The foreground fraction of a voxel's neighbourhood, below which the voxel is masked
_MARGIN_FRACTION = 0.01  # Keeps about 3 mm of background around a brain.
_INTERIOR_FRACTION = 0.9  # Removes the outline too.


def compute_tissue_volume(image: ImagePyramid, spacing: float) -> float:
    """Return the volume of tissue in mm³ (mm² for a slice), measured on voxels of `spacing` mm."""
    level = image.get_level(spacing)
    voxel_count = max(float((level.volume > TISSUE_THRESHOLD).sum()), 1)
    return voxel_count * float(level.grid.spacing[level.grid.spatial_axis_mask].prod())


def is_skull_stripped(image: ImagePyramid, spacing: float) -> bool:
    """Return whether much of `image` has exactly the background intensity, as after masking of any anatomy."""
    volume = image.get_level(spacing).volume
    background_count = float((volume < _MAX_BACKGROUND_INTENSITY).sum())
    return background_count > _MIN_BACKGROUND_FRACTION * float((volume == volume).sum())


def compute_solidity(image: ImagePyramid) -> float:
    """Return the fraction of tissue among the voxels that are not background. A skull or noise lowers it."""
    sample = image.finest_level.volume.reshape(-1)[::_SAMPLE_STRIDE]
    return float((sample > TISSUE_THRESHOLD).sum()) / max(float((sample > _MAX_BACKGROUND_INTENSITY).sum()), 1)


def mask_background(image: ImagePyramid) -> ImagePyramid:
    """Return `image` with its background marked as missing, apart from a margin around the foreground."""
    return _mask_by_foreground_fraction(image, _MARGIN_FRACTION)


def mask_background_and_outline(image: ImagePyramid) -> ImagePyramid:
    """Return `image` with everything but the interior of its foreground marked as missing."""
    return _mask_by_foreground_fraction(image, _INTERIOR_FRACTION)


def _mask_by_foreground_fraction(image: ImagePyramid, min_fraction: float) -> ImagePyramid:
    backend = image.backend
    source = image.finest_level.volume
    foreground = backend.zeros(source.shape)
    foreground[source > 0] = 1
    kernel = build_gaussian_kernel(image.grid.mm_to_voxels(compute_mean_extent(image.foreground_bounds) / 100))
    foreground_fraction = backend.empty(source.shape)
    backend.convolve(foreground, kernel, BoundaryMode.ZERO, foreground_fraction)
    masked = source + 0
    masked[foreground_fraction < min_fraction] = np.nan
    return ImagePyramid(PyramidLevel(masked, image.grid), image.foreground_bounds, True, backend, image.name)
