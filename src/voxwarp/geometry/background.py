"""Estimation of an image's background value, with which resampling pads it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxwarp.geometry.image import Image
from voxwarp.kernels.backend import get_namespace

# The following three are fractions of the intensity range.
BRIGHT_BACKGROUND_MARGIN = 0.15  # The border of a bright background is this close to the maximum.
_DARK_BACKGROUND_MARGIN = 0.1  # The border of a dark background is this close to the minimum.
_MIN_BACKGROUND_OFFSET = 0.25  # A positive minimum below this is the noise of a magnitude image.

_SAMPLE_VOXELS = 30_000
_BORDER_QUANTILE_COUNT = 100  # They are added to the sample, so that its range includes a thin background.
_BIN_COUNT = 40
_MIN_MODE_FRACTION = 0.03  # Of the sample, in one bin
_MIN_MODE_TO_VALLEY_RATIO = 3


def estimate_background(image: Image) -> float:
    """Return the value of the image's background, such as -1000 for CT, or 0 if its border shows none.

    The border of a cropped image lies in tissue, so a border value counts only if it is exactly constant, a
    negative mode, or at one end of the intensity range. The noise of a magnitude image gives exactly 0.
    """
    data = image.data.squeeze()
    border = np.sort(_sample_border(data))
    if not border.size or np.count_nonzero(border) < border.size / 2:
        return 0.0
    values = np.concatenate([_sample_finite_values(data), border[:: border.size // _BORDER_QUANTILE_COUNT + 1]])
    low, high = np.percentile(values, [0.5, 99.5])
    if low == high and np.nanmin(data) == np.nanmax(data):
        return 0.0
    border_median = border[border.size // 2]
    if np.count_nonzero(border == border_median) >= border.size / 2:
        return float(border_median)
    value_range = high - low
    if low < 0 < value_range:
        modes = (_find_negative_mode(sample, low, value_range / _BIN_COUNT) for sample in (border, values))
        return next((mode for mode in modes if mode is not None), 0.0)
    is_bright = border[border.size // 4] > high - BRIGHT_BACKGROUND_MARGIN * value_range  # As in microscopy
    is_dark = border_median < low + _DARK_BACKGROUND_MARGIN * value_range
    has_offset = low > _MIN_BACKGROUND_OFFSET * value_range
    return float(border_median) if is_bright or (is_dark and has_offset) else 0.0


def list_border_faces(data: Any) -> list[Any]:
    """Return views of the first and the last slice of an array or tensor, along each axis longer than one voxel."""
    moveaxis = get_namespace(data).moveaxis
    return [moveaxis(data, axis, 0)[end] for axis, size in enumerate(data.shape) if size > 1 for end in (0, -1)]


def _find_negative_mode(values: NDArray[np.float64], low: float, bin_width: float) -> float | None:
    """Return the lowest mode of `values` that a valley separates from 0. A map of signed noise has none."""
    values = values[values >= low]
    bins = np.minimum((values - low) // bin_width, _BIN_COUNT).astype(int)
    zero_bin = int(min(-low // bin_width, _BIN_COUNT + 1))
    counts = np.bincount(bins, minlength=_BIN_COUNT + 2)[: zero_bin + 1]
    for index, count in enumerate(counts[:-1]):
        valley_count = counts[index + 1 :].min()
        if count > max(_MIN_MODE_FRACTION * values.size, counts[index + 1], _MIN_MODE_TO_VALLEY_RATIO * valley_count):
            return float(np.quantile(values[np.abs(bins - index) <= 1], 0.5, method="lower"))
    return None


def _sample_border(data: NDArray[Any]) -> NDArray[np.float64]:
    """Return a sample of the outermost voxels of a 2-D or 3-D array, with about equal counts from each face."""
    faces = list_border_faces(data)
    count_per_face = min([face.size for face in faces] + [_SAMPLE_VOXELS // 6])
    return np.concatenate([np.empty(0), *(_sample_finite_values(face, count_per_face) for face in faces)])


def _sample_finite_values(data: NDArray[Any], count: int = _SAMPLE_VOXELS) -> NDArray[np.float64]:
    """Return the finite values of a regular lattice of at least about `count` elements."""
    stride = max(int((data.size / count) ** (1 / max(data.ndim, 1))), 1)
    values = np.ravel(data[(slice(None, None, stride),) * data.ndim]).astype(np.float64)
    return values[np.isfinite(values)]
