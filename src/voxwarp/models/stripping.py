"""Removing the tissue around a model's anatomy, such as the skull and the scalp around a brain."""

from voxwarp.kernels.backend import BoundaryMode, SamplingMap, build_gaussian_kernel
from voxwarp.preprocessing.pyramid import TISSUE_THRESHOLD, ImagePyramid, PyramidLevel, preprocess_array

_MARGIN_SIGMA = 1.5  # Voxels of the probability map
_MAX_DISTANT_PROBABILITY = 0.02  # After smoothing, so about two sigmas from the anatomy
# The volume of distant tissue relative to the anatomy: below 0.02 for stripped brains, 0.2 for EPI, over 0.4 for heads
_MIN_SURROUNDING_FRACTION = 0.08


def has_surrounding_tissue(image: ImagePyramid, foreground: PyramidLevel) -> bool:
    """Return whether `image` has much tissue outside the anatomy whose probability is `foreground`."""
    backend = image.backend
    smoothed = backend.empty(foreground.volume.shape)
    kernel = build_gaussian_kernel(_MARGIN_SIGMA * foreground.grid.spatial_axis_mask[::-1])
    backend.convolve(foreground.volume, kernel, BoundaryMode.EDGE, smoothed)
    is_tissue = image.finest_level.resample(foreground.grid, backend).volume > TISSUE_THRESHOLD
    distant_count = float((is_tissue & (smoothed < _MAX_DISTANT_PROBABILITY)).sum())
    return distant_count > _MIN_SURROUNDING_FRACTION * float(foreground.volume.sum())


def strip_image(image: ImagePyramid, foreground: PyramidLevel) -> ImagePyramid:
    """Return `image` multiplied by the probability `foreground`, and normalised again without the removed tissue."""
    backend = image.backend
    stripped = backend.empty(image.finest_level.volume.shape)
    sampling_map = SamplingMap.from_matrix(image.grid.get_index_map(foreground.grid))
    backend.warp(foreground.volume, None, sampling_map, BoundaryMode.ITK, stripped)
    stripped[stripped < _MAX_DISTANT_PROBABILITY] = 0
    stripped *= image.finest_level.volume
    return preprocess_array(stripped, image.grid, image.name, None, backend)
