"""Six-neighbour stencils: the displacement gradient, the diffusion regulariser and Jacobian determinants."""

import numpy as np

from voxwarp.kernels.backend import FloatArray
from voxwarp.kernels.cpu.jit import allocate_row_sums, inline, kernel, map_rows, to_optional_argument
from voxwarp.kernels.cpu.simd import LANES, Vector, is_present, load, load_between, reduce_add, splat, store, where

type Triple = tuple[Vector, Vector, Vector]


@inline
def _compute_differences(volume: FloatArray, channel: int, z: int, y: int, x: int) -> tuple[Triple, Triple]:
    """Return the forward and backward differences along each axis, with NaN for missing or outside voxels."""
    _, depth, height, width = volume.shape
    offset = ((channel * depth + z) * height + y) * width + x
    remaining = width - x
    z_stride = height * width
    missing = splat(np.nan)
    centre = load_between(volume, offset, 0, remaining, missing)
    forward = (
        load(volume, offset + z_stride, remaining) - centre if z + 1 < depth else missing,
        load(volume, offset + width, remaining) - centre if y + 1 < height else missing,
        load_between(volume, offset + 1, 0, remaining - 1, missing) - centre,
    )
    backward = (
        centre - load(volume, offset - z_stride, remaining) if z > 0 else missing,
        centre - load(volume, offset - width, remaining) if y > 0 else missing,
        centre - load_between(volume, offset - 1, 1 - x, remaining, missing),
    )
    return forward, backward


@inline
def _replace_nan(value: Vector, fallback: Vector) -> Vector:
    return where(is_present(value), value, fallback)


@inline
def _fill_missing_differences(preferred: Triple, fallback: Triple) -> Triple:
    zero = splat(0)
    return (
        _replace_nan(preferred[0], _replace_nan(fallback[0], zero)),
        _replace_nan(preferred[1], _replace_nan(fallback[1], zero)),
        _replace_nan(preferred[2], _replace_nan(fallback[2], zero)),
    )


@inline
def _average_vectors(a: Triple, b: Triple) -> Triple:
    return (a[0] + b[0]) * 0.5, (a[1] + b[1]) * 0.5, (a[2] + b[2]) * 0.5


@inline
def _compute_derivatives(volume: FloatArray, channel: int, z: int, y: int, x: int) -> tuple[Triple, Triple, Triple]:
    """Return the central, forward and backward differences as (z, y, x) tuples.

    Where one neighbour is missing, the difference on the opposite side replaces it.
    """
    forward, backward = _compute_differences(volume, channel, z, y, x)
    forward_filled, backward_filled = (
        _fill_missing_differences(forward, backward),
        _fill_missing_differences(backward, forward),
    )
    return _average_vectors(forward_filled, backward_filled), forward_filled, backward_filled


@kernel
def _apply_chain_rule(start: int, stop: int, moved: FloatArray, grad: FloatArray, out: FloatArray) -> None:
    channels, depth, height, width = moved.shape
    size = depth * height * width
    for row in range(start, stop):
        z, y = divmod(row, height)
        for x in range(0, width, LANES):
            offset = row * width + x
            remaining = width - x
            fz = fy = fx = splat(0)
            for channel in range(channels):
                image_gradient = _compute_derivatives(moved, channel, z, y, x)[0]
                g = load(grad, channel * size + offset, remaining)
                fz, fy, fx = fz + g * image_gradient[0], fy + g * image_gradient[1], fx + g * image_gradient[2]
            store(out, offset, remaining, fz)
            store(out, size + offset, remaining, fy)
            store(out, 2 * size + offset, remaining, fx)


def compute_displacement_gradient(moved: FloatArray, grad: FloatArray, out: FloatArray) -> None:
    """Implement `Backend.compute_displacement_gradient`."""
    map_rows(_apply_chain_rule, out.shape, moved, grad, out)


@kernel
def _compute_diffusion(
    start: int, stop: int, field: FloatArray, weights: FloatArray, grad: FloatArray, sums: FloatArray
) -> None:
    channels, depth, height, width = field.shape
    zero = splat(0)
    for row in range(start, stop):
        z, y = divmod(row, height)
        penalty = zero
        for channel in range(channels):
            for x in range(0, width, LANES):
                forward, backward = _compute_differences(field, channel, z, y, x)
                half_gradient = zero
                for axis in range(3):
                    forward_filled = _replace_nan(forward[axis], zero)
                    penalty += forward_filled * forward_filled * weights[axis]
                    half_gradient += (_replace_nan(backward[axis], zero) - forward_filled) * weights[axis]
                if grad.size:
                    store(grad, (channel * depth * height + row) * width + x, width - x, half_gradient * 2)
        sums[row] = reduce_add(penalty)


def diffusion(field: FloatArray, axis_weights: tuple[float, ...], grad: FloatArray | None) -> float:
    """Implement `Backend.diffusion`."""
    sums = allocate_row_sums(field.shape)
    map_rows(_compute_diffusion, field.shape, field, tuple(map(float, axis_weights)), to_optional_argument(grad), sums)
    return float(sums.sum())


@inline
def _compute_determinant(a: Triple, b: Triple, c: Triple) -> Vector:
    """Return det(I + M), where M has the rows `a`, `b` and `c`."""
    a0, b1, c2 = a[0] + 1, b[1] + 1, c[2] + 1
    return a0 * (b1 * c2 - b[2] * c[1]) - a[1] * (b[0] * c2 - b[2] * c[0]) + a[2] * (b[0] * c[1] - b1 * c[0])


@kernel
def _write_determinants(start: int, stop: int, field: FloatArray, out: FloatArray) -> None:
    _, depth, height, width = field.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        for x in range(0, width, LANES):
            offset = row * width + x
            remaining = width - x
            a, b, c = (
                _compute_derivatives(field, 0, z, y, x),
                _compute_derivatives(field, 1, z, y, x),
                _compute_derivatives(field, 2, z, y, x),
            )
            central = _compute_determinant(a[0], b[0], c[0])
            minimum = min(min(_compute_determinant(a[1], b[1], c[1]), _compute_determinant(a[2], b[2], c[2])), central)
            store(out, offset, remaining, central)
            store(out, depth * height * width + offset, remaining, minimum)


def compute_jacobian_determinants(field: FloatArray, out: FloatArray) -> None:
    """Implement `Backend.compute_jacobian_determinants`."""
    map_rows(_write_determinants, out.shape, field, out)
