"""Pointwise operations: the Adam update and the reduction of a field gradient to an affine gradient."""

import torch
import triton.language as tl
from torch import Tensor

from voxwarp.kernels.backend import AdamStep
from voxwarp.kernels.gpu.launch import Pointer, count_programs, kernel, launch_over_voxels
from voxwarp.kernels.gpu.trilinear import get_program_voxels, load_vectors, store_vectors


@kernel
def _update_adam(
    grad: Pointer, first_moment: Pointer, second_moment: Pointer, step_number: Pointer, learning_rate: float,
    epsilon: float, beta1: float, beta2: float, sz: float, sy: float, sx: float,
    depth: int, height: int, width: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, _indices = get_program_voxels(depth, height, width, BLOCK)
    size = depth * height * width
    n = tl.load(step_number)
    g = load_vectors(grad, offsets, mask, size, 3)
    previous = load_vectors(first_moment, offsets, mask, size, 3)
    gz, gy, gx = g[0] * sz, g[1] * sy, g[2] * sx
    mean_square = tl.load(second_moment + offsets, mask, 0.0) * beta2 + (gz * gz + gy * gy + gx * gx) * (1 - beta2)
    mz, my, mx = (
        previous[0] * beta1 + gz * (1 - beta1),
        previous[1] * beta1 + gy * (1 - beta1),
        previous[2] * beta1 + gx * (1 - beta1),
    )
    bias_correction1 = 1 - tl.exp(n * tl.log(n * 0 + beta1))
    bias_correction2 = 1 - tl.exp(n * tl.log(n * 0 + beta2))
    gain = -learning_rate / bias_correction1 / (tl.sqrt(mean_square / bias_correction2) + epsilon)
    tl.store(second_moment + offsets, mean_square, mask)
    store_vectors(first_moment, offsets, mask, size, (mz, my, mx), 3)
    store_vectors(grad, offsets, mask, size, (mz * gain * sz, my * gain * sy, mx * gain * sx), 3)


def apply_adam(grad: Tensor, first_moment: Tensor, second_moment: Tensor, step: AdamStep) -> None:
    """Implement `Backend.apply_adam`."""
    constants = map(float, (step.learning_rate, step.epsilon, step.beta1, step.beta2, *step.axis_scales))
    launch_over_voxels(_update_adam, grad, grad, first_moment, second_moment, step.step_number, *constants)


@kernel
def _sum_affine_moments(
    field_gradient: Pointer, sums: Pointer, depth: int, height: int, width: int, BLOCK: tl.constexpr
) -> None:
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    gradient = load_vectors(field_gradient, offsets, mask, depth * height * width, 3)
    for row in tl.static_range(3):
        for column in tl.static_range(3):
            tl.store(
                sums + tl.program_id(0) * 12 + row * 4 + column, tl.sum(gradient[row] * indices[column].to(tl.float32))
            )
        tl.store(sums + tl.program_id(0) * 12 + row * 4 + 3, tl.sum(gradient[row]))


def compute_affine_gradient(field_gradient: Tensor) -> Tensor:
    """Implement `Backend.compute_affine_gradient`."""
    sums = field_gradient.new_empty(count_programs(field_gradient), 3, 4)
    launch_over_voxels(_sum_affine_moments, field_gradient, field_gradient, sums)
    return sums.sum(0, dtype=torch.float64)
