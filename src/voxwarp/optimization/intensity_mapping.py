"""Mapping one image of an aligned multimodal pair to the other's contrast, so that LNCC can refine the result."""

from dataclasses import replace

import numpy as np

from voxwarp.geometry.transform import AffineAndField
from voxwarp.kernels.backend import MAX_INTENSITY, FloatArray
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel
from voxwarp.preprocessing.shading import remove_image_shading
from voxwarp.similarity.pair_statistics import PairStatistics

_SAMPLE_STRIDE = 5
_SOURCE_BIN_COUNT = 60
_TARGET_BIN_COUNT = 180
_MIN_SAMPLES_PER_BIN = 50
_TABLE_SIZE = 1000


def match_intensities(
    fixed: ImagePyramid, moving: ImagePyramid, transform: AffineAndField, spacing: float
) -> tuple[ImagePyramid, ImagePyramid]:
    """Return the pair, with the image that better predicts the other mapped to the other's intensities."""
    fixed, moving = map(remove_image_shading, (fixed, moving))
    statistics = PairStatistics.from_pair(fixed, moving, transform, spacing)
    fixed_values, moved_values = (image.ravel()[::_SAMPLE_STRIDE] for image in (statistics.fixed, statistics.moved))
    is_foreground = fixed_values + moved_values > 0
    if not is_foreground.any():
        return fixed, moving
    fixed_values, moved_values = fixed_values[is_foreground], moved_values[is_foreground]
    forward_table, forward_score = _fit_lookup_table(fixed_values, moved_values)
    backward_table, backward_score = _fit_lookup_table(moved_values, fixed_values)
    if forward_score >= backward_score:
        return _apply_lookup_table(fixed, forward_table), moving
    return fixed, _apply_lookup_table(moving, backward_table)


def _fit_lookup_table(source: FloatArray, target: FloatArray) -> tuple[FloatArray, float]:
    """Return the median `target` for each `source` intensity, and the fraction of absolute deviation it explains."""
    histogram = np.histogram2d(source, target, (_SOURCE_BIN_COUNT, _TARGET_BIN_COUNT), [(0, MAX_INTENSITY)] * 2)[0]
    counts = histogram.sum(1)
    medians = ((histogram.cumsum(1) < counts[:, None] / 2).sum(1) + 0.5) * MAX_INTENSITY / _TARGET_BIN_COUNT
    valid_bins = np.flatnonzero(counts >= min(_MIN_SAMPLES_PER_BIN, counts.max()))
    bin_positions = np.linspace(0, _SOURCE_BIN_COUNT, _TABLE_SIZE + 1)
    table = np.interp(bin_positions, np.append(0, valid_bins + 0.5), np.append(0, medians[valid_bins]))
    residual = np.abs(target - table[(source * (_TABLE_SIZE / MAX_INTENSITY)).astype(int)]).sum()
    return table, 1 - residual / (np.abs(target - np.median(target)).sum() + 1e-9)


def _apply_lookup_table(image: ImagePyramid, table: FloatArray) -> ImagePyramid:
    xp = image.backend.xp
    volume = image.finest_level.volume
    indices = xp.asarray(xp.nan_to_num(volume * (_TABLE_SIZE / MAX_INTENSITY)), dtype=xp.int32)
    mapped = image.backend.to_device(table)[indices] + 0 * volume  # Missing voxels stay NaN.
    return replace(image, finest_level=PyramidLevel(mapped, image.grid))
