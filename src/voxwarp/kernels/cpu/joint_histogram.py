"""Mutual information and its gradient, from a joint histogram with bilinear bin weights."""

import numpy as np

from voxwarp.kernels.backend import (
    HISTOGRAM_BIN_COUNT,
    MAX_INTENSITY,
    FloatArray,
    build_parzen_matrix,
    compute_mutual_information,
)
from voxwarp.kernels.cpu.jit import inline, kernel, map_rows, reduce_rows, to_optional_argument
from voxwarp.kernels.cpu.simd import LANES, Vector, extract_lane, floor, gather_pairs, store, to_int
from voxwarp.kernels.cpu.similarity import apply_weight, load_pair

_BINS_PER_UNIT = (HISTOGRAM_BIN_COUNT - 1) / MAX_INTENSITY


@inline
def _find_bins(f: Vector, m: Vector) -> tuple[Vector, Vector, Vector]:
    """Return the flat index of the first of the four bins around (f, m), and the fractional row and column."""
    f, m = (
        min(max(f * _BINS_PER_UNIT, 0), HISTOGRAM_BIN_COUNT - 1),
        min(max(m * _BINS_PER_UNIT, 0), HISTOGRAM_BIN_COUNT - 1),
    )
    row, column = min(floor(f), HISTOGRAM_BIN_COUNT - 2), min(floor(m), HISTOGRAM_BIN_COUNT - 2)
    return to_int(row * HISTOGRAM_BIN_COUNT + column), f - row, m - column


@kernel
def _accumulate_histogram(
    start: int, stop: int, fixed: FloatArray, moved: FloatArray, weight: FloatArray, counts: FloatArray
) -> None:
    width = fixed.shape[3]
    for offset in range(start * width, stop * width, LANES):
        remaining = stop * width - offset
        f, m, valid = load_pair(fixed, moved, offset, remaining)
        bin_indices, row_fraction, column_fraction = _find_bins(f, m)
        voxel_weight = apply_weight(valid, weight, offset, remaining)
        a, b, c, d = (
            voxel_weight * (1 - row_fraction) * (1 - column_fraction),
            voxel_weight * (1 - row_fraction) * column_fraction,
            voxel_weight * row_fraction * (1 - column_fraction),
            voxel_weight * row_fraction * column_fraction,
        )
        for i in range(LANES):
            bin_index = extract_lane(bin_indices, i)
            counts[bin_index] += extract_lane(a, i)
            counts[bin_index + 1] += extract_lane(b, i)
            counts[bin_index + HISTOGRAM_BIN_COUNT] += extract_lane(c, i)
            counts[bin_index + HISTOGRAM_BIN_COUNT + 1] += extract_lane(d, i)


@kernel
def _gather_histogram_gradient(
    start: int,
    stop: int,
    fixed: FloatArray,
    moved: FloatArray,
    weight: FloatArray,
    histogram_gradient: FloatArray,
    grad: FloatArray,
) -> None:
    """Write to `grad` the derivative of the interpolated `histogram_gradient` along the moved intensity."""
    width = fixed.shape[3]
    for offset in range(start * width, stop * width, LANES):
        remaining = stop * width - offset
        f, m, valid = load_pair(fixed, moved, offset, remaining)
        bin_indices, row_fraction, _ = _find_bins(f, m)
        a, b = gather_pairs(histogram_gradient, 0, bin_indices)
        c, d = gather_pairs(histogram_gradient, HISTOGRAM_BIN_COUNT, bin_indices)
        store(
            grad,
            offset,
            remaining,
            ((b - a) * (1 - row_fraction) + (d - c) * row_fraction)
            * apply_weight(valid, weight, offset, remaining)
            * _BINS_PER_UNIT,
        )


def mutual_information(
    fixed: FloatArray, moved: FloatArray, weight: FloatArray | None, grad: FloatArray | None
) -> float:
    """Implement `Backend.mutual_information`."""
    arguments = fixed, moved, to_optional_argument(weight)
    counts = reduce_rows(_accumulate_histogram, fixed.shape, (HISTOGRAM_BIN_COUNT**2,), *arguments).reshape(
        HISTOGRAM_BIN_COUNT, HISTOGRAM_BIN_COUNT
    )
    loss, histogram_gradient = compute_mutual_information(counts, build_parzen_matrix(), np.log)
    if grad is not None:
        map_rows(
            _gather_histogram_gradient,
            fixed.shape,
            *arguments,
            np.ascontiguousarray(histogram_gradient, np.float32),
            grad,
        )
    return float(loss)
