"""Evaluation of cubic B-splines. Their coefficients are padded, so that the taps of any position form one block."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from voxwarp.kernels.backend import FloatArray, SamplingMap
from voxwarp.kernels.cpu.jit import inline, kernel, map_rows, to_optional_argument
from voxwarp.kernels.cpu.simd import LANES, Vector, floor, load, splat, store, to_int, where
from voxwarp.kernels.cpu.simd_blocks import contract_blocks
from voxwarp.kernels.cpu.trilinear import Shape, clamp, compute_position, is_inside, load_vectors, pack_sampling_map

_PADDING = 2  # Voxels. The taps of a position half a voxel outside the volume extend this far.
_POLE = np.float32(np.sqrt(3) - 2)  # Of the recursive filter from samples to coefficients (Unser et al., 1991)
_GAIN = np.float32(6)
_HORIZON = 14  # This power of the pole is below the precision of float32.


class CubicSpline:
    """The cubic B-spline with the (1, D, H, W) `coefficients`, which are mirrored about the outermost voxels."""

    def __init__(self, coefficients: FloatArray) -> None:
        self._shape = coefficients.shape
        z_padding = _PADDING if coefficients.shape[1] > 1 else 0  # The taps of a single slice have the stride 0.
        indices = tuple(map(_list_mirrored_indices, coefficients.shape[1:], (z_padding, _PADDING, _PADDING)))
        self._padded = np.empty(tuple(map(len, indices)), np.float32)
        map_rows(_pad_rows, self._padded.shape, coefficients, indices, self._padded)

    @classmethod
    def from_samples(cls, samples: FloatArray) -> "CubicSpline":
        """Return the spline that interpolates the finite (1, D, H, W) `samples`, which are not modified."""
        _, depth, height, width = samples.shape
        # The filter is vectorised along the last axis, so x is filtered in a transposed copy.
        transposed = np.array(samples.swapaxes(2, 3), np.float32, order="C")
        _prefilter_planes(transposed, (depth, width, height))
        coefficients = np.ascontiguousarray(transposed.swapaxes(2, 3))
        _prefilter_planes(coefficients, (depth, height, width))
        _prefilter_planes(coefficients, (1, depth, height * width))
        return cls(coefficients)

    def sample(self, field: FloatArray | None, mapping: SamplingMap, fill: float, out: FloatArray) -> None:
        """Write the values at the positions of `field` and `mapping`, and `fill` over half a voxel outside."""
        arguments = (self._padded, self._shape, to_optional_argument(field), pack_sampling_map(mapping))
        map_rows(_sample_spline_rows, out.shape, *arguments, np.float32(fill), out)


@inline
def _mirror_index(index: int, size: int) -> int:
    return size - 1 - abs(size - 1 - index % (2 * size - 2))


@kernel
def _prefilter_planes(array: FloatArray, shape: tuple[int, int, int]) -> None:
    """Filter `array`, viewed with `shape`, in place along its middle axis: causally, and then anticausally."""
    plane_count, size, width = shape
    for plane in range(plane_count if size > 1 else 0):
        for x in range(0, width, LANES):
            start = plane * size * width + x
            count = width - x
            previous = value = splat(0)
            for index in range(_HORIZON, 0, -1):
                value = value * _POLE + load(array, start + _mirror_index(index, size) * width, count) * _GAIN
            for index in range(size):
                previous = value
                value = value * _POLE + load(array, start + index * width, count) * _GAIN
                store(array, start + index * width, count, value)
            value = (value + previous * _POLE) * (_POLE / (_POLE * _POLE - 1))
            store(array, start + (size - 1) * width, count, value)
            for index in range(size - 2, -1, -1):
                value = (value - load(array, start + index * width, count)) * _POLE
                store(array, start + index * width, count, value)


@lru_cache(maxsize=64)
def _list_mirrored_indices(size: int, padding: int) -> NDArray[np.int64]:
    return np.pad(np.arange(size), padding, "reflect")


@kernel
def _pad_rows(
    start: int, stop: int, source: FloatArray, indices: tuple[NDArray[np.int64], ...], out: FloatArray
) -> None:
    _, _, height, width = source.shape
    for row in range(start, stop):
        z, y = divmod(row, out.shape[1])
        source_z, source_y = indices[0][z], indices[1][y]
        for x in range(0, width, LANES):
            values = load(source, (source_z * height + source_y) * width + x, width - x)
            store(out, row * out.shape[2] + _PADDING + x, width - x, values)
        for margin in range(_PADDING):
            for x in (margin, _PADDING + width + margin):
                out[z, y, x] = source[0, source_z, source_y, indices[2][x]]


@inline
def _compute_taps(position: Vector, size: int) -> tuple[Vector, tuple[Vector, ...]]:
    """Return the padded index of the first of the four coefficients around `position` on an axis, and their weights."""
    low = floor(position)
    t = position - low
    s = 1 - t
    weights = (
        s * s * (s * (1 / 6)),
        2 / 3 - t * t * (1 - t * 0.5),
        2 / 3 - s * s * (1 - s * 0.5),
        t * t * (t * (1 / 6)),
    )
    return to_int(clamp(low + (_PADDING - 1), size + 1)), weights


@kernel
def _sample_spline_rows(
    start: int,
    stop: int,
    padded: FloatArray,
    shape: Shape,
    field: FloatArray,
    packed_map: FloatArray,
    fill: float,
    out: FloatArray,
) -> None:
    _, _, height, width = out.shape
    y_stride = padded.shape[2]
    z_stride = padded.shape[1] * y_stride if padded.shape[0] > 1 else 0
    for row in range(start, stop):
        z, y = divmod(row, height)
        for x in range(0, width, LANES):
            offset = row * width + x
            remaining = width - x
            p = compute_position(packed_map, z, y, x, load_vectors(field, offset, remaining))
            z_index, z_weights = _compute_taps(p[0], shape[1])
            y_index, y_weights = _compute_taps(p[1], shape[2])
            x_index, x_weights = _compute_taps(p[2], shape[3])
            index = z_index * z_stride + y_index * y_stride + x_index
            value = contract_blocks(padded, index, z_stride, y_stride, z_weights, y_weights, x_weights)
            store(out, offset, remaining, where(is_inside(p, shape), value, fill))


def warp_cubic(spline: FloatArray, field: FloatArray | None, mapping: SamplingMap, out: FloatArray) -> None:
    """Implement `Backend.warp_cubic`."""
    CubicSpline(spline).sample(field, mapping, 0, out)
