"""The MIND-SSC descriptor (Heinrich et al., MICCAI 2013), as `reference.compute_mind_descriptor` defines it."""

import numpy as np

from voxwarp.kernels.backend import NEIGHBOUR_PAIRS, BoundaryMode, FloatArray, SeparableKernel
from voxwarp.kernels.cpu.filters import convolve
from voxwarp.kernels.cpu.jit import inline, kernel, map_rows
from voxwarp.kernels.cpu.simd import LANES, Vector, load, load_between, splat, store


@inline
def _load_neighbours(source: FloatArray, z: int, y: int, x: int, axis: int, shift: int, centre: Vector) -> Vector:
    """Return the voxels `shift` positions along `axis` from (z, y, x), with `centre` where they are outside."""
    _, depth, height, width = source.shape
    z, y, x = z + shift * (axis == 0), y + shift * (axis == 1), x + shift * (axis == 2)
    if not (0 <= z < depth and 0 <= y < height):
        return centre
    return load_between(source, (z * height + y) * width + x, -x, width - x, centre)


@kernel
def _compute_squared_differences(
    start: int, stop: int, source: FloatArray, dilations: tuple[int, ...], out: FloatArray
) -> None:
    channels, depth, height, width = out.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        for x in range(0, width, LANES):
            centre = load(source, row * width + x, width - x)
            for channel in range(channels):
                first_axis, first_sign, second_axis, second_sign = NEIGHBOUR_PAIRS[channel]
                difference = _load_neighbours(source, z, y, x, first_axis, first_sign * dilations[first_axis], centre)
                difference -= _load_neighbours(
                    source, z, y, x, second_axis, second_sign * dilations[second_axis], centre
                )
                store(out, (channel * depth * height + row) * width + x, width - x, difference * difference)


@kernel
def _convert_distances(start: int, stop: int, variance_floor: float, features: FloatArray) -> None:
    """Replace the patch distances in `features` with (1 + d/2)⁻², where d is the normalised distance."""
    channels, depth, height, width = features.shape
    size = depth * height * width
    for offset in range(start * width, stop * width, LANES):
        remaining = stop * width - offset
        mean = splat(0)
        minimum = splat(np.inf)
        for channel in range(channels):
            distance = load(features, channel * size + offset, remaining)
            mean = mean + distance * (1 / channels)
            minimum = min(distance, minimum)
        scale = 0.5 / (mean - minimum + variance_floor)
        for channel in range(channels):
            root = 1 + (load(features, channel * size + offset, remaining) - minimum) * scale
            store(features, channel * size + offset, remaining, 1 / (root * root))


def compute_mind_descriptor(
    source: FloatArray, dilations: tuple[int, ...], taps: SeparableKernel, variance_floor: float, out: FloatArray
) -> None:
    """Implement `Backend.compute_mind_descriptor`."""
    distances = np.empty_like(out)
    map_rows(_compute_squared_differences, out.shape, source, tuple(map(int, dilations)), distances)
    convolve(distances, taps, BoundaryMode.EDGE, out)
    map_rows(_convert_distances, out.shape, float(variance_floor), out)
