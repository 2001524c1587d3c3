"""The interface between the image formats and their callers: what a reader returns, and what a writer receives."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from voxwarp.arguments import to_real_array
from voxwarp.errors import InputError
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import LUMINANCE_WEIGHTS, HeaderInfo, Image
from voxwarp.io.images.conversion import VolumeSelector, build_grid, require_one_volume, to_image

# What the volumes of an image are:
#   volumes      Scalar images, such as time points, echoes or channels
#   colors       Red, green, blue and optionally alpha
#   vector       The components of NIfTI's intent 1007, which names no coordinate system
#   ras_vector   The components of NIfTI's intent 1006
#   lps_vector   Components along the LPS axes
#   tensor       The lower triangle of NIfTI's intent 1005: xx, yx, yy, zx, zy, zz
#   lps_tensor   An upper triangle along the LPS axes: xx, xy, xz, yy, yz, zz
Components = Literal["volumes", "colors", "vector", "ras_vector", "lps_vector", "tensor", "lps_tensor"]

COLOR_CHANNEL_COUNTS = (3, 4)


def classify_channels(channel_count: int, dtype: np.dtype[Any], grid: Grid) -> Components:
    """Return the meaning of the channels of an ITK image, whose type does not state it."""
    if dtype == np.uint8 and channel_count in COLOR_CHANNEL_COUNTS:
        return "colors"
    return "lps_vector" if dtype.kind == "f" and max(grid.ndim, 2) <= channel_count <= 3 else "volumes"


@dataclass(frozen=True, kw_only=True)
class VolumeLayout:
    """The axes of an image besides its spatial ones. The default is a single scalar volume."""

    shape: tuple[int, ...] = ()  # The first of these axes varies fastest.
    components: Components = "volumes"
    is_interleaved: bool = False  # Whether a file stores the values of each voxel together
    time_step: float = 1.0
    time_offset: float = 0.0
    time_unit: str = "unknown"  # By nibabel's names, such as "sec" and "msec"

    @property
    def volume_count(self) -> int:
        """The number of volumes."""
        return math.prod(self.shape)


@dataclass(frozen=True, kw_only=True)
class StoredImage:
    """An image whose header has been read, and whose volumes are read on demand."""

    name: str
    grid: Grid
    read_arrays: Callable[[range], Iterator[NDArray[Any]]]  # Yields consecutive volumes, indexed (X, Y[, Z]).
    layout: VolumeLayout = VolumeLayout()
    header_info: HeaderInfo = field(default_factory=HeaderInfo)
    is_itk_compatible: bool = False  # Whether ITK reads the same file with the same voxels and geometry

    @classmethod
    def from_array(cls, data: ArrayLike, affine: ArrayLike, name: str) -> "StoredImage":
        """Return the image of an array whose axes after the third index volumes."""
        array = to_real_array(name, data)
        grid = build_grid(array.shape, affine, name)
        layout = VolumeLayout(shape=array.shape[3:])

        def read_arrays(indices: range) -> Iterator[NDArray[Any]]:
            for index in indices:
                selection: Any = (..., *np.unravel_index(index, layout.shape, "F"))
                volume = array[selection]
                yield volume.copy("K") if layout.volume_count > 1 else volume

        return cls(name=name, grid=grid, read_arrays=read_arrays, layout=layout)

    @property
    def volume_count(self) -> int:
        """The number of volumes. Each component of a colour, a vector or a tensor is one."""
        return self.layout.volume_count

    @property
    def components(self) -> Components:
        """What the volumes are."""
        return self.layout.components

    def read_volumes(self, indices: range | None = None) -> Iterator[Image]:
        """Yield the volumes with the consecutive `indices`, or all of them."""
        for data in self.read_arrays(range(self.volume_count) if indices is None else indices):
            yield self._to_image(data)

    def read_image(self, volume: VolumeSelector = None) -> Image:
        """Return one scalar image: the only volume, the luminance of colours, or what `volume` selects."""
        if self.components == "colors":
            return self._compute_weighted_sum(LUMINANCE_WEIGHTS.tolist())
        if volume is None or self.volume_count == 1:
            require_one_volume(self.volume_count, self.name)
            volume = 0
        if volume == "mean":
            return self._compute_weighted_sum([1.0] * self.volume_count, divisor=self.volume_count)
        if not 0 <= volume < self.volume_count:
            raise InputError(
                f'{self.name}: has no volume {volume}. Give `volume="mean"`, or an index from 0 to '
                f"{self.volume_count - 1}."
            )
        (image,) = self.read_volumes(range(volume, volume + 1))  # Unpacking runs the reader to its checksum.
        return image

    def split_colors(self) -> "StoredImage":
        """Return the image of scalar volumes, given that `read_arrays` yields RGB colours along a last axis.

        A single volume gives its three channels, and a series the luminance of each volume.
        """

        def read_channels(indices: range) -> Iterator[NDArray[Any]]:
            (colors,) = self.read_arrays(range(1))
            return (colors[..., index].copy("F") for index in indices)

        def read_luminance(indices: range) -> Iterator[NDArray[Any]]:
            return (colors @ LUMINANCE_WEIGHTS for colors in self.read_arrays(indices))

        if self.volume_count > 1:
            return replace(self, read_arrays=read_luminance)
        return replace(self, read_arrays=read_channels, layout=VolumeLayout(shape=(3,), components="colors"))

    def _compute_weighted_sum(self, weights: list[float], divisor: int = 1) -> Image:
        """Return the weighted sum of the first `len(weights)` volumes. One volume is in memory at a time."""
        total: Any = 0.0
        for image, weight in zip(self.read_volumes(range(len(weights))), weights, strict=True):
            total += image.data * np.float64(weight)
        return self._to_image((total / divisor).astype(np.float32))

    def _to_image(self, data: NDArray[Any]) -> Image:
        return replace(to_image(data, self.grid, self.name), header_info=self.header_info)


@dataclass(frozen=True)
class VolumeStream:
    """The volumes of an output image, which can be consumed once. They have the grid and type of `first_volume`."""

    first_volume: Image
    later_volumes: Iterable[Image] = ()
    layout: VolumeLayout = VolumeLayout()

    @property
    def grid(self) -> Grid:
        """The grid of every volume."""
        return self.first_volume.grid

    @property
    def dtype(self) -> np.dtype[Any]:
        """The data type of every volume."""
        return self.first_volume.data.dtype

    def iterate_arrays(self) -> Iterator[NDArray[Any]]:
        """Yield each volume as (Z, Y, X)."""
        yield self.first_volume.array[0]
        for volume in self.later_volumes:
            yield volume.array[0].astype(self.dtype, copy=False)

    def interleave_arrays(self) -> NDArray[Any]:
        """Return all volumes as (Z, Y, X, volume)."""
        interleaved = np.empty((*self.grid.array_shape, self.layout.volume_count), self.dtype)
        for index, array in enumerate(self.iterate_arrays()):
            interleaved[..., index] = array
        return interleaved
