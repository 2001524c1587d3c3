"""3×3×3 convolution by Winograd's F(4, 3) along depth and height (Lavin and Gray 2016).

It needs a quarter of the multiplications of direct convolution. A line is 4 planes by 4 rows of output. Its 6 by 6
input rows are transformed into 36 phases, each phase is convolved along the width with its own transformed weights, and
the output transform combines the results.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxwarp.kernels.backend import FloatArray
from voxwarp.kernels.cpu.jit import inline, kernel
from voxwarp.kernels.cpu.microkernels import (
    BLOCK,
    allocate_aligned_zeros,
    correlate_blocks,
    multiply_block,
    pack_weight_blocks,
    round_up_to_blocks,
    split_tiles,
    store_activation,
)
from voxwarp.kernels.cpu.simd import LANES, Vector, load, load_between, splat, store
from voxwarp.runtime.threads import map_in_threads

_PHASE_COUNT = 36
_FILTER_TRANSFORM_1D = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
_FILTER_TRANSFORM = np.kron(_FILTER_TRANSFORM_1D, _FILTER_TRANSFORM_1D).astype(np.float32)
_FORWARD_RUN_LENGTH = 130
_GRADIENT_RUN_LENGTH = 320  # The gradient reduces its lanes after each run, so longer runs are faster.
_PRODUCTS_PER_TASK = 100_000_000
_MAX_TASK_COUNT = 16
_MIN_VOXEL_COUNT = 1500  # Below this, transforming the weights costs more than it saves.


class Tiling(NamedTuple):
    """The division of a layer's lines into tiles, and the layout of a tile's transformed input buffer."""

    shape: tuple[int, ...]  # (D, H, W)
    line_count: int  # This counts the lines of all samples.
    lines_per_tile: int
    pitch: int
    run_length: int
    offsets: NDArray[np.int64]


def should_use_winograd(source: FloatArray, kernel: tuple[int, ...], padding: tuple[int, ...]) -> bool:
    """Return whether the layer is 3×3×3 with padding 1, and `source` is large enough for Winograd to be faster."""
    is_large = min(source.shape[2:4]) > 2 and source.size // source.shape[1] >= _MIN_VOXEL_COUNT
    return is_large and tuple(kernel) == (3, 3, 3) and tuple(padding) == (1, 1, 1) and source.shape[1] > 1


@lru_cache(maxsize=512)
def _plan_tiling(shape: tuple[int, ...], target_run_length: int) -> Tiling:
    sample_count, channels, depth, height, width = shape
    pitch = width + 2
    line_count = sample_count * -(-depth // 4) * -(-height // 4)
    lines_per_tile = min(-(-target_run_length // pitch), line_count)
    # An odd number of vectors maps the channels to different cache sets.
    run_length = ((lines_per_tile * pitch // LANES + 2) | 1) * LANES
    return Tiling(
        shape[2:],
        line_count,
        lines_per_tile,
        pitch,
        run_length,
        np.add.outer(run_length * np.arange(channels), range(3)).ravel(),
    )


def _split_tasks(source: FloatArray, tiling: Tiling, output_count: int) -> list[tuple[int, int]]:
    return split_tiles(
        tiling.line_count, min(27 * source.size * output_count // _PRODUCTS_PER_TASK + 1, _MAX_TASK_COUNT)
    )


def _allocate_buffers(tiling: Tiling, input_count: int, output_count: int) -> list[FloatArray]:
    shapes = (
        (_PHASE_COUNT, input_count | 1, tiling.run_length),
        (_PHASE_COUNT, output_count, tiling.run_length),
        (_PHASE_COUNT, LANES),
    )
    return list(map(allocate_aligned_zeros, shapes))


@kernel
def _multiply_matrices(matrix: FloatArray, rows: FloatArray, out: FloatArray) -> None:
    """Write `matrix @ rows` to `out`, without starting BLAS threads."""
    size = rows.shape[1]
    for j in range(0, size, LANES):
        for i in range(len(matrix)):
            value = splat(0)
            for k in range(len(rows)):
                value += load(rows, k * size + j, size - j) * matrix[i, k]
            store(out, i * size + j, size - j, value)


def _apply_transform(matrix: FloatArray, values: FloatArray) -> FloatArray:
    out = np.empty((len(matrix), *values.shape[1:]), np.float32)
    _multiply_matrices(np.ascontiguousarray(matrix), values.reshape(len(values), -1), out)
    return out


@inline
def _locate_line(line: int, tiling: Tiling) -> tuple[int, int, int]:
    """Return the sample index, first plane and first row of `line`."""
    lines_per_slab = (tiling.shape[1] + 3) // 4
    sample, line_in_sample = divmod(line, (tiling.shape[0] + 3) // 4 * lines_per_slab)
    return sample, 4 * (line_in_sample // lines_per_slab), 4 * (line_in_sample % lines_per_slab)


@inline
def _load_row(source: FloatArray, plane: int, z: int, y: int, x: int) -> Vector:
    """Load `LANES` voxels from (z, y, x) of the channel whose first plane is `plane`, with zeros outside."""
    depth, height, width = source.shape[2:]
    end = width if 0 <= z < depth and 0 <= y < height else 0
    return load_between(source, ((plane + z) * height + y) * width + x, -x, end - x, splat(0))


@inline
def _load_six_vectors(values: FloatArray, offset: int, stride: int) -> tuple[Vector, ...]:
    return (
        load(values, offset, LANES),
        load(values, offset + stride, LANES),
        load(values, offset + 2 * stride, LANES),
        load(values, offset + 3 * stride, LANES),
        load(values, offset + 4 * stride, LANES),
        load(values, offset + 5 * stride, LANES),
    )


@inline
def _transform_inputs(rows: tuple[Vector, ...], out: FloatArray, offset: int, stride: int) -> None:
    """Apply the input transform Bᵀ of F(4, 3) to six `rows`, and store the results `stride` elements apart."""
    a, b, c, d, e, f = rows
    even, odd = e - c * 4, d - b * 4
    even2 = e - c
    odd2 = (d - b) * 2
    for i, value in enumerate((even + a * 4 - c, even + odd, even - odd, even2 + odd2, even2 - odd2, f - d - odd2 * 2)):
        store(out, offset + i * stride, LANES, value)


@inline
def _transform_outputs(phases: tuple[Vector, ...]) -> tuple[Vector, ...]:
    """Return the output transform Aᵀ of F(4, 3), which maps six `phases` to four outputs."""
    a, b, c, d, e, f = phases
    return a + (b + c) + (d + e), (b - c) + (d - e) * 2, (b + c) + (d + e) * 4, (b - c) + (d - e) * 8 + f


@inline
def _transform_gradients(a: Vector, b: Vector, c: Vector, d: Vector, out: FloatArray, offset: int, stride: int) -> None:
    """Apply the transpose of `_transform_outputs`, and store the six results `stride` elements apart."""
    even, odd = a + c * 4, b * 2 + d * 8
    for i, value in enumerate((a, (a + c) + (b + d), (a + c) - (b + d), even + odd, even - odd, d)):
        store(out, offset + i * stride, LANES, value)


@inline
def _pack_tile(
    source: FloatArray, first_line: int, line_count: int, tiling: Tiling, scratch: FloatArray, buffer: FloatArray
) -> None:
    channels = source.shape[1]
    phase_stride = buffer[0].size
    for line in range(line_count):  # Lanes that overrun into the next line are overwritten later.
        sample, z, y = _locate_line(first_line + line, tiling)
        for channel in range(channels):
            plane = (sample * channels + channel) * tiling.shape[0]
            for x in range(-1, tiling.pitch - 1, LANES):
                for i in range(6):
                    rows = (
                        _load_row(source, plane, z + i - 1, y - 1, x),
                        _load_row(source, plane, z + i - 1, y, x),
                        _load_row(source, plane, z + i - 1, y + 1, x),
                        _load_row(source, plane, z + i - 1, y + 2, x),
                        _load_row(source, plane, z + i - 1, y + 3, x),
                        _load_row(source, plane, z + i - 1, y + 4, x),
                    )
                    _transform_inputs(rows, scratch, 6 * i * LANES, LANES)
                offset = channel * tiling.run_length + line * tiling.pitch + x + 1
                for i in range(6):
                    _transform_inputs(
                        _load_six_vectors(scratch, i * LANES, 6 * LANES),
                        buffer,
                        offset + i * phase_stride,
                        6 * phase_stride,
                    )


@kernel
def _convolve_lines(
    start: int,
    stop: int,
    tiling: Tiling,
    buffer: FloatArray,
    sums: FloatArray,
    scratch: FloatArray,
    source: FloatArray,
    weights: FloatArray,
    bias: FloatArray,
    negative_slope: float,
    accumulate: bool,
    out: FloatArray,
) -> None:
    _, channels, depth, height, width = out.shape
    phase_stride = sums[0].size
    for first_line in range(start, stop, tiling.lines_per_tile):
        line_count = min(tiling.lines_per_tile, stop - first_line)
        _pack_tile(source, first_line, line_count, tiling, scratch, buffer)
        for phase in range(_PHASE_COUNT):
            for block in range(weights.shape[1]):
                block_sums = sums[phase, BLOCK * block :]
                multiply_block(
                    buffer[phase], tiling.offsets, line_count * tiling.pitch, weights[phase, block], block_sums
                )
        for channel in range(channels):
            for line in range(line_count):
                sample, z, y = _locate_line(first_line + line, tiling)
                for x in range(0, width, LANES):
                    offset = channel * tiling.run_length + line * tiling.pitch + x
                    for i in range(6):
                        for k, value in enumerate(
                            _transform_outputs(_load_six_vectors(sums, offset + i * phase_stride, 6 * phase_stride))
                        ):
                            store(scratch, (6 * k + i) * LANES, LANES, value)
                    for k in range(min(4, depth - z)):
                        offset = (((sample * channels + channel) * depth + z + k) * height + y) * width + x
                        for i, value in enumerate(_transform_outputs(_load_six_vectors(scratch, 6 * k * LANES, LANES))):
                            if y + i < height:
                                store_activation(
                                    value + bias[channel],
                                    negative_slope,
                                    accumulate,
                                    out,
                                    offset + i * width,
                                    width - x,
                                )


def convolve_layer(
    source: FloatArray, weights: FloatArray, bias: FloatArray, negative_slope: float, accumulate: bool, out: FloatArray
) -> None:
    """Compute `convolution.convolve_layer` for a layer that `should_use_winograd` accepts."""
    tiling = _plan_tiling(source.shape, _FORWARD_RUN_LENGTH)
    output_count, input_count = weights.shape[:2]
    blocks = _apply_transform(
        _FILTER_TRANSFORM, pack_weight_blocks(weights.transpose(2, 3, 0, 1, 4).reshape(9, output_count, -1))
    )
    arguments = source, blocks, bias, float(negative_slope), accumulate, out
    map_in_threads(
        lambda task: _convolve_lines(
            *task, tiling, *_allocate_buffers(tiling, input_count, BLOCK * blocks.shape[1] + 1), *arguments
        ),
        _split_tasks(source, tiling, output_count),
    )


@kernel
def _accumulate_weight_gradient(
    start: int,
    stop: int,
    tiling: Tiling,
    buffer: FloatArray,
    runs: FloatArray,
    scratch: FloatArray,
    source: FloatArray,
    grad: FloatArray,
    sums: FloatArray,
) -> None:
    channels = grad.shape[1]
    phase_stride = runs[0].size
    for first_line in range(start, stop, tiling.lines_per_tile):
        line_count = min(tiling.lines_per_tile, stop - first_line)
        _pack_tile(source, first_line, line_count, tiling, scratch, buffer)
        for channel in range(channels):
            for line in range(line_count):
                sample, z, y = _locate_line(first_line + line, tiling)
                plane = (sample * channels + channel) * tiling.shape[0]
                for x in range(0, tiling.pitch, LANES):
                    for i in range(4):
                        a, b = _load_row(grad, plane, z + i, y, x), _load_row(grad, plane, z + i, y + 1, x)
                        c, d = _load_row(grad, plane, z + i, y + 2, x), _load_row(grad, plane, z + i, y + 3, x)
                        _transform_gradients(a, b, c, d, scratch, 6 * i * LANES, LANES)
                    offset = channel * tiling.run_length + line * tiling.pitch + x
                    for i in range(6):
                        a, b, c, d, _, _ = _load_six_vectors(scratch, i * LANES, 6 * LANES)
                        _transform_gradients(a, b, c, d, runs, offset + i * phase_stride, 6 * phase_stride)
            for phase in range(_PHASE_COUNT):
                store(
                    runs,
                    phase * phase_stride + channel * tiling.run_length + line_count * tiling.pitch,
                    LANES,
                    splat(0),
                )
        for phase in range(_PHASE_COUNT):
            correlate_blocks(buffer[phase], tiling.offsets, line_count * tiling.pitch, runs[phase], sums[phase])


def compute_weight_gradient(source: FloatArray, grad: FloatArray) -> FloatArray:
    """Return the (outputs, inputs, 3, 3, 3) weight gradient, given `grad` for the convolution's output."""
    tiling = _plan_tiling(source.shape, _GRADIENT_RUN_LENGTH)
    input_count = source.shape[1]
    output_count = grad.shape[1]

    def compute_partial_gradient(task: tuple[int, int]) -> FloatArray:
        sums = np.zeros((_PHASE_COUNT, round_up_to_blocks(output_count), 3 * input_count + 2), np.float32)
        _accumulate_weight_gradient(
            *task, tiling, *_allocate_buffers(tiling, input_count, sums.shape[1]), source, grad, sums
        )
        return _apply_transform(_FILTER_TRANSFORM.T, sums)

    gradient = np.sum(map_in_threads(compute_partial_gradient, _split_tasks(source, tiling, output_count)), axis=0)
    return gradient[:, :output_count, :-2].reshape(3, 3, output_count, input_count, 3).transpose(2, 3, 0, 1, 4).copy()
