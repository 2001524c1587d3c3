"""The options of the image readers, and conversion of the arrays, geometry and units that they read."""

import math
import unicodedata
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from voxwarp.arguments import format_value, to_positive_float, to_real_array
from voxwarp.errors import ArgumentError, InputError, warn
from voxwarp.geometry.grid import LPS_TO_RAS, Grid, build_affine, to_affine_matrix
from voxwarp.geometry.image import Image
from voxwarp.io.limits import require_within_limit
from voxwarp.kernels.backend import FloatArray

VolumeSelector = int | Literal["mean"] | None
SeriesSelector = int | str | None

_UNIT_NAMES = {  # By their length in mm, in the singular. The Greek μ also stands for the micro sign.
    1e-7: ("å", "angstrom"),
    1e-6: ("nm", "nanometer", "nanometre"),
    1e-3: ("um", "μm", "\\u00b5m", "micron", "micrometer", "micrometre"),
    1.0: ("mm", "millimeter", "millimetre", "", "?", "???", "pixel", "px", "voxel", "unknown", "none"),
    10.0: ("cm", "centimeter", "centimetre"),
    25.4: ("in", "inch", "inche"),
    1000.0: ("m", "meter", "metre"),
}
_MM_PER_UNIT = {name: length_mm for length_mm, names in _UNIT_NAMES.items() for name in names}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options that every image reader receives."""

    spacing_mm: float | None = None  # The voxel size of an array or a raster image
    series: str | None = None  # The series to read from a DICOM directory
    requires_series: bool = False  # Whether a directory with only another series is rejected
    is_label_map: bool = False


def to_series_selector(series: object) -> str | None:
    """Return `series` as None or text, or raise `ArgumentError`."""
    if series is None:
        return None
    if isinstance(series, bool) or not isinstance(series, str | int | np.integer) or not str(series).strip():
        raise ArgumentError(f"`series`: {format_value(series)} is not a series. Give its number, description or UID.")
    return str(series).strip()


def to_volume_selector(volume: object) -> VolumeSelector:
    """Return `volume` as None, "mean" or a Python integer, or raise `ArgumentError`."""
    if volume is None:
        return None
    if isinstance(volume, str) and volume == "mean":
        return "mean"
    if isinstance(volume, bool) or not isinstance(volume, int | np.integer):
        raise ArgumentError(f"`volume`: {format_value(volume)} is not a volume. Give mean, or an index from 0.")
    return int(volume)


def to_pixel_spacing(spacing: object) -> float | None:
    """Return `spacing` as None or a positive float, or raise `ArgumentError`."""
    return None if spacing is None else to_positive_float("`spacing`", spacing, "the pixel size in mm")


def make_image(data: ArrayLike, affine: ArrayLike, name: str = "image") -> Image:
    """Return the `Image` of an array and its geometry.

    Args:
        data: An (X, Y, Z) or (X, Y) array or tensor. The masked voxels of a masked array become missing.
        affine: The 4×4 matrix from voxel indices to RAS mm.
        name: The name of the image in messages.
    """
    data = to_real_array(name, data)
    grid = build_grid(data.shape, affine, name)
    require_one_volume(math.prod(data.shape[3:]), name)
    return to_image(data, grid, name)


def build_grid(shape: tuple[int, ...], affine: ArrayLike, name: str) -> Grid:
    """Return the grid of the first three axes of `shape`, or raise `InputError` if it is invalid or too large."""
    require_image_shape(shape, name)
    require_within_limit(shape[:3], name)
    grid = Grid.from_shape(shape[:3], _add_missing_normal(to_affine_matrix(f"{name} affine", affine), shape))
    _require_regular_grid(grid, name)
    return grid


def to_image(data: NDArray[Any], grid: Grid, name: str) -> Image:
    """Return the image of one volume on `grid`. The masked voxels of a masked array become missing."""
    data = to_real_array(name, data)
    data = np.asarray(np.ma.filled(data.astype(float), np.nan) if isinstance(data, np.ma.MaskedArray) else data)
    return Image(to_standard_dtype(data.reshape(grid.data_shape)), grid, name)


def require_image_shape(shape: tuple[int, ...], name: str) -> None:
    """Raise `InputError` unless `shape` has at least two axes, and none is empty."""
    if len(shape) < 2 or min(shape) < 1:
        raise InputError(f"{name}: has shape {shape}, so it is not an image. Give a 2-D or 3-D image.")


def require_one_volume(volume_count: int, name: str) -> None:
    """Raise `InputError` if `volume_count` is above 1."""
    if volume_count > 1:
        raise InputError(
            f"{name}: is 4-D, with {volume_count} volumes, but one is needed. Save one as its own file or, to register "
            'it, pass `volume="mean"` or `volume=N`.'
        )


def standardize_image(image: Image) -> Image:
    """Return `image` in a native data type that files can hold, or raise `InputError` if its affine is singular."""
    _require_regular_grid(image.grid, image.name)
    data = to_standard_dtype(image.data)
    return image if data is image.data else replace(image, data=data)


def to_standard_dtype(data: NDArray[Any]) -> NDArray[Any]:
    """Return `data` in a native data type that files can hold."""
    dtype = data.dtype.newbyteorder("=")
    if dtype.kind == "b":
        dtype = np.dtype(np.uint8)
    elif dtype.kind == "f":  # NIfTI readers support neither half nor extended precision.
        dtype = np.dtype(np.float64 if dtype.itemsize > 4 else np.float32)
    return data if dtype == data.dtype else data.astype(dtype)


def get_mm_per_unit(unit: str, name: str) -> float:
    """Return the length in mm of the `unit` that a header names. An unknown unit is taken as mm, with a warning."""
    key = unicodedata.normalize("NFKC", unit).strip().lower().removesuffix("s")
    if key not in _MM_PER_UNIT:
        warn(f"{name}: its unit of length, {format_value(unit)}, is unknown. Using mm.")
    return _MM_PER_UNIT.get(key, 1.0)


def from_lps_axes(axes: FloatArray, origin: FloatArray) -> FloatArray:
    """Return the voxel-to-RAS matrix of the voxel steps in the columns of `axes`, and `origin`, in 2-D or 3-D LPS."""
    linear = np.zeros((3, 3))
    linear[: axes.shape[0], : axes.shape[1]] = axes
    if axes.shape[1] == 2 and not linear[2].any():  # As in ITK. Any other slice gets its normal from `build_grid`.
        linear[2, 2] = 1
    return LPS_TO_RAS @ build_affine(linear, np.append(origin, 0)[:3])


def to_lps_axes(grid: Grid, allow_2d: bool = True) -> tuple[FloatArray, FloatArray]:
    """Return the arguments of `from_lps_axes`. They are 2-D only for a flat grid in the plane z = 0."""
    matrix = LPS_TO_RAS @ grid.affine
    ndim = 2 if allow_2d and grid.is_flat and not matrix[2, [0, 1, 3]].any() else 3
    return matrix[:ndim, :ndim], matrix[:ndim, 3]


def _require_regular_grid(grid: Grid, name: str) -> None:
    if not grid.is_regular:
        raise InputError(f"{name}: its voxel-to-world matrix is singular or not finite. Repair the header.")


def _add_missing_normal(affine: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    """Return `affine` with the unit normal as its third axis, if the header of a 2-D image leaves that axis zero."""
    is_slice = len(shape) == 2 or shape[2] == 1
    if not is_slice or affine[:3, 2].any():
        return affine
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    completed = affine.copy()
    completed[:3, 2] = normal / (np.linalg.norm(normal) or 1)
    return completed
