"""Inversion of a displacement field by Newton's method at each point."""

from voxwarp.kernels.backend import INVERSION_TOLERANCE, INVERSION_TRUST_RADIUS, MAX_INVERSION_STEPS, FloatArray
from voxwarp.kernels.cpu.jit import inline, kernel, map_rows
from voxwarp.kernels.cpu.simd import LANES, Vector, iota, reduce_add, splat, sqrt, where
from voxwarp.kernels.cpu.trilinear import (
    Shape,
    compute_cell_strides,
    compute_position_gradient,
    find_cell,
    gather_face,
    interpolate_face,
    load_vectors,
    pad_for_gather,
    store_vectors,
)

type Triple = tuple[Vector, Vector, Vector]


@inline
def _interpolate_component(
    field: FloatArray, shape: Shape, channel: int, cell_geometry: tuple[Vector, ...], p: Triple
) -> tuple[Vector, Triple]:
    """Return one `channel` of `field` at `p`, and its gradient with respect to `p`."""
    index, wz, wy, wx = cell_geometry
    offset = channel * shape[1] * shape[2] * shape[3]
    near, far = (
        gather_face(field, shape, offset, index),
        gather_face(field, shape, offset + compute_cell_strides(shape)[0], index),
    )
    value = (
        interpolate_face(near, wy[1], wy[2], wx[1], wx[2]) * wz[1]
        + interpolate_face(far, wy[1], wy[2], wx[1], wx[2]) * wz[2]
    )
    return value, compute_position_gradient(near, far, cell_geometry, p, shape, False)


@inline
def _cross(a: Triple, b: Triple) -> Triple:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inline
def _dot(a: Triple, b: Triple) -> Vector:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline
def _select_vectors(mask: Vector, a: Triple, b: Triple) -> Triple:
    return where(mask, a[0], b[0]), where(mask, a[1], b[1]), where(mask, a[2], b[2])


@inline
def _compute_newton_step(field: FloatArray, shape: Shape, p: Triple, target: Triple) -> tuple[Vector, Triple]:
    """Return the squared norm of the residual `target - p - field(p)`, and the Newton step from `p`.

    Where the Jacobian is nearly singular or has a negative determinant, the step is the residual itself.
    """
    cell_geometry = find_cell(p, shape, False)
    uz, a = _interpolate_component(field, shape, 0, cell_geometry, p)
    uy, b = _interpolate_component(field, shape, 1, cell_geometry, p)
    ux, c = _interpolate_component(field, shape, 2, cell_geometry, p)
    residual = target[0] - p[0] - uz, target[1] - p[1] - uy, target[2] - p[2] - ux
    column_z = a[0] + 1, b[0], c[0]
    column_y = a[1], b[1] + 1, c[1]
    column_x = a[2], b[2], c[2] + 1
    adjugate = _cross(column_y, column_x), _cross(column_x, column_z), _cross(column_z, column_y)
    determinant = _dot(adjugate[0], column_z)
    newton_step = (
        _dot(adjugate[0], residual) / determinant,
        _dot(adjugate[1], residual) / determinant,
        _dot(adjugate[2], residual) / determinant,
    )
    return _dot(residual, residual), _select_vectors(determinant > 1e-3, newton_step, residual)


@kernel
def _invert_rows(start: int, stop: int, field: FloatArray, shape: Shape, targets: FloatArray, out: FloatArray) -> None:
    width = targets.shape[3]
    for offset in range(start * width, stop * width, LANES):
        remaining = stop * width - offset
        target = load_vectors(targets, offset, remaining)
        p = best = target
        min_error = splat(1e30)
        previous_error = splat(1e30)
        trust_radius = splat(INVERSION_TRUST_RADIUS)
        for _ in range(MAX_INVERSION_STEPS):
            error, step = _compute_newton_step(field, shape, p, target)
            best = _select_vectors((error < min_error) & (min_error > INVERSION_TOLERANCE), p, best)
            min_error = min(error, min_error)
            if reduce_add(where((min_error > INVERSION_TOLERANCE) & (iota(0) < remaining), 1, 0)) == 0:
                break
            # The Jacobian is discontinuous between cells, so the trust radius shrinks when the error increases.
            step_length = sqrt(_dot(step, step)) + 1e-12
            trust_radius = where(
                error < previous_error,
                min(trust_radius * 1.3, INVERSION_TRUST_RADIUS),
                min(trust_radius, step_length) * 0.5,
            )
            previous_error = error
            step_scale = min(trust_radius / step_length, 1)
            p = p[0] + step[0] * step_scale, p[1] + step[1] * step_scale, p[2] + step[2] * step_scale
        store_vectors(out, offset, remaining, best)


def invert(field: FloatArray, targets: FloatArray, out: FloatArray) -> None:
    """Implement `Backend.invert`."""
    map_rows(_invert_rows, out.shape, pad_for_gather(field), field.shape, targets, out)
