"""Classification of an image as a label map or as intensities, from its voxels, its header and its file name.

Regions of equal voxels do not prove a label map, since nearest-neighbour upsampling gives them to any image. What
resampling preserves is that intensities are ordered: a value borders on similar values, and behaves like the next one.
"""

import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from voxwarp.geometry.image import Image, LabelMap, Picture
from voxwarp.geometry.labels import is_integral

Content = Literal["labels", "intensities", "ambiguous", "constant"]

_SAMPLE_VOXELS = 150_000
_RANK_SHIFTS = (1, 2, 3)
_BACKGROUND_SAMPLE_STRIDE = 7

# Thresholds on `_NeighborStatistics`. On brain atlases, `shift_overlap` is below 0.15 and `neighbor_count` below 12.
_MAX_TRIVIAL_LABEL_COUNT = 16
_MIN_INTERIOR_FRACTION = 0.1  # Below it, the image holds isolated points or objects.
_MIN_REGION_EQUAL_FRACTION = 0.15  # Below it, the image has no regions of equal voxels.
_MIN_INTENSITY_SHIFT_OVERLAP = 0.25
_MIN_INTENSITY_NEIGHBOR_COUNT = 40
_MIN_QUANTIZED_NEIGHBOR_COUNT = 8
_MAX_QUANTIZED_STEP_RATIO = 0.9
_MIN_UNORDERED_EQUAL_FRACTION = 0.5
_MIN_UNORDERED_STEP_RATIO = 0.95
_MIN_LAYERED_EQUAL_FRACTION = 0.55
_MAX_LAYERED_NEIGHBOR_COUNT = 7
_MAX_LABEL_SHIFT_OVERLAP = 0.2
_MAX_LABEL_NEIGHBOR_COUNT = 20
_MIN_LABEL_EQUAL_FRACTION = 0.3

_LABEL_WORDS = re.compile(r"d?seg|segmentations?|labels?(tr|ts)?|labelmaps?|aseg|[aw]m?parc|parc\w*|masks?|gt|rois?")
_INTENSITY_WORDS = re.compile(r"flair|pdw?|ct|pet|spect|bold|dwi|adc|fa|probseg|prob\w*|images(tr|ts)?")
_RELAXATION_WEIGHTING = re.compile(r"(?<![a-z])t[12]w?(?![a-z0-9])")


@dataclass(frozen=True, kw_only=True)
class _NeighborStatistics:
    """Statistics of pairs of adjacent voxels. An edge is a pair of unequal values; the background is the mode."""

    value_count: int
    interior_fraction: float  # Of the edges, those that do not involve the background
    equal_fraction: float  # Of the pairs that do not involve the background, those of equal values
    native_equal_fraction: float  # The same without repeated rows and columns
    neighbor_count: float  # The mean number of distinct values on which a value borders
    step_ratio: float  # The mean rank difference across interior edges, relative to that of random pairs
    shift_overlap: float  # The overlap of the edges' co-occurrence matrix with itself, shifted along its diagonal


def classify_content(image: Image) -> Content:
    """Return the type of content of `image`. Its file name decides only if its header and its voxels do not."""
    if isinstance(image, LabelMap):
        return "labels"
    if isinstance(image, Picture) and image.pixels.ndim == 3:
        return "intensities"
    rows = _sample_adjacent_rows(image.data)
    if not is_integral(rows):
        return "intensities"
    statistics = _compute_neighbor_statistics(rows)
    content: Content
    if image.header_info.declares_labels:
        content = "labels"
    elif statistics is None:
        content = "constant"
    elif (content := _classify_statistics(statistics)) == "ambiguous":
        content = _classify_file_name(image.name)
    # The sample may have missed a fractional value, and every voxel is tested only if that would change the answer.
    return content if content == "intensities" or is_integral(image.data) else "intensities"


def _classify_statistics(statistics: _NeighborStatistics) -> Content:
    """Classify by thresholds with wide margins. Statistics between the margins are ambiguous."""
    is_shift_invariant = statistics.shift_overlap > _MIN_INTENSITY_SHIFT_OVERLAP
    if statistics.value_count <= _MAX_TRIVIAL_LABEL_COUNT:
        is_quantized = (
            is_shift_invariant
            and statistics.neighbor_count > _MIN_QUANTIZED_NEIGHBOR_COUNT
            and statistics.step_ratio < _MAX_QUANTIZED_STEP_RATIO
        )
        return "ambiguous" if is_quantized else "labels"
    if statistics.interior_fraction < _MIN_INTERIOR_FRACTION:
        return "labels"
    if statistics.equal_fraction < _MIN_REGION_EQUAL_FRACTION:
        return "intensities"
    if statistics.equal_fraction > _MIN_UNORDERED_EQUAL_FRACTION and statistics.step_ratio > _MIN_UNORDERED_STEP_RATIO:
        return "labels"  # Regions whose values have no order
    if (
        is_shift_invariant
        or statistics.native_equal_fraction < _MIN_REGION_EQUAL_FRACTION
        or statistics.neighbor_count > _MIN_INTENSITY_NEIGHBOR_COUNT
    ):
        # Regions with few neighbours may be labels numbered by position, or a coarsely quantised smooth image.
        is_layered = (
            statistics.equal_fraction > _MIN_LAYERED_EQUAL_FRACTION
            and statistics.neighbor_count < _MAX_LAYERED_NEIGHBOR_COUNT
        )
        return "ambiguous" if is_layered else "intensities"
    resembles_atlas = (
        statistics.shift_overlap < _MAX_LABEL_SHIFT_OVERLAP
        and statistics.neighbor_count < _MAX_LABEL_NEIGHBOR_COUNT
        and statistics.equal_fraction > _MIN_LABEL_EQUAL_FRACTION
    )
    return "labels" if resembles_atlas else "ambiguous"


def _classify_file_name(name: str) -> Content:
    """Classify by the words of the file's name or, if they are inconclusive, by those of its directory's name."""
    for part in PurePath(name).parts[:-3:-1]:
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z]{2})", " ", part).lower())
        if any(map(_LABEL_WORDS.fullmatch, words)):
            return "labels"
        if any(map(_INTENSITY_WORDS.fullmatch, words)) or _RELAXATION_WEIGHTING.search(part.lower()):
            return "intensities"
    return "ambiguous"


def _sample_adjacent_rows(data: NDArray[Any]) -> NDArray[Any]:
    """Return evenly spaced non-constant rows and the row after each, as (2, row count, row length)."""
    data = data.squeeze()
    memory_order = np.argsort(np.abs(data.strides))[::-1].tolist()
    volume = data.transpose(memory_order)[(None,) * (3 - data.ndim)]
    row_minima = np.fmin.reduce(volume, axis=2)
    planes, rows = np.nonzero(row_minima < np.fmax.reduce(volume, axis=2))
    if not len(rows) and row_minima.size > 1:  # Each row is constant, but the rows may differ.
        return _sample_adjacent_rows(row_minima)
    selection = slice(None, None, len(rows) * volume.shape[2] // _SAMPLE_VOXELS | 1)  # An odd stride
    row_pairs = np.minimum([rows[selection], rows[selection] + 1], volume.shape[1] - 1)
    return np.nan_to_num(volume[planes[selection], row_pairs], posinf=0, neginf=0)


def _compute_neighbor_statistics(rows: NDArray[Any]) -> _NeighborStatistics | None:
    """Return the statistics of `_sample_adjacent_rows`, or None if it has no edge."""
    if rows.dtype.kind == "f":
        rows = np.rint(rows)
    pairs = _list_adjacent_pairs(rows[0], rows)
    edges = pairs[:, pairs[0] != pairs[1]]
    if not edges.size:
        return None
    common_values, counts = np.unique(pairs[0, ::_BACKGROUND_SAMPLE_STRIDE], return_counts=True)
    background = common_values[counts.argmax()]
    values = np.unique(edges)
    ranks = np.searchsorted(values, edges)
    interior_ranks = ranks[:, (edges != background).all(0)]
    random_steps = np.abs(interior_ranks[0] - np.random.default_rng(0).permutation(interior_ranks[1]))

    stride = len(values) + max(_RANK_SHIFTS)
    cells, cell_counts = np.unique(ranks.min(0) * stride + ranks.max(0), return_counts=True)  # A sparse matrix
    overlap_count = 0
    for shift in _RANK_SHIFTS:
        _, indices, shifted_indices = np.intersect1d(cells, cells + shift * (stride + 1), True, return_indices=True)
        overlap_count += np.minimum(cell_counts[indices], cell_counts[shifted_indices]).sum()

    native_rows = rows[:, :, np.append(True, (rows[0, :, 1:] != rows[0, :, :-1]).any(0))]
    native_pairs = _list_adjacent_pairs(native_rows[0], native_rows[:, (rows[0] != rows[1]).any(1)])
    return _NeighborStatistics(
        value_count=len(values),
        interior_fraction=interior_ranks.shape[1] / edges.shape[1],
        equal_fraction=_compute_equal_fraction(pairs, background),
        native_equal_fraction=_compute_equal_fraction(native_pairs, background),
        neighbor_count=2 * len(cells) / len(values),
        step_ratio=np.abs(interior_ranks[0] - interior_ranks[1]).sum() / max(random_steps.sum(), 1),
        shift_overlap=overlap_count / (len(_RANK_SHIFTS) * edges.shape[1]),
    )


def _list_adjacent_pairs(rows: NDArray[Any], row_pairs: NDArray[Any]) -> NDArray[Any]:
    """Return as (2, n) the pairs of values along `rows`, and across the two halves of `row_pairs`."""
    return np.concatenate([np.stack([rows[:, :-1], rows[:, 1:]]).reshape(2, -1), row_pairs.reshape(2, -1)], axis=1)


def _compute_equal_fraction(pairs: NDArray[Any], background: float) -> float:
    is_foreground = (pairs[0] != background) & (pairs[1] != background)
    return np.count_nonzero(is_foreground & (pairs[0] == pairs[1])) / max(int(np.count_nonzero(is_foreground)), 1)
