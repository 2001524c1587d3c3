"""Pixel shuffle: interleaving 2ⁿ channel groups into one group of twice the spatial size, and its inverse.

Group g holds the voxels whose coordinate parities are the bits of g. Each group has one extra voxel along each doubled
axis: odd coordinates skip its first voxel, and even coordinates skip its last.
"""

from voxwarp.kernels.backend import FloatArray
from voxwarp.kernels.cpu.jit import kernel, map_rows


@kernel
def _shuffle_rows(start: int, stop: int, groups: FloatArray, shuffled: FloatArray, backwards: bool) -> None:
    channels, _, height, width = shuffled.shape
    for channel in range(channels):
        for row in range(start, stop):
            z, y = divmod(row, height)
            even_channel = (4 * (z % 2) + 2 * (y % 2)) * channels + channel
            even, odd = (
                groups[even_channel, (z + 1) // 2, (y + 1) // 2],
                groups[even_channel + channels, (z + 1) // 2, (y + 1) // 2],
            )
            line = shuffled[channel, z, y]
            if backwards:
                for x in range(width // 2):
                    even[x], odd[x + 1] = line[2 * x], line[2 * x + 1]
            else:
                for x in range(width // 2):
                    line[2 * x], line[2 * x + 1] = even[x], odd[x + 1]


def shuffle_pixels(groups: FloatArray, shuffled: FloatArray, backwards: bool) -> None:
    """Fill the (C, D, H, W) `shuffled` from `groups` or, with `backwards`, fill `groups` from `shuffled`."""
    map_rows(_shuffle_rows, shuffled.shape, groups, shuffled, backwards)
