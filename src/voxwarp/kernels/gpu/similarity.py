"""Similarity metrics and their gradients with respect to the moved image. Each program writes one partial sum."""

import math

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from voxwarp.kernels.backend import (
    HISTOGRAM_BIN_COUNT,
    MAX_INTENSITY,
    BoundaryMode,
    LocalCCParameters,
    build_parzen_matrix,
    compute_mutual_information,
)
from voxwarp.kernels.gpu.filters import filter_along_axis, has_neighbour
from voxwarp.kernels.gpu.launch import Block, Pointer, count_programs, inline, kernel, launch_over_voxels
from voxwarp.kernels.gpu.trilinear import clamp, clamp_to_positive, get_program_voxels
from voxwarp.kernels.reference import get_constant

_HISTOGRAM_REPLICA_COUNT = 64  # Replicas reduce contention between atomic additions to one bin.


@inline
def _load_pair(fixed: Pointer, moved: Pointer, offsets: Block, mask: Block) -> Block:
    """Return the intensities f and m, and a validity mask of 1.0. All three are 0 where either image is NaN."""
    f, m = tl.load(fixed + offsets, mask, 0.0), tl.load(moved + offsets, mask, 0.0)
    valid = mask & (f + m == f + m)
    return tl.where(valid, f, 0.0), tl.where(valid, m, 0.0), tl.where(valid, 1.0, 0.0)


@inline
def _apply_weight(valid: Block, weight: Pointer, offsets: Block, mask: Block) -> Block:
    if weight is not None:
        valid *= tl.load(weight + offsets, mask, 0.0)
    return valid


@kernel
def _compute_squared_error(
    fixed: Pointer, moved: Pointer, weight: Pointer, grad: Pointer, sums: Pointer, depth: int, height: int, width: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, _indices = get_program_voxels(depth, height, width, BLOCK)
    channel_offset = tl.program_id(1).to(tl.int64) * (depth * height * width)
    f, m, valid = _load_pair(fixed + channel_offset, moved + channel_offset, offsets, mask)
    error = (m - f) * _apply_weight(valid, weight, offsets, mask)
    if grad is not None:
        tl.store(grad + channel_offset + offsets, 2 * error, mask)
    tl.store(sums + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.sum(error * (m - f)))


def mse(fixed: Tensor, moved: Tensor, weight: Tensor | None, grad: Tensor | None) -> Tensor:
    """Implement `Backend.mse`."""
    sums = fixed.new_empty(len(fixed), count_programs(fixed))
    launch_over_voxels(_compute_squared_error, fixed, fixed, moved, weight, grad, sums, channels=len(fixed))
    return sums.sum()


@kernel
def _sum_moments_along_z(
    fixed: Pointer, moved: Pointer, out: Pointer, radius: int, depth: int, height: int, width: int,
    MOMENTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    valid_count = tl.zeros(offsets.shape, tl.float32)
    sum_f = valid_count
    sum_m = valid_count
    sum_ff = valid_count
    sum_mm = valid_count
    sum_fm = valid_count
    for k in range(-radius, radius + 1):
        f, m, valid = _load_pair(fixed, moved, offsets + k * height * width, has_neighbour(mask, indices[0] + k, depth))
        valid_count = valid_count + valid
        sum_f = sum_f + f
        sum_m = sum_m + m
        sum_ff = sum_ff + f * f
        sum_mm = sum_mm + m * m
        sum_fm = sum_fm + f * m
    moments = sum_f, sum_m, sum_ff, sum_mm, sum_fm, valid_count
    for channel in tl.static_range(MOMENTS):
        tl.store(out + offsets, moments[channel], mask)
        out += depth * height * width


@inline
def _sum_along_x(volume: Pointer, channel: tl.constexpr, window: Block) -> Block:
    offsets, mask, x, radius, width, size = window
    volume += size.to(tl.int64) * channel
    total = tl.zeros(offsets.shape, tl.float32)
    for k in range(-radius, radius + 1):
        total += tl.load(volume + offsets + k, has_neighbour(mask, x + k, width), 0.0)
    return total


@kernel
def _compute_lncc(
    moments: Pointer, fixed: Pointer, moved: Pointer, weight: Pointer, terms: Pointer, sums: Pointer,
    variance_floor: float, product_floor: float, window_size: float, radius: int, depth: int, height: int, width: int,
    MOMENTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Sum LNCC over each program's voxels, and write the coefficients a, b and c of its gradient to `terms`.

    Each window contributes a·f − b·m + c to the derivative at each of its voxels.
    """
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    size = depth * height * width
    window = offsets, mask, indices[2], radius, width, size
    inverse_count = 1 / (tl.maximum(_sum_along_x(moments, 5, window), 1.0) if MOMENTS == 6 else window_size)
    mean_f, mean_m = _sum_along_x(moments, 0, window) * inverse_count, _sum_along_x(moments, 1, window) * inverse_count
    var_f = clamp_to_positive(_sum_along_x(moments, 2, window) * inverse_count - mean_f * mean_f) + variance_floor
    var_m = clamp_to_positive(_sum_along_x(moments, 3, window) * inverse_count - mean_m * mean_m) + variance_floor
    cov = _sum_along_x(moments, 4, window) * inverse_count - mean_f * mean_m
    inverse_denominator = 1 / (var_f * var_m + product_floor)
    # In a constant window, rounding can violate the Cauchy-Schwarz bound on the covariance.
    ratio = tl.where(cov * cov <= var_f * var_m * 1.01, cov * inverse_denominator, 0.0)
    ratio *= _apply_weight(_load_pair(fixed, moved, offsets, mask)[2], weight, offsets, mask)
    tl.store(sums + tl.program_id(0), tl.sum(tl.where(mask, ratio * cov, 0.0)))
    if terms is not None:
        a = 2 * ratio * inverse_count
        b = a * cov * inverse_denominator * var_f
        tl.store(terms + offsets, a, mask)
        tl.store(terms + size + offsets, b, mask)
        tl.store(terms + size + size + offsets, b * mean_m - a * mean_f, mask)


@kernel
def _compute_lncc_gradient(
    terms: Pointer, fixed: Pointer, moved: Pointer, grad: Pointer, radius: int, depth: int, height: int, width: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    window = offsets, mask, indices[2], radius, width, depth * height * width
    f, m, valid = _load_pair(fixed, moved, offsets, mask)
    gradient = _sum_along_x(terms, 0, window) * f - _sum_along_x(terms, 1, window) * m + _sum_along_x(terms, 2, window)
    tl.store(grad + offsets, -gradient * valid, mask)


def local_cc(
    fixed: Tensor, moved: Tensor, weight: Tensor | None, window: LocalCCParameters, grad: Tensor | None, scratch: Tensor
) -> Tensor:
    """Implement `Backend.local_cc`."""
    rz, ry, rx = map(int, window.radii)
    moment_count = 5 if window.zero_padded else 6
    z_sums, zy_sums = (fixed.new_empty(moment_count, *fixed.shape[1:]) for _ in range(2))
    sums = fixed.new_empty(count_programs(fixed))
    window_shape = [2 * radius + 1 for radius in (rz, ry, rx)]
    launch_over_voxels(_sum_moments_along_z, fixed, fixed, moved, z_sums, rz, MOMENTS=moment_count)
    filter_along_axis(z_sums, 1, np.ones(window_shape[1]), BoundaryMode.ZERO, zy_sums)
    constants = map(float, (window.variance_floor, window.product_floor, math.prod(window_shape)))
    terms = None if grad is None else scratch
    launch_over_voxels(
        _compute_lncc, fixed, zy_sums, fixed, moved, weight, terms, sums, *constants, rx, MOMENTS=moment_count
    )
    if grad is not None:
        filter_along_axis(scratch, 0, np.ones(window_shape[0]), BoundaryMode.ZERO, z_sums[:3])
        filter_along_axis(z_sums[:3], 1, np.ones(window_shape[1]), BoundaryMode.ZERO, zy_sums[:3])
        launch_over_voxels(_compute_lncc_gradient, fixed, zy_sums, fixed, moved, grad, rx)
    return -sums.sum()


@kernel
def _process_joint_histogram(
    fixed: Pointer, moved: Pointer, weight: Pointer, table: Pointer, grad: Pointer, scale: float, bin_count: int,
    replica_count: int, depth: int, height: int, width: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Accumulate the joint histogram in `table` if `grad` is None.

    Otherwise `table` holds the loss gradient for each bin, and `grad` receives the gradient with respect to `moved`.
    """
    offsets, mask, _indices = get_program_voxels(depth, height, width, BLOCK)
    f, m, valid = _load_pair(fixed, moved, offsets, mask)
    voxel_weight = _apply_weight(valid, weight, offsets, mask)
    row, column = tl.floor(clamp(f * scale, bin_count - 1)), tl.floor(clamp(m * scale, bin_count - 1))
    row_fraction, column_fraction = clamp(f * scale, bin_count) - row, clamp(m * scale, bin_count) - column
    bin_pointer = table + (offsets % replica_count * bin_count + row.to(tl.int32)) * bin_count + column.to(tl.int32)
    if grad is None:
        for k in tl.static_range(4):
            contribution = (
                voxel_weight
                * (row_fraction if k // 2 else 1 - row_fraction)
                * (column_fraction if k % 2 else 1 - column_fraction)
            )
            tl.atomic_add(bin_pointer + k // 2 * bin_count + k % 2, contribution, contribution > 0, sem="relaxed")
    else:
        upper, lower = (
            tl.load(bin_pointer + 1) - tl.load(bin_pointer),
            tl.load(bin_pointer + bin_count + 1) - tl.load(bin_pointer + bin_count),
        )
        tl.store(grad + offsets, (upper * (1 - row_fraction) + lower * row_fraction) * voxel_weight * scale, mask)


def mutual_information(fixed: Tensor, moved: Tensor, weight: Tensor | None, grad: Tensor | None) -> Tensor:
    """Implement `Backend.mutual_information`."""
    counts = fixed.new_zeros(_HISTOGRAM_REPLICA_COUNT, HISTOGRAM_BIN_COUNT, HISTOGRAM_BIN_COUNT)
    scale = (HISTOGRAM_BIN_COUNT - 1) / MAX_INTENSITY
    launch_over_voxels(
        _process_joint_histogram,
        fixed,
        fixed,
        moved,
        weight,
        counts,
        None,
        scale,
        HISTOGRAM_BIN_COUNT,
        _HISTOGRAM_REPLICA_COUNT,
    )
    joint = counts.sum(0, dtype=torch.float64)
    loss, histogram_gradient = compute_mutual_information(joint, get_constant(build_parzen_matrix(), joint), torch.log)
    if grad is not None:
        launch_over_voxels(
            _process_joint_histogram,
            fixed,
            fixed,
            moved,
            weight,
            histogram_gradient.float().contiguous(),
            grad,
            scale,
            HISTOGRAM_BIN_COUNT,
            1,
        )
    return loss
