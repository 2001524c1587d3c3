"""Images and label maps: voxel values on a grid."""

from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from voxwarp.arguments import require_type, to_real_array
from voxwarp.errors import ArgumentError
from voxwarp.geometry.grid import Grid
from voxwarp.kernels.backend import FloatArray

_ImageT = TypeVar("_ImageT", bound="Image")

LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)  # Of red, green and blue, by ITU-R BT.601


@dataclass(frozen=True, kw_only=True)
class HeaderInfo:
    """The facts that the header of an image states besides its grid."""

    has_orientation: bool = True  # False if the header leaves the anatomical directions undefined
    declares_labels: bool = False  # By the file's header or palette, or by another library's image type
    is_raster: bool = False  # PNG, JPEG and TIFF store no position, and `spacing` may have replaced their pixel size.
    palette: bytes | None = None  # The red, green and blue of each value of a raster label map
    warnings: tuple[str, ...] = ()  # Issued when the header was read


@dataclass(frozen=True, eq=False, repr=False)
class Image:
    """A 2-D or 3-D scalar image.

    Attributes:
        data: The voxel values, indexed (X, Y, Z) or (X, Y) as in nibabel. NaN marks a missing voxel.
        grid: The positions of the voxels.
        name: The name of the image in messages, which is usually its path.
    """

    data: NDArray[Any]
    grid: Grid
    name: str = "image"
    header_info: HeaderInfo = field(default=HeaderInfo(), kw_only=True)

    def __post_init__(self) -> None:
        require_type(f"{self.name} grid", self.grid, Grid, "a Grid, or use make_image(data, affine)")
        object.__setattr__(self, "data", to_real_array(self.name, self.data))
        if self.data.shape != self.grid.data_shape:
            raise ArgumentError(f"{self.name}: has shape {self.data.shape}, but its grid has {self.grid}.")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `data`."""
        return self.data.shape

    @property
    def affine(self) -> FloatArray:
        """The 4×4 matrix from voxel indices to RAS mm."""
        return self.grid.affine

    @property
    def array(self) -> NDArray[Any]:
        """A view of `data` as (1, Z, Y, X), the axis order of the kernels."""
        return np.atleast_3d(self.data).T[None]

    @classmethod
    def from_array(cls, array: NDArray[Any], grid: Grid, name: str = "image") -> Self:
        """Return the image whose `data` is a view of a (1, Z, Y, X) `array`."""
        return cls(array[0, 0].T if grid.is_flat else array[0].T, grid, name)

    def copy(self) -> Self:
        """Return an image that shares no memory with this one."""
        return replace(self, data=self.data.copy("K"))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.data, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, {self.grid}, {self.data.dtype})"


@dataclass(frozen=True, eq=False, repr=False)
class Picture(Image):
    """A 2-D raster image, as in a PNG, TIFF or JPEG file, which has no anatomical orientation.

    Attributes:
        data: The luminance, which registration uses.
        pixels: The values as in the file: (X, Y), or (X, Y, 3) for colour.
    """

    pixels: NDArray[Any] = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "pixels", to_real_array(f"{self.name} pixels", self.pixels))
        plane_shape = self.grid.shape[:2]
        if self.grid.shape[2] > 1 or self.pixels.shape not in (plane_shape, (*plane_shape, 3)):
            raise ArgumentError(
                f"{self.name}: has pixels of shape {self.pixels.shape} on {self.grid}. Give (X, Y) or (X, Y, 3)."
            )

    def copy(self) -> Self:
        """Return a raster image that shares no memory with this one."""
        return replace(super().copy(), pixels=self.pixels.copy("K"))

    @classmethod
    def from_pixels(cls, pixels: NDArray[Any], grid: Grid, name: str) -> Self:
        """Return the raster image of (X, Y) grey or (X, Y, 3) RGB `pixels`."""
        luminance = pixels @ LUMINANCE_WEIGHTS if pixels.ndim == 3 else pixels
        return cls(luminance, grid, name, pixels=pixels)


class LabelMap(Image):
    """An image of integer labels, with 0 for the background. Resampling never averages its values."""


def locate_raster(image: _ImageT, grid: Grid | None) -> _ImageT:
    """Return a raster `image` on `grid`, if that has its shape. Any other `image` is returned unchanged.

    A raster file stores no position, and a mask or a stain is often saved without the pixel size of its image.
    """
    if not image.header_info.is_raster or grid is None or grid.shape != image.grid.shape:
        return image
    return replace(image, grid=replace(grid, is_flat=image.grid.is_flat))
