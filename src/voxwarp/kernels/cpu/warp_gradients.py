"""The gradients of `warp` with respect to its field and its source, for autograd."""

import numpy as np

from voxwarp.kernels.backend import BoundaryMode, FloatArray, SamplingMap
from voxwarp.kernels.cpu.jit import kernel, map_rows, to_optional_argument
from voxwarp.kernels.cpu.simd import LANES, extract_lane, load, splat, store
from voxwarp.kernels.cpu.trilinear import (
    Shape,
    compute_cell_strides,
    compute_position,
    compute_position_gradient,
    find_cell,
    gather_face,
    load_vectors,
    locate_voxels,
    pack_sampling_map,
    pad_for_gather,
    store_vectors,
)
from voxwarp.runtime.threads import get_thread_count, map_in_threads


@kernel
def _compute_field_gradient(
    start: int,
    stop: int,
    source: FloatArray,
    shape: Shape,
    field: FloatArray,
    packed_map: FloatArray,
    zero_padded: bool,
    grad: FloatArray,
    out: FloatArray,
) -> None:
    channels, depth, height, width = grad.shape
    z_stride = compute_cell_strides(shape)[0]
    size = shape[1] * shape[2] * shape[3]
    for row in range(start, stop):
        z, y = divmod(row, height)
        next_location = locate_voxels(source, shape, field, packed_map, zero_padded, (z, y, 0), row * width, width)
        for x in range(0, width, LANES):
            offset = row * width + x
            remaining = width - x
            _, p, cell_geometry = next_location
            if remaining > LANES:
                next_location = locate_voxels(
                    source, shape, field, packed_map, zero_padded, (z, y, x + LANES), offset + LANES, remaining - LANES
                )
            # These accumulate the loss derivative with respect to each corner's weight.
            c0 = c1 = c2 = c3 = c4 = c5 = c6 = c7 = splat(0)
            for c in range(channels):
                g = load(grad, c * depth * height * width + offset, remaining)
                face = gather_face(source, shape, c * size, cell_geometry[0])
                c0, c1, c2, c3 = c0 + g * face[0], c1 + g * face[1], c2 + g * face[2], c3 + g * face[3]
                if z_stride:
                    face = gather_face(source, shape, c * size + z_stride, cell_geometry[0])
                    c4, c5, c6, c7 = c4 + g * face[0], c5 + g * face[1], c6 + g * face[2], c7 + g * face[3]
            store_vectors(
                out,
                offset,
                remaining,
                compute_position_gradient((c0, c1, c2, c3), (c4, c5, c6, c7), cell_geometry, p, shape, zero_padded),
            )


def compute_warp_field_gradient(
    source: FloatArray, field: FloatArray, mapping: SamplingMap, border: BoundaryMode, grad: FloatArray, out: FloatArray
) -> None:
    """Implement `GradientBackend.compute_warp_field_gradient`."""
    arguments = pad_for_gather(source), source.shape, field, pack_sampling_map(mapping), border == BoundaryMode.ZERO
    map_rows(_compute_field_gradient, grad.shape, *arguments, grad, out)


@kernel
def _scatter_source_gradient(
    start_channel: int,
    stop_channel: int,
    field: FloatArray,
    packed_map: FloatArray,
    zero_padded: bool,
    grad: FloatArray,
    weights: FloatArray,
    out: FloatArray,
    flat_out: FloatArray,
) -> None:
    _, depth, height, width = grad.shape
    shape = out.shape
    z_stride, y_stride, x_stride = compute_cell_strides(shape)
    for row in range(depth * height):
        z, y = divmod(row, height)
        for x in range(0, width, LANES):
            offset = row * width + x
            remaining = width - x
            index, wz, wy, wx = find_cell(
                compute_position(packed_map, z, y, x, load_vectors(field, offset, remaining)), shape, zero_padded
            )
            for c in range(start_channel, stop_channel):
                g = load(grad, c * depth * height * width + offset, remaining)
                for side in range(2 if z_stride else 1):
                    face_gradient = g * (wz[2] if side else wz[1])
                    for corner, weight in enumerate((wy[1] * wx[1], wy[1] * wx[2], wy[2] * wx[1], wy[2] * wx[2])):
                        store(weights, corner * LANES, LANES, face_gradient * weight)
                    base = c * shape[1] * shape[2] * shape[3] + side * z_stride
                    for i in range(min(remaining, LANES)):
                        target = np.uint64(base + extract_lane(index, i))
                        flat_out[target] += weights[0, i]
                        flat_out[target + np.uint64(x_stride)] += weights[1, i]
                        flat_out[target + np.uint64(y_stride)] += weights[2, i]
                        flat_out[target + np.uint64(y_stride + x_stride)] += weights[3, i]


def accumulate_warp_source_gradient(
    field: FloatArray | None, mapping: SamplingMap, border: BoundaryMode, grad: FloatArray, out: FloatArray
) -> None:
    """Implement `GradientBackend.accumulate_warp_source_gradient`.

    Each thread processes whole channels, so no two threads write to the same voxel.
    """
    channels = len(grad)
    task_count = min(get_thread_count(), channels, grad.size // 20_000 + 1)
    arguments = to_optional_argument(field), pack_sampling_map(mapping), border == BoundaryMode.ZERO, grad

    def run_task(i: int) -> None:
        weights = np.empty((4, LANES), np.float32)
        _scatter_source_gradient(
            channels * i // task_count, channels * (i + 1) // task_count, *arguments, weights, out, out.reshape(-1)
        )

    map_in_threads(run_task, range(task_count))
