"""Six-neighbour stencils: the displacement gradient, the diffusion regulariser and Jacobian determinants."""

import triton.language as tl
from torch import Tensor

from voxwarp.kernels.gpu.filters import has_neighbour
from voxwarp.kernels.gpu.inversion import cross, dot
from voxwarp.kernels.gpu.launch import Block, Pointer, count_programs, inline, kernel, launch_over_voxels
from voxwarp.kernels.gpu.trilinear import add_scaled, create_zero_vectors, get_program_voxels, store_vectors


@inline
def _compute_differences(voxel: Pointer, mask: Block, coordinate: Block, size: int, stride: int) -> Block:
    """Return the forward and backward differences along one axis, with NaN for missing or outside voxels."""
    centre = tl.load(voxel, mask, float("nan"))
    next_value = tl.load(voxel + stride, has_neighbour(mask, coordinate + 1, size), float("nan"))
    return next_value - centre, centre - tl.load(
        voxel - stride, has_neighbour(mask, coordinate - 1, size), float("nan")
    )


@inline
def _replace_nan(value: Block, fallback: Block) -> Block:
    return tl.where(value == value, value, fallback)


@inline
def _compute_axis_derivatives(voxel: Pointer, mask: Block, coordinate: Block, size: int, stride: int) -> Block:
    forward, backward = _compute_differences(voxel, mask, coordinate, size, stride)
    forward_filled, backward_filled = (
        _replace_nan(forward, _replace_nan(backward, 0.0)),
        _replace_nan(backward, _replace_nan(forward, 0.0)),
    )
    return (forward_filled + backward_filled) * 0.5, forward_filled, backward_filled


@inline
def _compute_derivatives(voxel: Pointer, mask: Block, indices: Block, shape: Block) -> Block:
    """Return the central, forward and backward differences as (z, y, x) tuples.

    Where one neighbour is missing, the difference on the opposite side replaces it.
    """
    z = _compute_axis_derivatives(voxel, mask, indices[0], shape[0], shape[1] * shape[2])
    y = _compute_axis_derivatives(voxel, mask, indices[1], shape[1], shape[2])
    x = _compute_axis_derivatives(voxel, mask, indices[2], shape[2], 1)
    return (z[0], y[0], x[0]), (z[1], y[1], x[1]), (z[2], y[2], x[2])


@kernel
def _apply_chain_rule(
    moved: Pointer, grad: Pointer, out: Pointer, channels: int, depth: int, height: int, width: int, BLOCK: tl.constexpr
) -> None:
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    size = depth * height * width
    gradient = create_zero_vectors(offsets)
    for _channel in range(channels):
        image_gradient = _compute_derivatives(moved + offsets, mask, indices, (depth, height, width))[0]
        gradient = add_scaled(gradient, image_gradient, tl.load(grad + offsets, mask, 0.0))
        moved += size
        grad += size
    store_vectors(out, offsets, mask, size, gradient, 3)


def compute_displacement_gradient(moved: Tensor, grad: Tensor, out: Tensor) -> None:
    """Implement `Backend.compute_displacement_gradient`."""
    launch_over_voxels(_apply_chain_rule, out, moved, grad, out, len(moved))


@kernel
def _compute_diffusion(
    field: Pointer, grad: Pointer, sums: Pointer, wz: float, wy: float, wx: float, depth: int, height: int, width: int,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    channel_offset = tl.program_id(1).to(tl.int64) * (depth * height * width)
    shape = depth, height, width
    strides = height * width, width, 1
    weights = wz, wy, wx
    penalty = tl.zeros(offsets.shape, tl.float32)
    half_gradient = penalty
    for axis in tl.static_range(3):
        forward, backward = _compute_differences(
            field + channel_offset + offsets, mask, indices[axis], shape[axis], strides[axis]
        )
        forward = _replace_nan(forward, 0.0)
        penalty += forward * forward * weights[axis]
        half_gradient += (_replace_nan(backward, 0.0) - forward) * weights[axis]
    if grad is not None:
        tl.store(grad + channel_offset + offsets, 2 * half_gradient, mask)
    tl.store(sums + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.sum(penalty))


def diffusion(field: Tensor, axis_weights: tuple[float, ...], grad: Tensor | None) -> Tensor:
    """Implement `Backend.diffusion`."""
    sums = field.new_empty(len(field), count_programs(field))
    launch_over_voxels(_compute_diffusion, field, field, grad, sums, *map(float, axis_weights), channels=len(field))
    return sums.sum()


@inline
def _compute_determinant(a: Block, b: Block, c: Block) -> Block:
    """Return det(I + M), where M has the rows `a`, `b` and `c`."""
    return dot((a[0] + 1, a[1], a[2]), cross((b[0], b[1] + 1, b[2]), (c[0], c[1], c[2] + 1)))


@kernel
def _write_determinants(field: Pointer, out: Pointer, depth: int, height: int, width: int, BLOCK: tl.constexpr) -> None:
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    size = depth * height * width
    shape = depth, height, width
    a, b = (
        _compute_derivatives(field + offsets, mask, indices, shape),
        _compute_derivatives(field + size + offsets, mask, indices, shape),
    )
    c = _compute_derivatives(field + size + size + offsets, mask, indices, shape)
    central = _compute_determinant(a[0], b[0], c[0])
    one_sided = tl.minimum(_compute_determinant(a[1], b[1], c[1]), _compute_determinant(a[2], b[2], c[2]))
    tl.store(out + offsets, central, mask)
    tl.store(out + size + offsets, tl.minimum(central, one_sided), mask)


def compute_jacobian_determinants(field: Tensor, out: Tensor) -> None:
    """Implement `Backend.compute_jacobian_determinants`."""
    launch_over_voxels(_write_determinants, out, field, out)
