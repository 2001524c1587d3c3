"""Interpolation of volumes at displaced positions."""

import numpy as np

from voxwarp.kernels.backend import IDENTITY_MAP, BoundaryMode, FloatArray, SamplingMap
from voxwarp.kernels.cpu.jit import inline, kernel, map_rows, to_optional_argument
from voxwarp.kernels.cpu.simd import LANES, Vector, gather, rint, splat, store, to_int, where
from voxwarp.kernels.cpu.trilinear import (
    Shape,
    clamp,
    compute_cell_strides,
    compute_corner_weights,
    compute_position,
    find_cell,
    gather_face,
    interpolate_face,
    is_inside,
    load_vectors,
    locate_voxels,
    pack_sampling_map,
    pad_for_gather,
)


@kernel
def _warp_rows(
    start: int,
    stop: int,
    source: FloatArray,
    shape: Shape,
    field: FloatArray,
    packed_map: FloatArray,
    border: int,
    add_field: bool,
    out: FloatArray,
) -> None:
    channels, depth, height, width = out.shape
    z_stride = compute_cell_strides(shape)[0]
    size = shape[1] * shape[2] * shape[3]
    fill_value = np.float32(np.nan if border == BoundaryMode.MISSING else 0)
    zero_padded = border == BoundaryMode.ZERO
    for row in range(start, stop):
        z, y = divmod(row, height)
        next_location = locate_voxels(source, shape, field, packed_map, zero_padded, (z, y, 0), row * width, width)
        for x in range(0, width, LANES):
            offset = row * width + x
            remaining = width - x
            u, p, (index, wz, wy, wx) = next_location
            if remaining > LANES:
                next_location = locate_voxels(
                    source, shape, field, packed_map, zero_padded, (z, y, x + LANES), offset + LANES, remaining - LANES
                )
            for c in range(channels):
                value = (
                    interpolate_face(gather_face(source, shape, c * size, index), wy[1], wy[2], wx[1], wx[2]) * wz[1]
                )
                if z_stride:
                    value += (
                        interpolate_face(
                            gather_face(source, shape, c * size + z_stride, index), wy[1], wy[2], wx[1], wx[2]
                        )
                        * wz[2]
                    )
                if border >= BoundaryMode.ITK:
                    value = where(is_inside(p, shape), value, fill_value)
                if add_field:
                    value += u[c + 3 - channels]
                store(out, c * depth * height * width + offset, remaining, value)


def warp(
    source: FloatArray, field: FloatArray | None, mapping: SamplingMap, border: BoundaryMode, out: FloatArray
) -> None:
    """Implement `Backend.warp`."""
    arguments = (
        pad_for_gather(source),
        source.shape,
        to_optional_argument(field),
        pack_sampling_map(mapping),
        int(border),
    )
    map_rows(_warp_rows, out.shape, *arguments, False, out)


def compose(outer: FloatArray, inner: FloatArray, out: FloatArray) -> None:
    """Implement `Backend.compose`."""
    map_rows(
        _warp_rows,
        out.shape,
        pad_for_gather(outer),
        outer.shape,
        inner,
        pack_sampling_map(IDENTITY_MAP),
        int(BoundaryMode.EDGE),
        True,
        out,
    )


@kernel
def _write_positions(
    start: int, stop: int, field: FloatArray, packed_map: FloatArray, quantum: float, out: FloatArray
) -> None:
    _, depth, height, width = out.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        for x in range(0, width, LANES):
            offset = row * width + x
            remaining = width - x
            p = compute_position(packed_map, z, y, x, load_vectors(field, offset, remaining))
            for c in range(3):
                value = rint(p[c] * (1 / quantum)) * quantum if quantum else p[c]
                store(out, c * depth * height * width + offset, remaining, value)


def compute_positions(field: FloatArray | None, mapping: SamplingMap, quantum: float, out: FloatArray) -> None:
    """Implement `Backend.compute_positions`."""
    map_rows(_write_positions, out.shape, to_optional_argument(field), pack_sampling_map(mapping), float(quantum), out)


@inline
def _select_majority_label(labels: tuple[Vector, ...], weights: tuple[Vector, ...]) -> Vector:
    """Return the label with the largest total weight among the eight corners. The first one wins a tie."""
    best_label = labels[0]
    max_votes = splat(-1)
    for candidate in labels:
        votes = splat(0)
        for corner in range(8):
            votes += where(labels[corner] == candidate, weights[corner], 0)
        best_label = where(votes > max_votes, candidate, best_label)
        max_votes = max(votes, max_votes)
    return best_label


@kernel
def _warp_label_rows(
    start: int,
    stop: int,
    source: FloatArray,
    shape: Shape,
    field: FloatArray,
    packed_map: FloatArray,
    vote: bool,
    out: FloatArray,
) -> None:
    _, _, height, width = out.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        for x in range(0, width, LANES):
            offset = row * width + x
            remaining = width - x
            p = compute_position(packed_map, z, y, x, load_vectors(field, offset, remaining))
            if vote:
                cell_geometry = find_cell(p, shape, False)
                labels = gather_face(source, shape, 0, cell_geometry[0]) + gather_face(
                    source, shape, compute_cell_strides(shape)[0], cell_geometry[0]
                )
                label = _select_majority_label(labels, compute_corner_weights(cell_geometry))
            else:
                index = to_int(clamp(p[0] + 0.5, shape[1])) * shape[2] + to_int(clamp(p[1] + 0.5, shape[2]))
                label = gather(source, 0, index * shape[3] + to_int(clamp(p[2] + 0.5, shape[3])))
            store(out, offset, remaining, where(is_inside(p, shape), label, 0))


def warp_labels(
    source: FloatArray, field: FloatArray | None, mapping: SamplingMap, vote: bool, out: FloatArray
) -> None:
    """Implement `Backend.warp_labels`."""
    map_rows(
        _warp_label_rows,
        out.shape,
        pad_for_gather(source),
        source.shape,
        to_optional_argument(field),
        pack_sampling_map(mapping),
        vote,
        out,
    )
