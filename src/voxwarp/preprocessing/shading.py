"""Removing smooth shading, such as a surface coil's, for the measures that assume one intensity relation everywhere.

The gain is exponential along each axis. A more flexible model would also remove anatomy, and differently in each
contrast.
"""

import math
from dataclasses import replace

import numpy as np

from voxwarp.kernels.backend import MAX_INTENSITY, Backend, DeviceArray, FloatArray
from voxwarp.preprocessing.pyramid import FOREGROUND_THRESHOLD, ImagePyramid, PyramidLevel

_SAMPLES_PER_AXIS = 20
_MIN_SAMPLE_COUNT = 100
_QUANTILE = 0.8  # The fit follows the brighter tissue, which noise and partial volumes disturb least.
_ITERATION_COUNT = 6
_MIN_RESIDUAL = 0.05
_RIDGE_WEIGHT = 1e-3
# Anatomy alone changes the log intensity by up to this much per standard deviation of the foreground's position.
_ANATOMICAL_SLOPE = 0.14


def remove_image_shading(image: ImagePyramid) -> ImagePyramid:
    """Return `image` without its shading."""
    level = remove_shading(image.finest_level, image.backend)
    return image if level.volume is image.finest_level.volume else replace(image, finest_level=level)


def remove_shading(level: PyramidLevel, backend: Backend) -> PyramidLevel:
    """Return `level` without its shading."""
    return PyramidLevel(correct_shading(level.volume, backend), level.grid)


def correct_shading(volume: DeviceArray, backend: Backend) -> DeviceArray:
    """Return a normalised (1, Z, Y, X) `volume` divided by its shading, or `volume` itself if it has none."""
    strides = [math.ceil(size / _SAMPLES_PER_AXIS) for size in volume.shape[1:]]
    sample = backend.to_host(volume[0][tuple(slice(None, None, stride) for stride in strides)])
    is_foreground = sample > FOREGROUND_THRESHOLD
    if is_foreground.sum() < _MIN_SAMPLE_COUNT:
        return volume
    indices, intensities = np.argwhere(is_foreground) * strides, sample[is_foreground]
    centre, deviations = indices.mean(0), indices.std(0) + 1e-6
    slopes = _fit_log_slopes((indices - centre) / deviations, intensities)
    slopes = np.where(abs(slopes) > _ANATOMICAL_SLOPE, slopes / deviations, 0)
    if not slopes.any():
        return volume
    # The gain is constant beyond the foreground, where it would amplify noise without limit.
    z_gain, y_gain, x_gain = (
        backend.to_device(np.exp(-slope * (positions.clip(low, high) - mean)))
        for positions, slope, mean, low, high in zip(
            np.indices(volume.shape[1:], sparse=True), slopes, centre, indices.min(0), indices.max(0), strict=True
        )
    )
    corrected = volume * (z_gain * y_gain)
    corrected *= x_gain
    brightest = np.percentile(intensities * np.exp((centre - indices) @ slopes), 99.5)
    backend.rescale(corrected, 0, float(brightest), MAX_INTENSITY, corrected)
    return corrected


def _fit_log_slopes(positions: FloatArray, intensities: FloatArray) -> FloatArray:
    """Return the slopes of a quantile regression of the log intensity on (N, 3) `positions`."""
    design = np.column_stack([positions, np.ones(len(positions))])
    log_intensities = np.log(intensities)
    weights = np.ones(len(positions))
    for _ in range(_ITERATION_COUNT):
        weighted = design.T * (weights / weights.sum())
        coefficients = np.linalg.solve(weighted @ design + _RIDGE_WEIGHT * np.eye(4), weighted @ log_intensities)
        residuals = log_intensities - design @ coefficients
        weights = np.where(residuals > 0, _QUANTILE, 1 - _QUANTILE) / np.maximum(abs(residuals), _MIN_RESIDUAL)
    return coefficients[:3]
