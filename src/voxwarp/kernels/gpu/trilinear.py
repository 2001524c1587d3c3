"""Device functions for voxel indexing and trilinear interpolation.

A cell is the set of eight voxels around a position. Positions `p` and displacements `u` are (z, y, x) tuples in voxels.
`ZERO_PADDED` selects `BoundaryMode.ZERO`; otherwise edge voxels are replicated.
"""

import triton.language as tl

from voxwarp.kernels.gpu.launch import Block, Pointer, inline


@inline
def get_program_voxels(depth: int, height: int, width: int, BLOCK: tl.constexpr) -> Block:
    """Return this program's flat voxel offsets, the mask of those within the volume, and their (z, y, x) indices."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = offsets // width
    return offsets, offsets < depth * height * width, (row // height, row % height, offsets % width)


@inline
def load_vectors(field: Pointer, offsets: Block, mask: Block, size: int, COMPONENTS: tl.constexpr) -> Block:
    """Load (z, y, x) vectors from a field with `size` voxels per channel.

    With `COMPONENTS` = 0 all components are zero, and with `COMPONENTS` = 2 the z component is zero.
    """
    uz = tl.zeros(offsets.shape, tl.float32)
    uy, ux = uz, uz
    if COMPONENTS == 3:
        uz = tl.load(field + offsets, mask, 0.0)
        field += size
    if COMPONENTS >= 2:
        uy, ux = tl.load(field + offsets, mask, 0.0), tl.load(field + size + offsets, mask, 0.0)
    return uz, uy, ux


@inline
def store_vectors(field: Pointer, offsets: Block, mask: Block, size: int, u: Block, COMPONENTS: tl.constexpr) -> None:
    """Store `u` in a field with `size` voxels per channel, omitting z if `COMPONENTS` is 2."""
    if COMPONENTS == 3:
        tl.store(field + offsets, u[0], mask)
        field += size
    tl.store(field + offsets, u[1], mask)
    tl.store(field + size + offsets, u[2], mask)


@inline
def _compute_coordinate(row: Pointer, indices: Block, u: Block) -> Block:
    """Return one coordinate of the sampling position, given one seven-element `row` of a packed `SamplingMap`."""
    p = tl.load(row + 3) + tl.zeros(u[0].shape, tl.float32)
    for axis in tl.static_range(3):
        p += tl.load(row + axis) * indices[axis].to(tl.float32) + tl.load(row + 4 + axis) * u[axis]
    return p


@inline
def compute_position(mapping: Pointer, indices: Block, u: Block) -> Block:
    """Return the sampling position for voxel `indices` and displacement `u` under a packed (3, 7) `mapping`."""
    return (
        _compute_coordinate(mapping, indices, u),
        _compute_coordinate(mapping + 7, indices, u),
        _compute_coordinate(mapping + 14, indices, u),
    )


@inline
def is_inside(p: Block, shape: Block) -> Block:
    """Return whether `p` is at most half a voxel beyond the outermost voxel centres, as ITK defines the interior."""
    above_lower_bound = (p[0] >= -0.5) & (p[1] >= -0.5) & (p[2] >= -0.5)
    return above_lower_bound & (p[0] < shape[0] - 0.5) & (p[1] < shape[1] - 0.5) & (p[2] < shape[2] - 0.5)


@inline
def clamp_to_positive(value: Block) -> Block:
    """Return max(`value`, 0), with 0 for NaN."""
    return tl.where(value > 0, value, 0.0)


@inline
def clamp(p: Block, size: int) -> Block:
    """Clamp `p` to [0, `size` - 1]. NaN becomes 0, so the result is always a valid index."""
    return tl.minimum(clamp_to_positive(p), size - 1.0)


@inline
def _indicate_unit_interval(t: Block, low: float) -> Block:
    return tl.where((t >= low) & (t < low + 1), 1.0, 0.0)


@inline
def _compute_axis_weights(p: Block, size: int, ZERO_PADDED: tl.constexpr) -> Block:
    """Return the index of the lower neighbour of `p`, both neighbours' weights, and the weights' derivatives."""
    low = tl.floor(clamp(p, tl.maximum(size - 1, 1)))
    if ZERO_PADDED:
        t = p - low
        has_upper_voxel = tl.where(size > 1, 1.0, 0.0)
        weights = clamp_to_positive(1 - tl.abs(t)), clamp_to_positive(1 - tl.abs(t - 1)) * has_upper_voxel
        derivatives = (
            _indicate_unit_interval(t, -1.0) - _indicate_unit_interval(t, 0.0),
            (_indicate_unit_interval(t, 0.0) - _indicate_unit_interval(t, 1.0)) * has_upper_voxel,
        )
    else:
        t = clamp(p, size) - low
        derivative = tl.where((p >= 0) & (p < size - 1.0), 1.0, 0.0)
        weights = 1 - t, t
        derivatives = -derivative, derivative
    return low.to(tl.int32), weights, derivatives


@inline
def find_cell(p: Block, shape: Block, ZERO_PADDED: tl.constexpr) -> Block:
    """Return the base index, strides, per-axis weights and weight derivatives of the cell around `p`."""
    z, y, x = (
        _compute_axis_weights(p[0], shape[0], ZERO_PADDED),
        _compute_axis_weights(p[1], shape[1], ZERO_PADDED),
        _compute_axis_weights(p[2], shape[2], ZERO_PADDED),
    )
    strides = (
        tl.where(shape[0] > 1, shape[1] * shape[2], 0),
        tl.where(shape[1] > 1, shape[2], 0),
        tl.where(shape[2] > 1, 1, 0),
    )
    return (z[0] * shape[1] + y[0]) * shape[2] + x[0], strides, (z[1], y[1], x[1]), (z[2], y[2], x[2])


@inline
def get_corner(cell_geometry: Block, K: tl.constexpr) -> Block:
    """Return the flat index and weight of corner `K` (0 to 7), and the weight's gradient with respect to position."""
    base_index, strides, weights, derivatives = cell_geometry
    wz, wy, wx = weights[0][K // 4], weights[1][K // 2 % 2], weights[2][K % 2]
    index = base_index + K // 4 * strides[0] + K // 2 % 2 * strides[1] + K % 2 * strides[2]
    return (
        index,
        wz * wy * wx,
        (derivatives[0][K // 4] * wy * wx, wz * derivatives[1][K // 2 % 2] * wx, wz * wy * derivatives[2][K % 2]),
    )


@inline
def add_scaled(total: Block, vector: Block, scale: Block) -> Block:
    """Return `total + vector * scale` for (z, y, x) tuples."""
    return total[0] + vector[0] * scale, total[1] + vector[1] * scale, total[2] + vector[2] * scale


@inline
def create_zero_vectors(offsets: Block) -> Block:
    """Return a (z, y, x) tuple of zero blocks with the shape of `offsets`."""
    zero = tl.zeros(offsets.shape, tl.float32)
    return zero, zero, zero


@inline
def interpolate(source: Pointer, cell_geometry: Block) -> Block:
    """Return the trilinear interpolation (eq. 3) of one channel, and its gradient with respect to position."""
    gradient = create_zero_vectors(cell_geometry[0])
    value = gradient[0]
    for k in tl.static_range(8):
        index, weight, weight_gradient = get_corner(cell_geometry, k)
        voxel = tl.load(source + index)
        value = value + voxel * weight
        gradient = add_scaled(gradient, weight_gradient, voxel)
    return value, gradient
