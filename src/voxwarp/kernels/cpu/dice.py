"""The sums of the soft Dice loss (eq. 8) and their gradient, computed without one-hot encoding.

A voxel overlaps at most eight moving labels. Labels are integers from 0 to `label_count` - 1, stored as floats.
"""

import numpy as np

from voxwarp.kernels.backend import IDENTITY_MAP, FloatArray
from voxwarp.kernels.cpu.jit import inline, kernel, map_rows, reduce_rows
from voxwarp.kernels.cpu.simd import LANES, Vector, gather, load, reduce_add, splat, store, to_int, where
from voxwarp.kernels.cpu.trilinear import (
    Shape,
    compute_cell_strides,
    compute_corner_weights,
    compute_position,
    compute_position_gradient,
    find_cell,
    gather_face,
    load_vectors,
    pack_sampling_map,
    pad_for_gather,
    store_vectors,
)


@inline
def _has_mixed_labels(labels: tuple[Vector, ...]) -> Vector:
    """Return 1 in the lanes where the eight `labels` are not all equal, and 0 elsewhere."""
    all_equal = labels[0] == labels[1]
    for label in labels[2:]:
        all_equal = all_equal & (label == labels[0])
    return where(all_equal, 0, 1)


@kernel
def _accumulate_label_sums(
    start: int,
    stop: int,
    fixed: FloatArray,
    moving: FloatArray,
    shape: Shape,
    field: FloatArray,
    packed_map: FloatArray,
    lane_buffer: FloatArray,
    sums: FloatArray,
) -> None:
    """Add each label's overlap, fixed volume and moved volume to `sums`.

    `lane_buffer` is a (20, `LANES`) work buffer. Its rows hold the corner labels (0-7), the corner weights (8-15), the
    fixed label (16), the overlap (17), the total weight (18) and whether the corner labels differ (19).
    """
    _, _, height, width = fixed.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        for x in range(0, width, LANES):
            offset = row * width + x
            remaining = width - x
            cell_geometry = find_cell(
                compute_position(packed_map, z, y, x, load_vectors(field, offset, remaining)), shape, True
            )
            labels = gather_face(moving, shape, 0, cell_geometry[0]) + gather_face(
                moving, shape, compute_cell_strides(shape)[0], cell_geometry[0]
            )
            weights = compute_corner_weights(cell_geometry)
            fixed_label = load(fixed, offset, remaining)
            overlap = weight_sum = splat(0)
            for corner in range(8):
                overlap += where(labels[corner] == fixed_label, weights[corner], 0)
                weight_sum += weights[corner]
                store(lane_buffer, corner * LANES, LANES, labels[corner])
                store(lane_buffer, (8 + corner) * LANES, LANES, weights[corner])
            for slot, value in enumerate((fixed_label, overlap, weight_sum, _has_mixed_labels(labels))):
                store(lane_buffer, (16 + slot) * LANES, LANES, value)
            for i in range(min(remaining, LANES)):
                label = int(lane_buffer[16, i])
                if label:
                    sums[0, label] += lane_buffer[17, i]
                    sums[1, label] += 1
                if lane_buffer[19, i]:
                    for corner in range(8):
                        sums[2, int(lane_buffer[corner, i])] += lane_buffer[8 + corner, i]
                elif lane_buffer[0, i]:
                    sums[2, int(lane_buffer[0, i])] += lane_buffer[18, i]


def compute_label_sums(fixed: FloatArray, moving: FloatArray, field: FloatArray, label_count: int) -> FloatArray:
    """Implement `GradientBackend.compute_label_sums`."""
    arguments = fixed, pad_for_gather(moving), moving.shape, field, pack_sampling_map(IDENTITY_MAP)

    def run_task(start: int, stop: int, sums: FloatArray) -> None:
        _accumulate_label_sums(start, stop, *arguments, np.empty((20, LANES), np.float32), sums)

    return reduce_rows(run_task, fixed.shape, (3, label_count)) * (np.arange(label_count) > 0)


@inline
def _compute_weight_gradient(
    label: Vector, fixed_label: Vector, fixed_overlap_gradient: Vector, volume_gradient: FloatArray
) -> Vector:
    """Return the loss derivative with respect to the weight of a corner whose moving label is `label`."""
    return gather(volume_gradient, 0, to_int(label)) + where(label == fixed_label, fixed_overlap_gradient, 0)


@kernel
def _compute_field_gradient(
    start: int,
    stop: int,
    fixed: FloatArray,
    moving: FloatArray,
    shape: Shape,
    field: FloatArray,
    packed_map: FloatArray,
    overlap_gradient: FloatArray,
    volume_gradient: FloatArray,
    out: FloatArray,
) -> None:
    _, _, height, width = fixed.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        for x in range(0, width, LANES):
            offset = row * width + x
            remaining = width - x
            p = compute_position(packed_map, z, y, x, load_vectors(field, offset, remaining))
            cell_geometry = find_cell(p, shape, True)
            fixed_label = load(fixed, offset, remaining)
            a, b, c, d = gather_face(moving, shape, 0, cell_geometry[0])
            e, f, g, h = gather_face(moving, shape, compute_cell_strides(shape)[0], cell_geometry[0])
            if reduce_add(a + b + c + d + e + f + g + h) == 0:
                store_vectors(out, offset, remaining, (a, a, a))
                continue
            fixed_overlap_gradient = gather(overlap_gradient, 0, to_int(fixed_label))
            near = (
                _compute_weight_gradient(a, fixed_label, fixed_overlap_gradient, volume_gradient),
                _compute_weight_gradient(b, fixed_label, fixed_overlap_gradient, volume_gradient),
                _compute_weight_gradient(c, fixed_label, fixed_overlap_gradient, volume_gradient),
                _compute_weight_gradient(d, fixed_label, fixed_overlap_gradient, volume_gradient),
            )
            far = (
                _compute_weight_gradient(e, fixed_label, fixed_overlap_gradient, volume_gradient),
                _compute_weight_gradient(f, fixed_label, fixed_overlap_gradient, volume_gradient),
                _compute_weight_gradient(g, fixed_label, fixed_overlap_gradient, volume_gradient),
                _compute_weight_gradient(h, fixed_label, fixed_overlap_gradient, volume_gradient),
            )
            store_vectors(out, offset, remaining, compute_position_gradient(near, far, cell_geometry, p, shape, True))


def compute_label_sums_gradient(
    fixed: FloatArray, moving: FloatArray, field: FloatArray, grad: FloatArray, out: FloatArray
) -> None:
    """Implement `GradientBackend.compute_label_sums_gradient`."""
    tables = (grad[[0, 2]] * (np.arange(grad.shape[1]) > 0)).astype(np.float32)
    map_rows(
        _compute_field_gradient,
        fixed.shape,
        fixed,
        pad_for_gather(moving),
        moving.shape,
        field,
        pack_sampling_map(IDENTITY_MAP),
        *tables,
        out,
    )
