"""The squared error and LNCC, and their gradients with respect to the moved image."""

import math

from voxwarp.kernels.backend import BoundaryMode, FloatArray, LocalCCParameters, build_box_kernel
from voxwarp.kernels.cpu.filters import (
    FilterPlan,
    allocate_task_buffers,
    filter_along_y,
    filter_along_z,
    find_missing_rows,
    get_ring_offset,
    plan_filter,
)
from voxwarp.kernels.cpu.jit import allocate_row_sums, inline, kernel, map_rows, to_optional_argument
from voxwarp.kernels.cpu.simd import LANES, Vector, iota, is_present, load, reduce_add, splat, store, where


@inline
def load_pair(fixed: FloatArray, moved: FloatArray, offset: int, remaining: int) -> tuple[Vector, Vector, Vector]:
    """Return the intensities f and m, and a validity mask of 1.0. All three are 0 where either image is NaN."""
    f, m = load(fixed, offset, remaining), load(moved, offset, remaining)
    valid = is_present(f + m) & (iota(0) < remaining)
    return where(valid, f, 0), where(valid, m, 0), where(valid, 1, 0)


@inline
def apply_weight(valid: Vector, weight: FloatArray, offset: int, remaining: int) -> Vector:
    """Return `valid` times the voxel weights at `offset`, or `valid` itself if `weight` is absent."""
    return valid * load(weight, offset, remaining) if weight.size else valid


@kernel
def _compute_squared_error(
    start: int, stop: int, fixed: FloatArray, moved: FloatArray, weight: FloatArray, grad: FloatArray, sums: FloatArray
) -> None:
    channels, depth, height, width = fixed.shape
    for row in range(start, stop):
        loss = splat(0)
        for channel in range(channels):
            for x in range(0, width, LANES):
                offset = (channel * depth * height + row) * width + x
                remaining = width - x
                f, m, valid = load_pair(fixed, moved, offset, remaining)
                error = (m - f) * apply_weight(valid, weight, row * width + x, remaining)
                loss += error * (m - f)
                if grad.size:
                    store(grad, offset, remaining, error * 2)
        sums[row] = reduce_add(loss)


def mse(fixed: FloatArray, moved: FloatArray, weight: FloatArray | None, grad: FloatArray | None) -> float:
    """Implement `Backend.mse`."""
    sums = allocate_row_sums(fixed.shape)
    map_rows(
        _compute_squared_error,
        fixed.shape,
        fixed,
        moved,
        to_optional_argument(weight),
        to_optional_argument(grad),
        sums,
    )
    return float(sums.sum())


@inline
def _sum_moments_along_z(
    fixed: FloatArray, moved: FloatArray, z: int, padded_index: int, plan: FilterPlan, ring: FloatArray
) -> None:
    _, depth, height, width = fixed.shape
    y = plan.y_voxels[padded_index]
    radius = len(plan.z_taps) // 2
    slot = get_ring_offset(ring, 0, padded_index)
    channel_stride = ring.shape[1] * ring.shape[2]
    for x in range(0, width, LANES):
        valid_count = sum_f = sum_m = sum_ff = sum_mm = sum_fm = splat(0)
        for plane in range(max(z - radius, 0), min(z + radius + 1, depth) if y >= 0 else 0):
            f, m, valid = load_pair(fixed, moved, (plane * height + y) * width + x, width - x)
            valid_count = valid_count + valid
            sum_f = sum_f + f
            sum_m = sum_m + m
            sum_ff = sum_ff + f * f
            sum_mm = sum_mm + m * m
            sum_fm = sum_fm + f * m
        for channel, moment in enumerate((sum_f, sum_m, sum_ff, sum_mm, sum_fm, valid_count)):
            store(ring, channel * channel_stride + slot + x, LANES, moment)


@inline
def _sum_along_x(lines: FloatArray, first_line: int, x: int, plan: FilterPlan) -> tuple[Vector, Vector, Vector]:
    """Return the window sums along x of the three lines from `first_line`."""
    a = b = c = splat(0)
    pitch = lines.shape[1]
    for k in range(len(plan.x_taps)):
        offset = first_line * pitch + x + k
        a, b, c = (
            a + load(lines, offset, LANES),
            b + load(lines, offset + pitch, LANES),
            c + load(lines, offset + 2 * pitch, LANES),
        )
    return a, b, c


@kernel
def _compute_lncc(
    start: int,
    stop: int,
    plan: FilterPlan,
    ring: FloatArray,
    lines: FloatArray,
    fixed: FloatArray,
    moved: FloatArray,
    weight: FloatArray,
    constants: tuple[float, float, float],
    terms: FloatArray,
    sums: FloatArray,
) -> None:
    """Sum LNCC over each row, and write the coefficients a, b and c of its gradient to `terms`.

    Each window contributes a·f − b·m + c to the derivative at each of its voxels. A `window_size` of 0 means that each
    window is normalised by its count of valid voxels.
    """
    _, depth, height, width = fixed.shape
    variance_floor, product_floor, window_size = constants
    size = depth * height * width
    for row in range(start, stop):
        z, y = divmod(row, height)
        for padded_index in find_missing_rows(row, start, y, plan):
            _sum_moments_along_z(fixed, moved, z, padded_index, plan, ring)
        for channel in range(5 if window_size else 6):
            filter_along_y(ring, channel, y, plan, lines)
        lncc_sum = splat(0)
        for x in range(0, width, LANES):
            offset = row * width + x
            remaining = width - x
            sum_f, sum_m, sum_ff = _sum_along_x(lines, 0, x, plan)
            sum_mm, sum_fm, valid_count = _sum_along_x(lines, 3, x, plan)
            inverse_count = splat(1 / window_size) if window_size else 1 / max(valid_count, 1)
            mean_f, mean_m = sum_f * inverse_count, sum_m * inverse_count
            var_f = max(sum_ff * inverse_count - mean_f * mean_f, 0) + variance_floor
            var_m = max(sum_mm * inverse_count - mean_m * mean_m, 0) + variance_floor
            cov = sum_fm * inverse_count - mean_f * mean_m
            product = var_f * var_m
            inverse_denominator = 1 / (product + product_floor)
            # In a constant window, rounding can violate the Cauchy-Schwarz bound on the covariance.
            ratio = where(cov * cov <= product * 1.01, cov * inverse_denominator, 0)
            ratio *= apply_weight(load_pair(fixed, moved, offset, remaining)[2], weight, offset, remaining)
            lncc_sum += ratio * cov
            a = ratio * inverse_count * 2
            b = a * cov * inverse_denominator * var_f
            store(terms, offset, remaining, a)
            store(terms, size + offset, remaining, b)
            store(terms, 2 * size + offset, remaining, b * mean_m - a * mean_f)
        sums[row] = reduce_add(lncc_sum)


@kernel
def _compute_lncc_gradient(
    start: int,
    stop: int,
    plan: FilterPlan,
    ring: FloatArray,
    lines: FloatArray,
    fixed: FloatArray,
    moved: FloatArray,
    terms: FloatArray,
    grad: FloatArray,
) -> None:
    _, _, height, width = fixed.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        for channel in range(3):
            for padded_index in find_missing_rows(row, start, y, plan):
                filter_along_z(terms, channel, z, padded_index, plan, ring, channel)
            filter_along_y(ring, channel, y, plan, lines)
        for x in range(0, width, LANES):
            offset = row * width + x
            remaining = width - x
            f, m, valid = load_pair(fixed, moved, offset, remaining)
            a, b, c = _sum_along_x(lines, 0, x, plan)
            store(grad, offset, remaining, (b * m - a * f - c) * valid)


def local_cc(
    fixed: FloatArray,
    moved: FloatArray,
    weight: FloatArray | None,
    window: LocalCCParameters,
    grad: FloatArray | None,
    scratch: FloatArray,
) -> float:
    """Implement `Backend.local_cc`."""
    taps = build_box_kernel(window.radii)
    plan = plan_filter(fixed.shape, taps, BoundaryMode.ZERO)
    sums = allocate_row_sums(fixed.shape)
    window_size = math.prod(map(len, taps)) if window.zero_padded else 0
    constants = float(window.variance_floor), float(window.product_floor), float(window_size)
    map_rows(
        allocate_task_buffers(_compute_lncc, plan, 6),
        fixed.shape,
        fixed,
        moved,
        to_optional_argument(weight),
        constants,
        scratch,
        sums,
    )
    if grad is not None:
        map_rows(allocate_task_buffers(_compute_lncc_gradient, plan, 3), fixed.shape, fixed, moved, scratch, grad)
    return -float(sums.sum())
