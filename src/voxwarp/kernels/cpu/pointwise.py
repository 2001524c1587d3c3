"""Allocation and pointwise operations."""

from typing import Any

import numpy as np

from voxwarp.kernels.backend import AdamStep, FloatArray
from voxwarp.kernels.cpu.jit import allocate_row_sums, kernel, map_rows
from voxwarp.kernels.cpu.simd import LANES, iota, load, reduce_add, splat, sqrt, store


def empty(shape: tuple[int, ...]) -> FloatArray:
    """Implement `Backend.empty`."""
    return np.empty(shape, np.float32)


def zeros(shape: tuple[int, ...]) -> FloatArray:
    """Implement `Backend.zeros`."""
    return np.zeros(shape, np.float32)


def to_device(array: Any) -> FloatArray:
    """Implement `Backend.to_device`."""
    if hasattr(array, "cpu"):
        array = array.cpu().contiguous().numpy()
    # Other flags would make Numba compile another signature.
    return np.require(array, np.float32, ["C", "A", "W", "E"])


def to_host(volume: FloatArray) -> FloatArray:
    """Implement `Backend.to_host`."""
    return volume


def sample_normal(shape: tuple[int, ...], rng: np.random.Generator) -> FloatArray:
    """Implement `Backend.sample_normal`."""
    return rng.standard_normal(shape, np.float32)


def copy_where(out: FloatArray, values: FloatArray, mask: np.ndarray) -> None:
    """Implement `Backend.copy_where`."""
    np.copyto(out, values, where=mask)


@kernel
def _rescale_rows(
    start: int, stop: int, source: FloatArray, low: float, scale: float, ceiling: float, out: FloatArray
) -> None:
    width = source.shape[3]
    for offset in range(start * width, stop * width, LANES):
        remaining = stop * width - offset
        # This argument order preserves NaN.
        store(out, offset, remaining, min(ceiling, max(0, (load(source, offset, remaining) - low) * scale)))


def rescale(source: FloatArray, low: float, high: float, ceiling: float, out: FloatArray) -> None:
    """Implement `Backend.rescale`."""
    map_rows(_rescale_rows, out.shape, source, float(low), 1 / float(high - low), float(ceiling), out)


@kernel
def _update_adam(
    start: int,
    stop: int,
    grad: FloatArray,
    first_moment: FloatArray,
    second_moment: FloatArray,
    scales: FloatArray,
    constants: tuple[float, ...],
) -> None:
    _, depth, height, width = grad.shape
    beta1, beta2, learning_rate, bias_correction, epsilon = constants
    size = depth * height * width
    for offset in range(start * width, stop * width, LANES):
        remaining = stop * width - offset
        g = (
            load(grad, offset, remaining) * scales[0],
            load(grad, size + offset, remaining) * scales[1],
            load(grad, 2 * size + offset, remaining) * scales[2],
        )
        mean_square = load(second_moment, offset, remaining) * beta2 + (g[0] * g[0] + g[1] * g[1] + g[2] * g[2]) * (
            1 - beta2
        )
        store(second_moment, offset, remaining, mean_square)
        gain = -learning_rate / (sqrt(mean_square * bias_correction) + epsilon)
        for c in range(3):
            mean = load(first_moment, c * size + offset, remaining) * beta1 + g[c] * (1 - beta1)
            store(first_moment, c * size + offset, remaining, mean)
            store(grad, c * size + offset, remaining, mean * gain * scales[c])


def apply_adam(grad: FloatArray, first_moment: FloatArray, second_moment: FloatArray, step: AdamStep) -> None:
    """Implement `Backend.apply_adam`."""
    step_number = step.step_number.item()
    learning_rate = step.learning_rate / (1 - step.beta1**step_number)
    bias_correction = 1 / (1 - step.beta2**step_number)
    constants = tuple(map(float, (step.beta1, step.beta2, learning_rate, bias_correction, step.epsilon)))
    map_rows(
        _update_adam, grad.shape, grad, first_moment, second_moment, tuple(map(float, step.axis_scales)), constants
    )


@kernel
def _sum_row_moments(start: int, stop: int, field_gradient: FloatArray, sums: FloatArray) -> None:
    _, depth, height, width = field_gradient.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        for c in range(3):
            value_sum = x_weighted_sum = splat(0)
            for x in range(0, width, LANES):
                value = load(field_gradient, (c * depth * height + row) * width + x, width - x)
                value_sum = value_sum + value
                x_weighted_sum = x_weighted_sum + value * iota(x)
            row_sum = np.float64(reduce_add(value_sum))
            sums[row, c, 0] = row_sum * z
            sums[row, c, 1] = row_sum * y
            sums[row, c, 2] = reduce_add(x_weighted_sum)
            sums[row, c, 3] = row_sum


def compute_affine_gradient(field_gradient: FloatArray) -> FloatArray:
    """Implement `Backend.compute_affine_gradient`."""
    sums = allocate_row_sums(field_gradient.shape, 3, 4)
    map_rows(_sum_row_moments, field_gradient.shape, field_gradient, sums)
    return sums.sum(0)
