"""Interpolation of volumes at displaced positions, and its gradients.

In the kernels, (`planes`, `rows`, `columns`) is the source shape and (`depth`, `height`, `width`) the output shape.
"""

import math

import triton.language as tl
from torch import Tensor

from voxwarp.kernels.backend import IDENTITY_MAP, BoundaryMode, SamplingMap
from voxwarp.kernels.gpu.launch import (
    Block,
    Pointer,
    count_components,
    inline,
    kernel,
    launch_over_voxels,
    pack_sampling_map,
)
from voxwarp.kernels.gpu.trilinear import (
    add_scaled,
    clamp,
    compute_position,
    create_zero_vectors,
    find_cell,
    get_corner,
    get_program_voxels,
    interpolate,
    is_inside,
    load_vectors,
    store_vectors,
)


@kernel
def _warp_linear(
    source: Pointer, field: Pointer, mapping: Pointer, out: Pointer, fill_value: float,
    channels: int, planes: int, rows: int, columns: int, depth: int, height: int, width: int,
    COMPONENTS: tl.constexpr, ZERO_PADDED: tl.constexpr, FILL_OUTSIDE: tl.constexpr, ADD_FIELD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    size = depth * height * width
    shape = planes, rows, columns
    p = compute_position(mapping, indices, load_vectors(field, offsets, mask, size, COMPONENTS))
    cell_geometry = find_cell(p, shape, ZERO_PADDED)
    for _channel in range(channels):
        value = interpolate(source, cell_geometry)[0]
        if FILL_OUTSIDE:
            value = tl.where(is_inside(p, shape), value, fill_value)
        if ADD_FIELD:
            value += tl.load(field + offsets, mask, 0.0)
            field += size
        tl.store(out + offsets, value, mask)
        source += planes * rows * columns
        out += size


def warp(
    source: Tensor,
    field: Tensor | None,
    mapping: SamplingMap,
    border: BoundaryMode,
    out: Tensor,
    add_field: bool = False,
) -> None:
    """Implement `Backend.warp`. With `add_field`, each channel of `field` is added to that channel of the result."""
    arguments = (
        source,
        field,
        pack_sampling_map(mapping, out),
        out,
        math.nan if border == BoundaryMode.MISSING else 0.0,
        *source.shape,
    )
    flags = {
        "ZERO_PADDED": border == BoundaryMode.ZERO,
        "FILL_OUTSIDE": border >= BoundaryMode.ITK,
        "ADD_FIELD": add_field,
    }
    launch_over_voxels(_warp_linear, out, *arguments, COMPONENTS=count_components(field), **flags)


def compose(outer: Tensor, inner: Tensor, out: Tensor) -> None:
    """Implement `Backend.compose`."""
    warp(outer, inner, IDENTITY_MAP, BoundaryMode.EDGE, out, add_field=True)


@kernel
def _compute_field_gradient(
    source: Pointer, field: Pointer, mapping: Pointer, grad: Pointer, out: Pointer,
    channels: int, planes: int, rows: int, columns: int, depth: int, height: int, width: int,
    COMPONENTS: tl.constexpr, ZERO_PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    size = depth * height * width
    gradient = create_zero_vectors(offsets)
    p = compute_position(mapping, indices, load_vectors(field, offsets, mask, size, COMPONENTS))
    cell_geometry = find_cell(p, (planes, rows, columns), ZERO_PADDED)
    for _channel in range(channels):
        gradient = add_scaled(gradient, interpolate(source, cell_geometry)[1], tl.load(grad + offsets, mask, 0.0))
        source += planes * rows * columns
        grad += size
    store_vectors(out, offsets, mask, size, gradient, COMPONENTS)


def compute_warp_field_gradient(
    source: Tensor, field: Tensor, mapping: SamplingMap, border: BoundaryMode, grad: Tensor, out: Tensor
) -> None:
    """Implement `GradientBackend.compute_warp_field_gradient`."""
    arguments = source, field, pack_sampling_map(mapping, out), grad, out, *source.shape
    launch_over_voxels(
        _compute_field_gradient, grad, *arguments, COMPONENTS=len(field), ZERO_PADDED=border == BoundaryMode.ZERO
    )


@kernel
def _scatter_source_gradient(
    field: Pointer, mapping: Pointer, grad: Pointer, out: Pointer,
    channels: int, planes: int, rows: int, columns: int, depth: int, height: int, width: int,
    COMPONENTS: tl.constexpr, ZERO_PADDED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    size = depth * height * width
    p = compute_position(mapping, indices, load_vectors(field, offsets, mask, size, COMPONENTS))
    cell_geometry = find_cell(p, (planes, rows, columns), ZERO_PADDED)
    for _channel in range(channels):
        g = tl.load(grad + offsets, mask, 0.0)
        for k in tl.static_range(8):
            cell_corner = get_corner(cell_geometry, k)
            tl.atomic_add(out + cell_corner[0], g * cell_corner[1], mask & (g != 0), sem="relaxed")
        grad += size
        out += planes * rows * columns


def accumulate_warp_source_gradient(
    field: Tensor | None, mapping: SamplingMap, border: BoundaryMode, grad: Tensor, out: Tensor
) -> None:
    """Implement `GradientBackend.accumulate_warp_source_gradient`."""
    arguments = field, pack_sampling_map(mapping, out), grad, out, *out.shape
    launch_over_voxels(
        _scatter_source_gradient,
        grad,
        *arguments,
        COMPONENTS=count_components(field),
        ZERO_PADDED=border == BoundaryMode.ZERO,
    )


@inline
def _round_to_multiple(value: Block, quantum: float) -> Block:
    """Round `value` to a multiple of `quantum`, unless `quantum` is 0.

    Adding 1.5 × 2²³ leaves no fractional bits in a float32, and rounds ties to even, as NumPy does.
    """
    multiple = value / tl.where(quantum > 0, quantum, 1.0)
    return tl.where(
        (quantum > 0) & (tl.abs(multiple) < 4194304.0), (multiple + 12582912.0 - 12582912.0) * quantum, value
    )


@kernel
def _write_positions(
    field: Pointer, mapping: Pointer, quantum: float, out: Pointer, depth: int, height: int, width: int,
    COMPONENTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    size = depth * height * width
    p = compute_position(mapping, indices, load_vectors(field, offsets, mask, size, COMPONENTS))
    store_vectors(
        out,
        offsets,
        mask,
        size,
        (_round_to_multiple(p[0], quantum), _round_to_multiple(p[1], quantum), _round_to_multiple(p[2], quantum)),
        3,
    )


def compute_positions(field: Tensor | None, mapping: SamplingMap, quantum: float, out: Tensor) -> None:
    """Implement `Backend.compute_positions`."""
    launch_over_voxels(
        _write_positions,
        out,
        field,
        pack_sampling_map(mapping, out),
        float(quantum),
        out,
        COMPONENTS=count_components(field),
    )


@kernel
def _warp_labels(
    source: Pointer, field: Pointer, mapping: Pointer, out: Pointer,
    planes: int, rows: int, columns: int, depth: int, height: int, width: int,
    COMPONENTS: tl.constexpr, VOTE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, indices = get_program_voxels(depth, height, width, BLOCK)
    shape = planes, rows, columns
    p = compute_position(mapping, indices, load_vectors(field, offsets, mask, depth * height * width, COMPONENTS))
    if VOTE:
        cell_geometry = find_cell(p, shape, False)
        best_label = tl.load(source + cell_geometry[0])
        max_votes = tl.full(offsets.shape, -1.0, tl.float32)
        for k in tl.static_range(8):
            label = tl.load(source + get_corner(cell_geometry, k)[0])
            votes = tl.zeros(offsets.shape, tl.float32)
            for other_corner in tl.static_range(8):
                cell_corner = get_corner(cell_geometry, other_corner)
                votes += tl.where(tl.load(source + cell_corner[0]) == label, cell_corner[1], 0.0)
            best_label = tl.where(votes > max_votes, label, best_label)
            max_votes = tl.maximum(votes, max_votes)
    else:
        index = clamp(p[0] + 0.5, planes).to(tl.int32) * rows + clamp(p[1] + 0.5, rows).to(tl.int32)
        best_label = tl.load(source + index * columns + clamp(p[2] + 0.5, columns).to(tl.int32))
    tl.store(out + offsets, tl.where(is_inside(p, shape), best_label, 0.0), mask)


def warp_labels(source: Tensor, field: Tensor | None, mapping: SamplingMap, vote: bool, out: Tensor) -> None:
    """Implement `Backend.warp_labels`."""
    arguments = source, field, pack_sampling_map(mapping, out), out, *source.shape[1:]
    launch_over_voxels(_warp_labels, out, *arguments, COMPONENTS=count_components(field), VOTE=vote)
