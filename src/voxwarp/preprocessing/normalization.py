"""Robust intensity statistics of an image, in any units. `data` is a NumPy array or a tensor, on any device."""

import functools
import itertools
import math
from typing import Any

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.background import BRIGHT_BACKGROUND_MARGIN, list_border_faces
from voxwarp.kernels.backend import FloatArray, get_namespace

_SAMPLE_SIZE = 300_000
_MIN_FOREGROUND_SAMPLES = 100
_MAX_TAIL_RATIO = 3
_MIN_BACKGROUND_FRACTION = 0.15


def _subsample(values: Any) -> Any:
    """Return about `_SAMPLE_SIZE` evenly spaced values. The stride is odd, so that it does not follow image columns."""
    flat = values.ravel("K") if isinstance(values, np.ndarray) else values.ravel()
    return flat[:: len(flat) // _SAMPLE_SIZE | 1]


def _sort_finite_values(values: Any) -> FloatArray:
    """Return the finite elements of a flat array in ascending order, on the host. They are sorted on their device."""
    ordered = np.sort(values) if isinstance(values, np.ndarray) else values.sort().values.cpu().numpy()
    ordered = ordered.astype(np.float64)
    return ordered[ordered.searchsorted(-np.inf, "right") : ordered.searchsorted(np.inf)]


def _get_percentile(ordered: FloatArray, percent: float) -> float:
    """Return `np.percentile` of values that are already sorted."""
    position = percent / 100 * (len(ordered) - 1)
    return float(np.interp(position % 1, (0, 1), ordered[[math.floor(position), math.ceil(position)]]))


def _select_above(ordered: FloatArray, threshold: float) -> FloatArray:
    return ordered[ordered.searchsorted(threshold, "right") :]


def sample_intensities(data: Any) -> FloatArray:
    """Return a sorted sample of the finite values of `data`."""
    return _sort_finite_values(_subsample(data))


def find_padding_value(sample: FloatArray) -> float | None:
    """Return the value that a CT scanner writes outside its field of view: one negative value, far below air."""
    if not len(sample) or sample[0] >= 0:
        return None
    rest = _select_above(sample, sample[0])
    if not 0.3 * len(sample) < len(rest) < 0.998 * len(sample):
        return None
    air = _get_percentile(rest, 3)  # Not the minimum, because resampling blurs the boundary of the padding.
    tissue = _get_percentile(rest, 97)
    return float(sample[0]) if air < 0 and air - sample[0] > 0.25 * (tissue - air) else None


def compute_intensity_range(data: Any, sample: FloatArray, has_missing_voxels: bool, name: str) -> tuple[float, float]:
    """Return the background intensity and the 99.5th percentile of the foreground.

    On a bright background, the first value is the larger. `sample` is `sample_intensities(data)`.
    """
    if has_missing_voxels:
        data = data[get_namespace(data).isfinite(data)]
        sample = sample_intensities(data)
    if not len(sample) or (sample[0] == sample[-1] and data.min() == data.max()):
        raise InputError(
            f"{name}: every voxel has the same value or none, so there is nothing to align. Check the file."
        )
    bright_background = None if has_missing_voxels else _find_bright_background(data, sample)
    sign = 1 if bright_background is None else -1
    background = _get_percentile(sample, 0.2) if bright_background is None else -bright_background
    foreground = _select_above(sign * sample[::sign], background)
    if len(foreground) < _MIN_FOREGROUND_SAMPLES:  # A small object in a large image
        values = sign * _sort_finite_values(data.ravel())[::sign]
        background = float(values[0])
        foreground = _select_above(values, background)
    brightest = _get_percentile(foreground, 99.5)
    has_long_tail = brightest - background > _MAX_TAIL_RATIO * (np.median(foreground) - background)
    if has_long_tail and sign > 0 and not has_missing_voxels:
        brightest = _limit_to_coherent_intensity(data, background, brightest)
    return sign * background, sign * brightest


def _limit_to_coherent_intensity(data: Any, background: float, brightest: float) -> float:
    """Return `brightest`, or a lower value if only isolated voxels reach it. Bright anatomy fills blocks of voxels."""
    xp = get_namespace(data)
    volume = data.squeeze()
    stride = max(round((math.prod(volume.shape) / _SAMPLE_SIZE) ** (1 / volume.ndim)), 1)
    corners = itertools.product((slice(0, -1, stride), slice(1, None, stride)), repeat=volume.ndim)
    block_minima = functools.reduce(xp.minimum, (volume[corner] for corner in corners))
    coherent = _select_above(sample_intensities(block_minima), background)
    if len(coherent) < _MIN_FOREGROUND_SAMPLES:
        return brightest
    coherent_brightest = _get_percentile(coherent, 99.5)
    has_outliers = brightest - background > _MAX_TAIL_RATIO * (coherent_brightest - background)
    return coherent_brightest if has_outliers else brightest


def replace_interior_background(data: Any, sample: FloatArray) -> Any | None:
    """Return `data` with a constant background moved below all tissue, or None if it is there already.

    Standardising a masked image leaves its background at 0, in the middle of the tissue's signed intensities.
    """
    zero_count = int(sample.searchsorted(0, "right") - (negative_count := sample.searchsorted(0)))
    tissue_count = len(sample) - zero_count
    if zero_count < _MIN_BACKGROUND_FRACTION * len(sample) or not 0.1 * tissue_count < negative_count < tissue_count:
        return None
    xp = get_namespace(data)
    # An integer image has single zeros within its tissue too. The background's have equal neighbours.
    is_zero = data == 0
    is_background = is_zero
    for axis in (axis for axis, size in enumerate(data.shape) if size > 1):
        is_background = is_background & (xp.roll(is_zero, 1, axis) | xp.roll(is_zero, -1, axis))
    darkest = _get_percentile(sample[:negative_count], 0.2)
    return xp.where(is_background | (data < darkest), np.float32(darkest), data)


def _find_bright_background(data: Any, sample: FloatArray) -> float | None:
    """Return the intensity of the image border if most of it is near the maximum, as in microscopy."""
    xp = get_namespace(data)
    faces = list_border_faces(data)
    border = _get_percentile(_sort_finite_values(xp.concatenate([_subsample(face)[::3] for face in faces])), 25)
    low = _get_percentile(sample, 0.2)
    high = _get_percentile(sample, 98)
    return border if high > low and border > high - BRIGHT_BACKGROUND_MARGIN * (high - low) else None
