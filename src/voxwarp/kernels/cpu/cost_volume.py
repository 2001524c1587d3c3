"""The correlation volume of a discrete search over displacements. It is small, so it has no GPU version.

A correlation volume has the shape (Z, Y, X, Rz, Ry, LANES): for each cell, the score of every displacement. The
displacements along x fill one vector, of which the first `2 * radius + 1` lanes are used.
"""

import numpy as np

from voxwarp.kernels.backend import FloatArray
from voxwarp.kernels.cpu.jit import kernel, map_rows
from voxwarp.kernels.cpu.simd import LANES, extract_lane, iota, load, splat, store, where

MAX_SEARCH_RADIUS = (LANES - 1) // 2


@kernel
def _correlate_cells(
    start: int, stop: int, fixed: FloatArray, moving: FloatArray, cell_shape: tuple[int, ...], out: FloatArray
) -> None:
    channels, depth, height, width = moving.shape
    _, row_count, column_count, z_count, y_count, _ = out.shape
    cell_depth, cell_height, cell_width = cell_shape
    x_count = width - fixed.shape[3] + 1
    for cell in range(start * column_count, stop * column_count):
        row, column = divmod(cell, column_count)
        first_z, first_y, first_x = row // row_count * cell_depth, row % row_count * cell_height, column * cell_width
        for shift in range(z_count * y_count):
            shift_z, shift_y = divmod(shift, y_count)
            total = splat(0)
            for channel in range(channels):
                for z in range(first_z, first_z + cell_depth):
                    for y in range(first_y, first_y + cell_height):
                        offset = ((channel * depth + z + shift_z) * height + y + shift_y) * width
                        for x in range(first_x, first_x + cell_width):
                            total += load(moving, offset + x, x_count) * fixed[channel, z, y, x]
            store(out, (cell * z_count * y_count + shift) * LANES, LANES, total)


def compute_correlation_volume(fixed: FloatArray, moving: FloatArray, cell_shape: tuple[int, ...]) -> FloatArray:
    """Return the sum of `fixed(p) * moving(p + d)` over the channels and over each cell's voxels p, for every d.

    Args:
        fixed: (C, Z, Y, X), whose sizes are multiples of `cell_shape`.
        moving: The same, padded on both sides of each axis by its search radius, at most `MAX_SEARCH_RADIUS`.
    """
    cell_counts = np.array(fixed.shape[1:]) // cell_shape
    z_count, y_count, _ = np.subtract(moving.shape[1:], fixed.shape[1:]) + 1
    volume = np.empty((*cell_counts, z_count, y_count, LANES), np.float32)
    rows_shape = (*cell_counts[:2], volume[0, 0].size // LANES)
    map_rows(_correlate_cells, rows_shape, fixed, moving, tuple(map(int, cell_shape)), volume)
    return volume


@kernel
def _select_best(
    start: int,
    stop: int,
    volume: FloatArray,
    x_count: int,
    targets: FloatArray,
    weights: tuple[float, ...],
    out: FloatArray,
) -> None:
    _, row_count, column_count, z_count, y_count, _ = volume.shape
    for cell in range(start * column_count, stop * column_count):
        row, x = divmod(cell, column_count)
        z, y = divmod(row, row_count)
        x_distances = iota(0) - (x_count // 2 + targets[2, z, y, x])
        x_penalties = where(iota(0) < x_count, x_distances * x_distances * weights[2], np.inf)
        best_scores, best_shifts = splat(-np.inf), splat(0)
        for shift in range(z_count * y_count):
            z_distance = shift // y_count - z_count // 2 - targets[0, z, y, x]
            y_distance = shift % y_count - y_count // 2 - targets[1, z, y, x]
            scores = load(volume, (cell * z_count * y_count + shift) * LANES, LANES) - x_penalties
            scores -= weights[0] * z_distance**2 + weights[1] * y_distance**2
            best_shifts = where(scores > best_scores, shift, best_shifts)
            best_scores = max(scores, best_scores)
        best_lane = 0
        for lane in range(1, x_count):
            if extract_lane(best_scores, lane) > extract_lane(best_scores, best_lane):
                best_lane = lane
        best_shift = int(extract_lane(best_shifts, best_lane))
        out[0, z, y, x] = best_shift // y_count - z_count // 2
        out[1, z, y, x] = best_shift % y_count - y_count // 2
        out[2, z, y, x] = best_lane - x_count // 2


def select_displacements(volume: FloatArray, x_radius: int, targets: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the (3, Z, Y, X) displacements d that maximise `volume - sum(weights * (d - targets)²)` in each cell."""
    displacements = np.empty(targets.shape, np.float32)
    rows_shape = (*volume.shape[:2], volume[0, 0].size // LANES)
    map_rows(
        _select_best, rows_shape, volume, 2 * int(x_radius) + 1, targets, tuple(map(float, weights)), displacements
    )
    return displacements
