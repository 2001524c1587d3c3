"""Separable filters in one pass over memory.

Each output row needs several rows that are already filtered along z. A cache-resident ring buffer holds them. They are
filtered along y into a padded line buffer, and from there along x.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxwarp.kernels.backend import BoundaryMode, FloatArray, SeparableKernel
from voxwarp.kernels.cpu.jit import inline, kernel, map_rows
from voxwarp.kernels.cpu.simd import LANES, Vector, load, prefetch, splat, store

_PREFETCH_ROWS = 2  # A large window reads more planes than the hardware prefetcher can track.


class FilterPlan(NamedTuple):
    """A filter's taps per axis, and the source voxel index at each position of the padded axis (-1 for a zero)."""

    z_taps: FloatArray
    y_taps: FloatArray
    x_taps: FloatArray
    z_voxels: NDArray[np.int64]
    y_voxels: NDArray[np.int64]
    x_voxels: NDArray[np.int64]


@lru_cache(maxsize=256)
def _build_padded_indices(size: int, radius: int, border: BoundaryMode) -> NDArray[np.int64]:
    if border == BoundaryMode.ZERO:
        return np.pad(np.arange(size), radius, constant_values=-1)
    return np.pad(np.arange(size), radius, "edge" if border == BoundaryMode.EDGE else "reflect")


def plan_filter(shape: tuple[int, ...], taps: SeparableKernel, border: BoundaryMode) -> FilterPlan:
    """Return the plan for filtering a (C, D, H, W) volume of `shape` with the separable kernel `taps`."""
    z, y, x = (_build_padded_indices(size, len(t) // 2, border) for size, t in zip(shape[1:], taps, strict=True))
    return FilterPlan(taps[0].astype(np.float32), taps[1].astype(np.float32), taps[2].astype(np.float32), z, y, x)


def allocate_task_buffers(function: Any, plan: FilterPlan, channels: int) -> Callable[..., None]:
    """Wrap the kernel `function(start, stop, plan, ring, lines, ...)` so that each task has its own buffers."""
    pitch = (len(plan.x_voxels) // LANES + 3) * LANES

    def run_task(start: int, stop: int, *arguments: Any) -> None:
        ring = _allocate_aligned_zeros(channels, len(plan.y_taps), pitch)
        function(start, stop, plan, ring, np.zeros((channels, pitch), np.float32), *arguments)

    return run_task


def _allocate_aligned_zeros(*shape: int) -> FloatArray:
    """Return zeros that start on a cache line, because a vector that spans two lines takes two loads."""
    storage = np.zeros(math.prod(shape) + LANES, np.float32)
    return storage[-storage.ctypes.data // 4 % LANES :][: storage.size - LANES].reshape(shape)


@inline
def find_missing_rows(row: int, start: int, y: int, plan: FilterPlan) -> range:
    """Return the padded y indices that output row `y` needs and that are not yet in the ring buffer."""
    stop = y + len(plan.y_taps)
    return range(y if row == start or y == 0 else stop - 1, stop)


@inline
def get_ring_offset(ring: FloatArray, channel: int, padded_index: int) -> int:
    """Return the flat offset in `ring` of the row at `padded_index` along y."""
    return (channel * ring.shape[1] + padded_index % ring.shape[1]) * ring.shape[2]


@inline
def filter_along_z(
    source: FloatArray, channel: int, z: int, padded_index: int, plan: FilterPlan, ring: FloatArray, ring_channel: int
) -> None:
    """Filter the row at (`z`, `padded_index`) of one `channel` along z, into `ring_channel` of `ring`."""
    _, depth, height, width = source.shape
    y = plan.y_voxels[padded_index]
    slot = get_ring_offset(ring, ring_channel, padded_index)
    row_offset = (channel * depth * height + y) * width
    stride = height * width
    for x in range(0, width, LANES):
        value = splat(0)
        for k in range(len(plan.z_taps) if y >= 0 else 0):
            # An unsigned index avoids Numba's check for negative indices.
            plane = plan.z_voxels[np.uint64(z + k)]
            if plane >= 0:
                offset = row_offset + plane * stride + x
                prefetch(source, offset + _PREFETCH_ROWS * width)
                value += load(source, offset, width - x) * plan.z_taps[k]
        store(ring, slot + x, LANES, value)


@inline
def filter_along_y(ring: FloatArray, channel: int, y: int, plan: FilterPlan, lines: FloatArray) -> None:
    """Filter one `channel` of `ring` along y for output row `y`, into `lines`, and pad that line along x."""
    _, slot_count, pitch = ring.shape
    radius = len(plan.x_taps) // 2
    width = len(plan.x_voxels) - 2 * radius
    oldest_slot = y % slot_count
    for x in range(0, width, 2 * LANES):  # Two independent accumulators hide the latency of the additions.
        left = splat(0)
        right = splat(0)
        slot = oldest_slot
        for k in range(slot_count):
            offset = (channel * slot_count + slot) * pitch + x
            left += load(ring, offset, LANES) * plan.y_taps[k]
            right += load(ring, offset + LANES, LANES) * plan.y_taps[k]
            slot = slot + 1 if slot + 1 < slot_count else 0
        store(lines, channel * pitch + radius + x, LANES, left)
        store(lines, channel * pitch + radius + x + LANES, LANES, right)
    for margin in range(radius):
        for padded_index in (margin, radius + width + margin):
            voxel = plan.x_voxels[padded_index]
            lines[channel, padded_index] = lines[channel, radius + voxel] if voxel >= 0 else 0


@inline
def filter_along_x(lines: FloatArray, channel: int, x: int, plan: FilterPlan) -> Vector:
    """Return `LANES` output values from `x`, by filtering one `channel` of `lines` along x."""
    value = splat(0)
    for k in range(len(plan.x_taps)):
        value += load(lines, channel * lines.shape[1] + x + k, LANES) * plan.x_taps[k]
    return value


@kernel
def _convolve_rows(
    start: int, stop: int, plan: FilterPlan, ring: FloatArray, lines: FloatArray, source: FloatArray, out: FloatArray
) -> None:
    channels, depth, height, width = source.shape
    for channel in range(channels):
        for row in range(start, stop):
            z, y = divmod(row, height)
            for padded_index in find_missing_rows(row, start, y, plan):
                filter_along_z(source, channel, z, padded_index, plan, ring, 0)
            filter_along_y(ring, 0, y, plan, lines)
            for x in range(0, width, LANES):
                store(out, (channel * depth * height + row) * width + x, width - x, filter_along_x(lines, 0, x, plan))


def convolve(source: FloatArray, taps: SeparableKernel, border: BoundaryMode, out: FloatArray) -> None:
    """Implement `Backend.convolve`."""
    map_rows(allocate_task_buffers(_convolve_rows, plan_filter(source.shape, taps, border), 1), out.shape, source, out)
