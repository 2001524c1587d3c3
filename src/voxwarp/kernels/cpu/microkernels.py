"""The two microkernels of a convolution layer, on a packed buffer in which each weight multiplies one long run."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxwarp.kernels.backend import FloatArray
from voxwarp.kernels.cpu.jit import inline
from voxwarp.kernels.cpu.numba_internals import get_cpu_features
from voxwarp.kernels.cpu.simd import LANES, Vector, load, reduce_add, splat, store, where

BLOCK = 4  # `multiply_block` computes this many output channels at once.
type Block = tuple[Vector, Vector, Vector, Vector]
_HAS_AVX512 = "+avx512f" in get_cpu_features()  # AVX-512 has registers for four times as many accumulators.


def round_up_to_blocks(channels: int) -> int:
    """Return `channels` rounded up to a multiple of `BLOCK`."""
    return -(-channels // BLOCK) * BLOCK


def allocate_aligned_zeros(shape: tuple[int, ...]) -> FloatArray:
    """Return float32 zeros of `shape` that start on a cache line, so that most vectors lie within one line."""
    size = math.prod(shape)
    storage = np.zeros(size + LANES, np.float32)
    return storage[-storage.ctypes.data // 4 % LANES :][:size].reshape(shape)


def pack_weight_blocks(weights: FloatArray) -> FloatArray:
    """Repack (..., outputs, taps) `weights` as the zero-padded (..., blocks, taps, BLOCK) of `multiply_block`."""
    *leading_shape, output_count, tap_count = weights.shape
    padded_weights = np.zeros((*leading_shape, round_up_to_blocks(output_count), tap_count), np.float32)
    padded_weights[..., :output_count, :] = weights
    return padded_weights.reshape(*leading_shape, -1, BLOCK, tap_count).swapaxes(-1, -2).copy()


def split_tiles(tile_count: int, task_count: int) -> list[tuple[int, int]]:
    """Divide `tile_count` tiles into at most `task_count` near-equal (start, stop) ranges, and at least one."""
    task_count = max(min(task_count, tile_count), 1)
    return [(tile_count * i // task_count, tile_count * (i + 1) // task_count) for i in range(task_count)]


@inline
def _multiply_add(sums: Block, x: Vector, factors: tuple[Any, ...]) -> Block:
    return sums[0] + x * factors[0], sums[1] + x * factors[1], sums[2] + x * factors[2], sums[3] + x * factors[3]


@inline
def _store_block(block: Block, sums: FloatArray, j: int) -> None:
    for i, value in enumerate(block):
        store(sums, i * sums.shape[1] + j, LANES, value)


@inline
def multiply_block(
    buffer: FloatArray, offsets: NDArray[np.int64], length: int, weights: FloatArray, sums: FloatArray
) -> None:
    """Compute sums[i, j] = Σₖ weights[k, i] · buffer[offsets[k] + j], for one block and j < `length`."""
    j = 0
    zeros = splat(0), splat(0), splat(0), splat(0)
    while j < length:
        a = b = c = zeros
        if _HAS_AVX512 and length - j > 2 * LANES:
            for k in range(len(offsets)):
                offset = offsets[k] + j
                factors = weights[k, 0], weights[k, 1], weights[k, 2], weights[k, 3]
                a = _multiply_add(a, load(buffer, offset, LANES), factors)
                b = _multiply_add(b, load(buffer, offset + LANES, LANES), factors)
                c = _multiply_add(c, load(buffer, offset + 2 * LANES, LANES), factors)
            for block in (a, b, c):
                _store_block(block, sums, j)
                j += LANES
        else:
            for k in range(len(offsets)):
                factors = weights[k, 0], weights[k, 1], weights[k, 2], weights[k, 3]
                a = _multiply_add(a, load(buffer, offsets[k] + j, LANES), factors)
            _store_block(a, sums, j)
            j += LANES


@inline
def correlate_blocks(
    buffer: FloatArray, offsets: NDArray[np.int64], length: int, runs: FloatArray, sums: FloatArray
) -> None:
    """Accumulate sums[i, k] += Σⱼ runs[i, j] · buffer[offsets[k] + j], for j < `length`.

    The row counts of `runs` and `sums` are multiples of `BLOCK`, and `sums` has two padding columns.
    """
    run_length = runs.shape[1]
    last_tap = len(offsets) - 1
    row_count = BLOCK if _HAS_AVX512 else 2
    for channel in range(0, len(runs), row_count):
        for k in range(0, last_tap + 1, 3):
            first_offset = offsets[k]
            second_offset = offsets[min(k + 1, last_tap)]
            third_offset = offsets[min(k + 2, last_tap)]
            a = b = c = splat(0), splat(0), splat(0), splat(0)
            for j in range(0, length, LANES):
                offset = channel * run_length + j
                g, h = load(runs, offset, LANES), load(runs, offset + run_length, LANES)
                grads = (
                    g,
                    h,
                    load(runs, offset + (row_count - 2) * run_length, LANES),
                    load(runs, offset + (row_count - 1) * run_length, LANES),
                )
                a = _multiply_add(a, load(buffer, first_offset + j, LANES), grads)
                b = _multiply_add(b, load(buffer, second_offset + j, LANES), grads)
                c = _multiply_add(c, load(buffer, third_offset + j, LANES), grads)
            _accumulate_lane_sums(a, sums, channel, k)
            _accumulate_lane_sums(b, sums, channel, k + 1)
            _accumulate_lane_sums(c, sums, channel, k + 2)


@inline
def _accumulate_lane_sums(block: Block, sums: FloatArray, row: int, column: int) -> None:
    """Add the lane sums of `block` to consecutive rows of `sums`.

    Without AVX-512 the second half of `block` is unused, and the compiler eliminates its computation.
    """
    sums[row, column] += reduce_add(block[0])
    sums[row + 1, column] += reduce_add(block[1])
    if _HAS_AVX512:
        sums[row + 2, column] += reduce_add(block[2])
        sums[row + 3, column] += reduce_add(block[3])


@inline
def store_activation(
    value: Vector, negative_slope: float, accumulate: bool, out: FloatArray, offset: int, remaining: int
) -> None:
    """Store the leaky ReLU of `value` in `out`. With `accumulate`, add the stored value before the activation."""
    if accumulate:
        value += load(out, offset, remaining)
    store(out, offset, remaining, where(value > 0, value, value * negative_slope))
