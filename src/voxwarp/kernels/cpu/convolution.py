"""A stride-1 convolution layer and its gradients, equivalent to `torch.conv3d`.

Without AVX-512, PyTorch computes the weight gradients of narrow layers at a small fraction of peak throughput. It also
prefers a channels-last layout, whereas the warp kernels need channels first.

Each input tile is copied, with its zero padding, into a cache-resident buffer. The buffer's rows have a uniform pitch,
so each weight multiplies one long contiguous run, however short the image rows are. Large 3×3×3 layers use `winograd`
instead.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxwarp.kernels.backend import FloatArray
from voxwarp.kernels.cpu import winograd
from voxwarp.kernels.cpu.jit import inline, kernel
from voxwarp.kernels.cpu.microkernels import (
    BLOCK,
    correlate_blocks,
    multiply_block,
    pack_weight_blocks,
    round_up_to_blocks,
    split_tiles,
    store_activation,
)
from voxwarp.kernels.cpu.simd import LANES, load, load_between, splat, store
from voxwarp.runtime.threads import map_in_threads

_TILE_BYTES = 300_000
_PRODUCTS_PER_TASK = 4_000_000
_MAX_TASK_COUNT = 32  # This is independent of the thread count, so that the summation order is too.


class Tiling(NamedTuple):
    """The division of a layer's output into tiles of consecutive rows, and the layout of a tile's input buffer."""

    kernel: tuple[int, ...]
    padding: tuple[int, ...]  # Each entry is the number of zeros before the first voxel of an axis.
    out_shape: tuple[int, ...]  # (D, H, W)
    rows: int  # A tile has this many output rows.
    pitch: int
    # Each entry is the buffer offset of the run for one weight of an output channel.
    offsets: NDArray[np.int64]


@lru_cache(maxsize=512)
def _plan_tiling(
    channels: int, kernel: tuple[int, ...], padding: tuple[int, ...], out_shape: tuple[int, ...]
) -> Tiling:
    plane_count = channels * kernel[0]
    pitch = out_shape[2] + kernel[2] - 1
    max_row_count = max(_TILE_BYTES // (4 * plane_count * pitch) - kernel[1] + 1, 4)
    row_count = -(-out_shape[1] // -(-out_shape[1] // max_row_count))
    plane, y, x = np.indices((plane_count, *kernel[1:])).reshape(3, -1)
    return Tiling(kernel, padding, out_shape, row_count, pitch, (plane * (row_count + kernel[1] - 1) + y) * pitch + x)


def _split_tasks(source: FloatArray, tiling: Tiling, out_channels: int) -> list[tuple[int, int]]:
    depth, height, _ = tiling.out_shape
    tile_count = len(source) * depth * -(-height // tiling.rows)
    product_count = tile_count * tiling.rows * tiling.pitch * len(tiling.offsets) * out_channels
    return split_tiles(tile_count, min(product_count // _PRODUCTS_PER_TASK, _MAX_TASK_COUNT))


def _allocate_buffers(tiling: Tiling, out_channels: int) -> tuple[FloatArray, FloatArray]:
    run_length = (tiling.rows * tiling.pitch // LANES + 2) * LANES
    return np.zeros(tiling.offsets[-1] + run_length, np.float32), np.zeros((out_channels, run_length), np.float32)


@inline
def _locate_tile(tile: int, tiling: Tiling) -> tuple[int, int, int, int]:
    """Return the sample index, plane, first row and row count of `tile`."""
    depth, height, _ = tiling.out_shape
    plane, block = divmod(tile, -(-height // tiling.rows))
    return plane // depth, plane % depth, block * tiling.rows, min(tiling.rows, height - block * tiling.rows)


@inline
def _pack_tile(source: FloatArray, sample: int, z: int, y: int, tiling: Tiling, buffer: FloatArray) -> None:
    """Copy the zero-padded input of the tile at (`sample`, `z`, `y`) into `buffer`."""
    _, channels, depth, height, width = source.shape
    x_padding = tiling.padding[2]
    buffer_offset = 0
    for channel in range(channels):
        for plane in range(z - tiling.padding[0], z - tiling.padding[0] + tiling.kernel[0]):
            for row in range(y - tiling.padding[1], y - tiling.padding[1] + tiling.rows + tiling.kernel[1] - 1):
                end = width + x_padding if 0 <= plane < depth and 0 <= row < height else 0
                offset = (((sample * channels + channel) * depth + plane) * height + row) * width - x_padding
                # Lanes that overrun into the next row are overwritten later.
                for x in range(0, tiling.pitch, LANES):
                    store(
                        buffer,
                        buffer_offset + x,
                        LANES,
                        load_between(source, offset + x, x_padding - x, end - x, splat(0)),
                    )
                buffer_offset += tiling.pitch


@kernel
def _convolve_tiles(
    start: int,
    stop: int,
    tiling: Tiling,
    buffer: FloatArray,
    sums: FloatArray,
    source: FloatArray,
    weights: FloatArray,
    bias: FloatArray,
    negative_slope: float,
    accumulate: bool,
    out: FloatArray,
) -> None:
    _, channels, depth, height, width = out.shape
    run_length = sums.shape[1]
    for tile in range(start, stop):
        sample, z, y, row_count = _locate_tile(tile, tiling)
        _pack_tile(source, sample, z, y, tiling, buffer)
        for block in range(len(weights)):
            multiply_block(buffer, tiling.offsets, row_count * tiling.pitch, weights[block], sums)
            for channel in range(BLOCK * block, min(BLOCK * (block + 1), channels)):
                for row in range(row_count):
                    offset = (((sample * channels + channel) * depth + z) * height + y + row) * width
                    for i in range(0, width, LANES):
                        value = load(sums, channel % BLOCK * run_length + row * tiling.pitch + i, LANES) + bias[channel]
                        store_activation(value, negative_slope, accumulate, out, offset + i, width - i)


def convolve_layer(
    source: FloatArray,
    weights: FloatArray,
    bias: FloatArray,
    padding: tuple[int, ...],
    negative_slope: float,
    accumulate: bool,
    out: FloatArray,
) -> None:
    """Write `leaky_relu(conv3d(source, weights, bias, padding), negative_slope)` to `out`.

    `source` and `out` have shape (B, C, D, H, W). With `accumulate`, `out` is added before the activation.
    """
    if winograd.should_use_winograd(source, weights.shape[2:], padding):
        winograd.convolve_layer(source, weights, bias, negative_slope, accumulate, out)
        return
    tiling = _plan_tiling(source.shape[1], weights.shape[2:], padding, out.shape[2:])
    arguments = (
        source,
        pack_weight_blocks(weights.reshape(len(weights), -1)),
        bias,
        float(negative_slope),
        accumulate,
        out,
    )
    map_in_threads(
        lambda task: _convolve_tiles(*task, tiling, *_allocate_buffers(tiling, BLOCK), *arguments),
        _split_tasks(source, tiling, len(weights)),
    )


@kernel
def _accumulate_weight_gradient(
    start: int,
    stop: int,
    tiling: Tiling,
    buffer: FloatArray,
    runs: FloatArray,
    source: FloatArray,
    grad: FloatArray,
    sums: FloatArray,
) -> None:
    _, channels, depth, height, width = grad.shape
    run_length = runs.shape[1]
    for tile in range(start, stop):
        sample, z, y, row_count = _locate_tile(tile, tiling)
        _pack_tile(source, sample, z, y, tiling, buffer)
        for channel in range(channels):
            for row in range(row_count):
                offset = (((sample * channels + channel) * depth + z) * height + y + row) * width
                for i in range(0, tiling.pitch, LANES):
                    store(runs, channel * run_length + row * tiling.pitch + i, LANES, load(grad, offset + i, width - i))
            store(runs, channel * run_length + row_count * tiling.pitch, LANES, splat(0))
        correlate_blocks(buffer, tiling.offsets, row_count * tiling.pitch, runs, sums)


def compute_weight_gradient(
    source: FloatArray, grad: FloatArray, kernel: tuple[int, ...], padding: tuple[int, ...]
) -> FloatArray:
    """Return the loss gradient with respect to the weights, given `grad` for the convolution's output.

    The result has shape (output channels, input channels, *`kernel`).
    """
    if winograd.should_use_winograd(source, kernel, padding):
        return winograd.compute_weight_gradient(source, grad)
    tiling = _plan_tiling(source.shape[1], kernel, padding, grad.shape[2:])
    channels = grad.shape[1]
    tap_count = len(tiling.offsets)

    def compute_partial_gradient(task: tuple[int, int]) -> FloatArray:
        sums = np.zeros((round_up_to_blocks(channels), tap_count + 2), np.float32)
        _accumulate_weight_gradient(*task, tiling, *_allocate_buffers(tiling, len(sums)), source, grad, sums)
        return sums

    gradient = np.sum(map_in_threads(compute_partial_gradient, _split_tasks(source, tiling, channels)), axis=0)
    return gradient[:channels, :tap_count].reshape(channels, -1, *kernel)
