"""Inline functions for trilinear interpolation, shared by the sampling kernels.

A cell is the set of eight source voxels around a position. Positions `p` and displacements `u` are (z, y, x) tuples of
SIMD vectors, in voxels. `shape` is the source's (C, D, H, W), and `packed_map` is the result of `pack_sampling_map`.
`zero_padded` selects `BoundaryMode.ZERO`; otherwise edge voxels are replicated.
"""

import numpy as np

from voxwarp.kernels.backend import FloatArray, SamplingMap
from voxwarp.kernels.cpu.jit import inline
from voxwarp.kernels.cpu.simd import Vector, floor, gather_pairs, iota, load, prefetch, splat, store, to_int, where

type Shape = tuple[int, int, int, int]

_SOURCE_PREFETCH_PLANES = 6
_FIELD_PREFETCH_VOXELS = 512


def pack_sampling_map(mapping: SamplingMap) -> tuple[tuple[np.float32, ...], ...]:
    """Return each row of `[points, vectors]` as a tuple of seven scalars, which a kernel can keep in registers."""
    return tuple(map(tuple, np.hstack([mapping.points, mapping.vectors], dtype=np.float32)))


def pad_for_gather(source: FloatArray) -> FloatArray:
    """Return `source`, with one trailing element if its width is 1, because `gather_pairs` reads two voxels."""
    return source if source.shape[3] > 1 else np.append(source, np.float32(0))[None, None, None]


@inline
def _prefetch_source(source: FloatArray, shape: Shape, packed_map: FloatArray, z: int, y: int, x: int) -> None:
    """Prefetch `source` several planes ahead, because the hardware prefetcher cannot predict displaced reads."""
    offset = 0
    for axis in range(3):
        row = packed_map[axis]
        offset = offset * shape[axis + 1] + int(
            row[0] * (z + _SOURCE_PREFETCH_PLANES) + row[1] * y + row[2] * x + row[3]
        )
    for channel in range(shape[0]):
        prefetch(source, channel * shape[1] * shape[2] * shape[3] + offset)


@inline
def load_vectors(field: FloatArray, offset: int, remaining: int) -> tuple[Vector, Vector, Vector]:
    """Load the (z, y, x) components of `field` at a flat voxel `offset`.

    An absent field gives zeros, and a two-channel field gives a zero z component.
    """
    channels = field.shape[0]
    channel_size = field.shape[1] * field.shape[2] * field.shape[3]
    if channels == 0:
        return splat(0), splat(0), splat(0)
    uz = load(field, offset, remaining) if channels == 3 else splat(0)
    return (
        uz,
        load(field, (channels - 2) * channel_size + offset, remaining),
        load(field, (channels - 1) * channel_size + offset, remaining),
    )


@inline
def store_vectors(field: FloatArray, offset: int, remaining: int, vectors: tuple[Vector, Vector, Vector]) -> None:
    """Store the (z, y, x) `vectors` at a flat voxel `offset`, omitting z if `field` has two channels."""
    channels = field.shape[0]
    channel_size = field.shape[1] * field.shape[2] * field.shape[3]
    for channel in range(channels):
        store(field, channel * channel_size + offset, remaining, vectors[channel + 3 - channels])


@inline
def _compute_coordinate(row: FloatArray, z: int, y: int, xs: Vector, u: tuple[Vector, ...]) -> Vector:
    start = row[0] * np.float32(z) + row[1] * np.float32(y) + row[3]
    return xs * row[2] + start + u[0] * row[4] + u[1] * row[5] + u[2] * row[6]


@inline
def compute_position(
    packed_map: FloatArray, z: int, y: int, x: int, u: tuple[Vector, ...]
) -> tuple[Vector, Vector, Vector]:
    """Return the sampling positions of the `LANES` output voxels from (z, y, x), with displacements `u`."""
    xs = iota(x)
    return (
        _compute_coordinate(packed_map[0], z, y, xs, u),
        _compute_coordinate(packed_map[1], z, y, xs, u),
        _compute_coordinate(packed_map[2], z, y, xs, u),
    )


@inline
def is_inside(p: tuple[Vector, ...], shape: Shape) -> Vector:
    """Return whether `p` is at most half a voxel beyond the outermost voxel centres, as ITK defines the interior."""
    above_lower_bound = (p[0] >= -0.5) & (p[1] >= -0.5) & (p[2] >= -0.5)
    return above_lower_bound & (p[0] < shape[1] - 0.5) & (p[1] < shape[2] - 0.5) & (p[2] < shape[3] - 0.5)


@inline
def clamp(p: Vector, size: int) -> Vector:
    """Clamp `p` to [0, `size` - 1]. NaN becomes 0, so the result is always a valid index."""
    return min(max(p, 0), size - 1)


@inline
def _compute_axis_weights(p: Vector, size: int, zero_padded: bool) -> tuple[Vector, Vector, Vector, Vector]:
    """Return the index of the lower neighbour of `p`, both neighbours' weights, and the distance from the lower."""
    if not zero_padded:
        p = clamp(p, size)
    low = floor(clamp(p, max(size - 1, 1)))
    t = p - low
    if not zero_padded:
        return to_int(low), 1 - t, t, t
    upper = max(min(t, 2 - t), 0) if size > 1 else splat(0)
    return to_int(low), max(min(1 + t, 1 - t), 0), upper, t


@inline
def find_cell(p: tuple[Vector, ...], shape: Shape, zero_padded: bool) -> tuple[Vector, ...]:
    """Return the flat index of the first voxel of the cell around `p`, then `_compute_axis_weights` for z, y and x."""
    z, y, x = (
        _compute_axis_weights(p[0], shape[1], zero_padded),
        _compute_axis_weights(p[1], shape[2], zero_padded),
        _compute_axis_weights(p[2], shape[3], zero_padded),
    )
    return (z[0] * shape[2] + y[0]) * shape[3] + x[0], z, y, x


@inline
def locate_voxels(
    source: FloatArray,
    shape: Shape,
    field: FloatArray,
    packed_map: FloatArray,
    zero_padded: bool,
    voxel: tuple[int, int, int],
    offset: int,
    remaining: int,
) -> tuple[tuple[Vector, ...], ...]:
    """Return the displacements, sampling positions and cells of the `LANES` output voxels from `voxel`.

    This is a long dependency chain, so kernels call it one iteration before they read `source` at the result.
    """
    z, y, x = voxel
    _prefetch_source(source, shape, packed_map, z, y, x)
    for channel in range(len(field)):
        prefetch(field, channel * field.shape[1] * field.shape[2] * field.shape[3] + offset + _FIELD_PREFETCH_VOXELS)
    u = load_vectors(field, offset, remaining)
    p = compute_position(packed_map, z, y, x, u)
    return u, p, find_cell(p, shape, zero_padded)


@inline
def compute_cell_strides(shape: Shape) -> tuple[int, int, int]:
    """Return the flat (z, y, x) strides between the corners of a cell. An axis of length 1 has stride 0."""
    return shape[2] * shape[3] * (shape[1] > 1), shape[3] * (shape[2] > 1), 1 * (shape[3] > 1)


@inline
def gather_face(source: FloatArray, shape: Shape, offset: int, index: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """Return the four corner values of the cell face at `offset + index`, with x varying fastest."""
    _, y_stride, x_stride = compute_cell_strides(shape)
    a, b = gather_pairs(source, offset, index)
    c, d = gather_pairs(source, offset + y_stride, index)
    return (a, b, c, d) if x_stride else (a, a, c, c)


@inline
def interpolate_face(corners: tuple[Vector, ...], y0: Vector, y1: Vector, x0: Vector, x1: Vector) -> Vector:
    """Return the bilinear interpolation of a face's `corners`, with the lower and upper weights along y and x."""
    return (corners[0] * x0 + corners[1] * x1) * y0 + (corners[2] * x0 + corners[3] * x1) * y1


@inline
def _compute_weight_derivatives(
    axis: tuple[Vector, ...], p: Vector, size: int, zero_padded: bool
) -> tuple[Vector, Vector]:
    """Return the derivatives with respect to `p` of the two weights from `_compute_axis_weights`."""
    t = axis[3]
    if not zero_padded:
        derivative = where((p >= 0) & (p < size - 1), 1, 0)
        return 0 - derivative, derivative
    within_cell = where((t >= 0) & (t < 1), 1, 0)
    upper = within_cell - where((t >= 1) & (t < 2), 1, 0) if size > 1 else splat(0)
    return where((t >= -1) & (t < 0), 1, 0) - within_cell, upper


@inline
def compute_corner_weights(cell_geometry: tuple[Vector, ...]) -> tuple[Vector, ...]:
    """Return the weights of a cell's eight corners: the lower-z face, then the upper, ordered as in `gather_face`."""
    _, z, y, x = cell_geometry
    a, b, c, d = y[1] * x[1], y[1] * x[2], y[2] * x[1], y[2] * x[2]
    return a * z[1], b * z[1], c * z[1], d * z[1], a * z[2], b * z[2], c * z[2], d * z[2]


@inline
def compute_position_gradient(
    near: tuple[Vector, ...],
    far: tuple[Vector, ...],
    cell_geometry: tuple[Vector, ...],
    p: tuple[Vector, ...],
    shape: Shape,
    zero_padded: bool,
) -> tuple[Vector, Vector, Vector]:
    """Return the gradient with respect to `p` of the interpolation between the faces `near` (lower z) and `far`."""
    _, z, y, x = cell_geometry
    dz, dy, dx = (
        _compute_weight_derivatives(z, p[0], shape[1], zero_padded),
        _compute_weight_derivatives(y, p[1], shape[2], zero_padded),
        _compute_weight_derivatives(x, p[2], shape[3], zero_padded),
    )
    interpolated_face = (
        near[0] * z[1] + far[0] * z[2],
        near[1] * z[1] + far[1] * z[2],
        near[2] * z[1] + far[2] * z[2],
        near[3] * z[1] + far[3] * z[2],
    )
    z_derivative = (
        interpolate_face(near, y[1], y[2], x[1], x[2]) * dz[0] + interpolate_face(far, y[1], y[2], x[1], x[2]) * dz[1]
    )
    return (
        z_derivative,
        interpolate_face(interpolated_face, dy[0], dy[1], x[1], x[2]),
        interpolate_face(interpolated_face, y[1], y[2], dx[0], dx[1]),
    )
