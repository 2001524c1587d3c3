"""Turning a pair of masks or label maps into distance maps, which have gradients away from their borders too."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from voxwarp.geometry.alignment import compute_mean_extent
from voxwarp.geometry.content import classify_content
from voxwarp.geometry.image import Image
from voxwarp.kernels.backend import FloatArray
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel
from voxwarp.runtime.threads import map_in_threads

_SAMPLE_STRIDE = 101
_MIN_EQUAL_FRACTION = 0.3  # Of adjacent foreground voxels. This quick test spares most images the classification.
_MIN_SHARED_FRACTION = 0.7  # Of the label values
_RELATIVE_RANGE = 0.15  # Of the foreground's extent: the distance at which the maps saturate
_MIN_RANGE_VOXELS = 3
_INNER_RANGE_FRACTION = 0.25  # For the borders between labels, which lie closer together
_CODE_LENGTH = 8


class DistanceMaps(NamedTuple):
    """One label map as images.

    Attributes:
        outline: The signed distance to the foreground's border, mapped to [0, 1].
        labels: For several labels, the distance to the nearest border, times a vector that identifies the label.
    """

    outline: ImagePyramid
    labels: ImagePyramid | None


def build_distance_maps(fixed: ImagePyramid, moving: ImagePyramid) -> tuple[DistanceMaps, DistanceMaps] | None:
    """Return the maps of both images, or None unless they are two masks, or label maps with the same labels."""
    if (fixed_labels := _recover_labels(fixed)) is None or (moving_labels := _recover_labels(moving)) is None:
        return None
    fixed_values, moving_values = (np.unique(labels[labels != 0]) for labels in (fixed_labels, moving_labels))
    label_count = max(len(fixed_values), len(moving_values))
    if label_count > 1 and len(np.intersect1d(fixed_values, moving_values)) < _MIN_SHARED_FRACTION * label_count:
        return None
    values = np.union1d(fixed_values, moving_values) if label_count > 1 else None
    distance_range = max(
        _RELATIVE_RANGE * compute_mean_extent(fixed.foreground_bounds), _MIN_RANGE_VOXELS * fixed.grid.finest_spacing
    )
    fixed_maps, moving_maps = map_in_threads(
        lambda item: _build_maps(*item, values, distance_range), [(fixed, fixed_labels), (moving, moving_labels)]
    )
    return fixed_maps, moving_maps


def _build_maps(
    image: ImagePyramid, labels: np.ndarray, values: np.ndarray | None, distance_range: float
) -> DistanceMaps:
    """Return the maps of `labels` on the grid of `image`. `values` has the labels of both images, or None for masks."""
    grid = image.grid
    start, stop = grid.find_bounds(image.foreground_bounds.corners, distance_range / grid.finest_spacing + 1)
    bounds = grid.crop_to_bounds(start, stop)
    labels = labels[tuple(map(slice, start[::-1], stop[::-1]))]
    is_foreground = labels != 0

    def build_pyramid(volume: FloatArray) -> ImagePyramid:
        level = PyramidLevel(image.backend.to_device(volume), bounds)
        return replace(image, finest_level=level, foreground_bounds=bounds, intensity_range=(0, 1))

    distances = _compute_border_distances(is_foreground, grid.spacing[::-1], distance_range)
    outline = build_pyramid(0.5 + np.where(is_foreground, distances, -distances)[None] / 2)
    if values is None:
        return DistanceMaps(outline, None)
    distances = _compute_border_distances(labels, grid.spacing[::-1], _INNER_RANGE_FRACTION * distance_range)
    codes = _build_codes(len(values))[:, values.searchsorted(labels).clip(max=len(values) - 1)]
    return DistanceMaps(outline, build_pyramid(codes * (distances * is_foreground)))


def _recover_labels(image: ImagePyramid) -> np.ndarray | None:
    """Return the (Z, Y, X) labels that `image` was normalised from, with a background of 0, or None for intensities."""
    flat = image.finest_level.volume.reshape(-1)
    first, second = flat[:-1:_SAMPLE_STRIDE], flat[1::_SAMPLE_STRIDE]
    is_foreground = (first > 0) & (second > 0)
    if (
        image.has_missing_voxels
        or ((first == second) & is_foreground).sum() < _MIN_EQUAL_FRACTION * is_foreground.sum()
    ):
        return None
    low, high = image.intensity_range
    values = image.backend.to_host(image.finest_level.volume) * np.float32(high - low)
    # Normalisation has clipped any rare, much higher labels to one fractional value.
    is_integral = (abs(values - np.rint(values)) < 0.01) | (values == values.max())
    labels = np.ceil(values - 0.01).astype(np.int32)
    is_label_map = is_integral.all() and classify_content(Image.from_array(labels, image.grid, image.name)) == "labels"
    return labels[0] if is_label_map else None


def _build_codes(label_count: int) -> FloatArray:
    """Return a unit column for each label. They are orthogonal if there are few, and otherwise random."""
    if label_count <= _CODE_LENGTH:
        return np.eye(label_count, dtype=np.float32)
    codes = np.random.default_rng(0).standard_normal((_CODE_LENGTH, label_count), np.float32)
    return codes / np.linalg.norm(codes, axis=0)


def _compute_border_distances(labels: np.ndarray, spacing: FloatArray, distance_range: float) -> FloatArray:
    """Return each voxel's distance to another label, as a fraction of `distance_range` mm, and at most 1."""
    from scipy import ndimage  # Its import would slow the start-up of every registration.

    is_border = np.zeros(labels.shape, bool)
    for axis in range(labels.ndim):
        values, mask = np.moveaxis(labels, axis, 0), np.moveaxis(is_border, axis, 0)
        mask[1:] |= values[1:] != values[:-1]
        mask[:-1] |= values[1:] != values[:-1]
    distances = ndimage.distance_transform_edt(~is_border, spacing) + spacing[np.array(labels.shape) > 1].min() / 2
    return (distances / distance_range).clip(max=1).astype(np.float32)
