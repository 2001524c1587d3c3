"""What PNG, JPEG and TIFF images share. As in ITK, the column index increases to the left, the row index posteriorly.

An array `pixels` is indexed (row, column) or (row, column, channel), as these formats store it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxwarp.errors import warn
from voxwarp.geometry.content import classify_content
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import HeaderInfo, Image, Picture
from voxwarp.io.images.conversion import ReadOptions, VolumeSelector, build_grid, to_standard_dtype
from voxwarp.io.images.stored import StoredImage, VolumeStream

# By the value of the orientation tag of TIFF and Exif: whether to transpose, and then the step of rows and of columns
_ORIENTATIONS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
ORIENTATION_TAG = 274


@dataclass(frozen=True, kw_only=True)
class StoredPicture(StoredImage):
    """A 2-D raster image. It counts as one volume, because a `Picture` holds its colours."""

    read_picture: Callable[[], Picture]

    def read_image(self, volume: VolumeSelector = None) -> Image:
        """Return the `Picture`."""
        return self.read_picture()


def open_picture(
    name: str,
    grid: Grid,
    read_pixels: Callable[[], NDArray[Any]],
    options: ReadOptions,
    palette: NDArray[np.uint8] | None = None,
) -> StoredPicture:
    """Return the image whose upright `pixels` are grey values, RGB colours, or indices into an (n, 3) `palette`.

    An image with a palette is a label map, unless its indices vary as those of a quantised photograph do.
    """

    def build_picture(pixels: NDArray[Any]) -> Picture:
        if pixels.ndim == 3 and (pixels == pixels[..., :1]).all():  # Grey values that are stored as RGB
            pixels = pixels[..., 0]
        picture = Picture.from_pixels(to_standard_dtype(pixels.swapaxes(0, 1)), grid, name)
        return replace(picture, header_info=HeaderInfo(is_raster=True))

    def read_picture() -> Picture:
        pixels = read_pixels()
        picture = build_picture(pixels)
        if palette is None:
            return picture
        if not options.is_label_map and classify_content(picture) == "intensities":
            return build_picture(palette.take(pixels, axis=0, mode="clip"))
        return replace(picture, header_info=HeaderInfo(is_raster=True, declares_labels=True, palette=palette.tobytes()))

    return StoredPicture(
        name=name,
        grid=grid,
        read_arrays=lambda indices: (read_picture().data for _ in indices),
        read_picture=read_picture,
        header_info=HeaderInfo(is_raster=True),
    )


def build_raster_grid(
    shape: Sequence[int], orientation: object, spacing_mm: Sequence[float | None], name: str, options: ReadOptions
) -> Grid:
    """Return the grid of an upright image.

    Args:
        shape: The stored (column, row) or (column, row, plane) counts.
        spacing_mm: The spacing that the file states along those three axes. `options` overrides the first two.
    """
    order = [1, 0] if _get_orientation(orientation)[0] else [0, 1]
    in_plane_mm = [options.spacing_mm or spacing_mm[axis] or 1.0 for axis in order]
    plane_spacing_mm = (spacing_mm[2] or options.spacing_mm) if len(shape) > 2 else 1.0
    if plane_spacing_mm is None:
        plane_spacing_mm = 1.0
        if in_plane_mm != [1, 1]:
            warn(f"{name}: states its pixel size, but not the spacing of its planes. Using 1 mm, as ITK does.")
    affine = np.diag([-in_plane_mm[0], -in_plane_mm[1], plane_spacing_mm, 1])
    return build_grid((*(shape[axis] for axis in order), *shape[2:]), affine, name)


def orient_pixels(pixels: NDArray[Any], orientation: object) -> NDArray[Any]:
    """Return `pixels` upright, as a viewer shows them."""
    is_transposed, row_step, column_step = _get_orientation(orientation)
    return (pixels.swapaxes(0, 1) if is_transposed else pixels)[::row_step, ::column_step]


def _get_orientation(tag_value: object) -> tuple[bool, int, int]:
    return _ORIENTATIONS.get(tag_value if isinstance(tag_value, int) else 1, _ORIENTATIONS[1])


def composite_on_white(pixels: NDArray[Any], is_premultiplied: bool = False) -> NDArray[Any]:
    """Return the RGB colours of RGBA `pixels` over a white background."""
    white = np.iinfo(pixels.dtype).max if pixels.dtype.kind in "iu" else 1
    colors = pixels[..., :3].copy()
    is_transparent = pixels[..., 3] != white
    opacity = pixels[is_transparent][:, 3:] / white
    blended = colors[is_transparent] * (1 if is_premultiplied else opacity) + white * (1 - opacity)
    colors[is_transparent] = blended if pixels.dtype.kind == "f" else np.rint(blended).clip(max=white)
    return colors


def collect_pixels(volumes: VolumeStream) -> NDArray[Any]:
    """Return the `pixels` of a 2-D output image."""
    if isinstance(volumes.first_volume, Picture):
        return volumes.first_volume.pixels.swapaxes(0, 1)
    return volumes.interleave_arrays()[0] if volumes.layout.volume_count > 1 else volumes.first_volume.array[0, 0]


def build_output_palette(image: Image) -> NDArray[np.uint8] | None:
    """Return the (256, 3) palette of a label map that was read with one, if its values can still index it."""
    palette = image.header_info.palette
    if palette is None or image.data.dtype != np.uint8:
        return None
    return np.frombuffer(palette.ljust(3 * 256, b"\0"), np.uint8).reshape(-1, 3)[:256]
