"""The sums of the soft Dice loss (eq. 8) and their gradient, computed without one-hot encoding."""

import torch
import triton.language as tl
from torch import Tensor

from voxwarp.kernels.gpu.launch import Block, Pointer, inline, kernel, launch_over_voxels
from voxwarp.kernels.gpu.trilinear import (
    add_scaled,
    create_zero_vectors,
    find_cell,
    get_corner,
    get_program_voxels,
    load_vectors,
    store_vectors,
)

# The accumulators are replicated to reduce contention between atomic additions.
_MAX_REPLICA_COUNT = 1024
_MAX_ACCUMULATOR_COUNT = 2**20


@inline
def _find_displaced_cell(
    field: Pointer, offsets: Block, mask: Block, indices: Block, size: int, shape: Block, COMPONENTS: tl.constexpr
) -> Block:
    u = load_vectors(field, offsets, mask, size, COMPONENTS)
    return find_cell((u[0] + indices[0], u[1] + indices[1], u[2] + indices[2]), shape, True)


@kernel
def _accumulate_label_sums(
    fixed: Pointer, moving: Pointer, field: Pointer, sums: Pointer, label_count: int, replica_count: int,
    planes: int, rows: int, columns: int, depth: int, height: int, width: int,
    COMPONENTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    cell_geometry = _find_displaced_cell(
        field, offsets, mask, indices, depth * height * width, (planes, rows, columns), COMPONENTS
    )
    fixed_label = tl.load(fixed + offsets, mask, 0.0).to(tl.int32)
    overlap = tl.zeros(offsets.shape, tl.float32)
    replica = sums + offsets % replica_count * 3 * label_count
    for k in tl.static_range(8):
        cell_corner = get_corner(cell_geometry, k)
        label = tl.load(moving + cell_corner[0]).to(tl.int32)
        overlap += tl.where(label == fixed_label, cell_corner[1], 0.0)
        # The launcher adds the overlap to the moved volume, so most voxels skip these eight atomic additions.
        tl.atomic_add(
            replica + 2 * label_count + label,
            cell_corner[1],
            mask & (label != fixed_label) & (label > 0),
            sem="relaxed",
        )
    tl.atomic_add(replica + fixed_label, overlap, fixed_label > 0, sem="relaxed")
    tl.atomic_add(
        replica + label_count + fixed_label, tl.full(offsets.shape, 1.0, tl.float32), fixed_label > 0, sem="relaxed"
    )


def compute_label_sums(fixed: Tensor, moving: Tensor, field: Tensor, label_count: int) -> Tensor:
    """Implement `GradientBackend.compute_label_sums`."""
    replicas = field.new_zeros(min(max(_MAX_ACCUMULATOR_COUNT // label_count, 1), _MAX_REPLICA_COUNT), 3, label_count)
    arguments = fixed, moving, field, replicas, label_count, len(replicas), *moving.shape[1:]
    launch_over_voxels(_accumulate_label_sums, fixed, *arguments, COMPONENTS=len(field))
    sums = replicas.sum(0, dtype=torch.float64)
    sums[2] += sums[0]
    return sums


@kernel
def _compute_field_gradient(
    fixed: Pointer, moving: Pointer, field: Pointer, grad: Pointer, out: Pointer, label_count: int,
    planes: int, rows: int, columns: int, depth: int, height: int, width: int,
    COMPONENTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    size = depth * height * width
    gradient = create_zero_vectors(offsets)
    cell_geometry = _find_displaced_cell(field, offsets, mask, indices, size, (planes, rows, columns), COMPONENTS)
    fixed_label = tl.load(fixed + offsets, mask, 0.0).to(tl.int32)
    overlap_gradient = tl.load(grad + fixed_label, fixed_label > 0, 0.0)
    for k in tl.static_range(8):
        cell_corner = get_corner(cell_geometry, k)
        label = tl.load(moving + cell_corner[0]).to(tl.int32)
        volume_gradient = tl.load(grad + 2 * label_count + label, label > 0, 0.0)
        weight_gradient = volume_gradient + tl.where(label == fixed_label, overlap_gradient, 0.0)
        gradient = add_scaled(gradient, cell_corner[2], weight_gradient)
    store_vectors(out, offsets, mask, size, gradient, COMPONENTS)


def compute_label_sums_gradient(fixed: Tensor, moving: Tensor, field: Tensor, grad: Tensor, out: Tensor) -> None:
    """Implement `GradientBackend.compute_label_sums_gradient`."""
    arguments = fixed, moving, field, grad, out, grad.shape[1], *moving.shape[1:]
    launch_over_voxels(_compute_field_gradient, fixed, *arguments, COMPONENTS=len(field))
