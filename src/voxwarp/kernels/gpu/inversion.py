"""Inversion of a displacement field by Newton's method at each point."""

import triton.language as tl
from torch import Tensor

from voxwarp.kernels.backend import INVERSION_TOLERANCE, INVERSION_TRUST_RADIUS, MAX_INVERSION_STEPS
from voxwarp.kernels.gpu.launch import Block, Pointer, inline, kernel, launch_over_voxels
from voxwarp.kernels.gpu.trilinear import (
    add_scaled,
    find_cell,
    get_program_voxels,
    interpolate,
    load_vectors,
    store_vectors,
)


@inline
def cross(a: Block, b: Block) -> Block:
    """Return the cross product of two three-component tuples."""
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inline
def dot(a: Block, b: Block) -> Block:
    """Return the dot product of two three-component tuples."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline
def _select_vectors(mask: Block, a: Block, b: Block) -> Block:
    return tl.where(mask, a[0], b[0]), tl.where(mask, a[1], b[1]), tl.where(mask, a[2], b[2])


@inline
def _compute_newton_step(field: Pointer, shape: Block, p: Block, target: Block) -> Block:
    """Return the squared norm of the residual `target - p - field(p)`, and the Newton step from `p`.

    Where the Jacobian is nearly singular or has a negative determinant, the step is the residual itself.
    """
    cell_geometry = find_cell(p, shape, False)
    size = shape[0] * shape[1] * shape[2]
    uz, a = interpolate(field, cell_geometry)
    uy, b = interpolate(field + size, cell_geometry)
    ux, c = interpolate(field + size + size, cell_geometry)
    residual = target[0] - p[0] - uz, target[1] - p[1] - uy, target[2] - p[2] - ux
    column_z = a[0] + 1, b[0], c[0]
    column_y = a[1], b[1] + 1, c[1]
    column_x = a[2], b[2], c[2] + 1
    adjugate = cross(column_y, column_x), cross(column_x, column_z), cross(column_z, column_y)
    determinant = dot(adjugate[0], column_z)
    scale = 1 / tl.maximum(determinant, 1e-3)
    newton_step = (
        dot(adjugate[0], residual) * scale,
        dot(adjugate[1], residual) * scale,
        dot(adjugate[2], residual) * scale,
    )
    return dot(residual, residual), _select_vectors(determinant > 1e-3, newton_step, residual)


@kernel
def _invert_field(
    field: Pointer, targets: Pointer, out: Pointer, tolerance: float, max_radius: float, steps_left: int,
    planes: int, rows: int, columns: int, depth: int, height: int, width: int, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, _indices = get_program_voxels(depth, height, width, BLOCK)
    target = load_vectors(targets, offsets, mask, depth * height * width, 3)
    p = target
    best = target
    min_error = tl.where(mask, 1e30, 0.0)
    previous_error = min_error
    trust_radius = tl.zeros(offsets.shape, tl.float32) + max_radius
    while (steps_left > 0) & (tl.max(min_error) > tolerance):
        error, step = _compute_newton_step(field, (planes, rows, columns), p, target)
        improved = (error < min_error) & (min_error > tolerance)
        best = _select_vectors(improved, p, best)
        min_error = tl.where(improved, error, min_error)
        # The Jacobian is discontinuous between cells, so the trust radius shrinks when the error increases.
        step_length = tl.sqrt(dot(step, step)) + 1e-12
        trust_radius = tl.where(
            error < previous_error,
            tl.minimum(trust_radius * 1.3, max_radius),
            tl.minimum(trust_radius, step_length) * 0.5,
        )
        p = add_scaled(p, step, tl.minimum(trust_radius / step_length, 1.0))
        previous_error = error
        steps_left -= 1
    store_vectors(out, offsets, mask, depth * height * width, best, 3)


def invert(field: Tensor, targets: Tensor, out: Tensor) -> None:
    """Implement `Backend.invert`."""
    launch_over_voxels(
        _invert_field,
        out,
        field,
        targets,
        out,
        INVERSION_TOLERANCE,
        INVERSION_TRUST_RADIUS,
        MAX_INVERSION_STEPS,
        *field.shape[1:],
    )
