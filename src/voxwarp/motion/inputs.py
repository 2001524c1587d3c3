"""Reading and validation of the inputs of a motion correction."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from voxwarp.errors import ArgumentError, InputError
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import Image
from voxwarp.io.images.conversion import SeriesSelector, build_grid
from voxwarp.io.images.dispatch import ImageLike, has_header, is_path, read_image
from voxwarp.io.images.series import Series, open_series
from voxwarp.kernels import cpu
from voxwarp.preprocessing.normalization import compute_intensity_range, find_padding_value, sample_intensities

ReferenceChoice = int | Literal["mean"] | Image

_FOREGROUND_FRACTION = 0.2  # Of the intensity range


def open_scalar_series(source: ImageLike, affine: ArrayLike | None, selector: SeriesSelector) -> Series:
    """Return `source` as a series of scalar 2-D or 3-D volumes. `affine` is the geometry of an array."""
    series = open_series(source, "series", series=selector)
    if series is None:
        name = source if is_path(source) else "series"
        raise InputError(
            f"{name}: holds one volume, so it has no motion. Give a 4-D image, with time as its last axis."
        )
    if series.components != "volumes" or (
        len(series.layout.shape) > 1 and series.volume_count not in series.layout.shape
    ):
        raise InputError(f"{series.name}: holds several values for each voxel and time point. Give scalar volumes.")
    if series.grid.ndim < 2:
        raise InputError(f"{series.name}: has {series.grid}, but registration needs 2-D or 3-D volumes.")
    if affine is None:
        return series
    if has_header(source):
        raise ArgumentError("affine: applies to an array, but the series has its own geometry. Omit it.")
    return replace(series, grid=build_grid(series.grid.data_shape, affine, series.name))


def read_reference(reference: Any, series: Series) -> ReferenceChoice:
    """Return `reference` as "mean", a valid index or an image that overlaps `series`."""
    if isinstance(reference, str) and reference == "mean":
        return "mean"
    if isinstance(reference, int | float | np.generic):
        if isinstance(reference, bool) or reference not in range(series.volume_count):
            raise InputError(
                f"`reference`: {series.name} has no volume {reference}. "
                f"Give mean, an image, or an index from 0 to {series.volume_count - 1}."
            )
        return int(reference)
    image = read_image(reference, "reference")
    if not has_header(reference) and image.grid.shape == series.grid.shape:
        return Image.from_array(image.array, series.grid, image.name)
    if not has_header(reference) or not _can_align(image.grid, series.grid):
        raise InputError(
            f"{image.name}: does not lie on the series {series.name}. Give a reference of the same session, or "
            "register the series' own reference to this image afterwards."
        )
    return Image(image.data, image.grid, image.name)


def _can_align(reference: Grid, series: Grid) -> bool:
    return reference.ndim == series.ndim and reference.overlaps(series) and series.overlaps(reference)


def read_mask(mask: ImageLike, reference: Image) -> Image:
    """Return `mask` as 0 and 1 on the grid of `reference`, by the rules of `register`."""
    # The registration pipeline takes long to import, and linear motion correction needs nothing else of it.
    from voxwarp.registration.config import RegistrationConfig
    from voxwarp.registration.inputs import InputImage

    sources = {"fixed": reference, "fixed_mask": mask}
    region = InputImage.read("fixed", sources, RegistrationConfig(model=None), cpu).regions["mask"]
    if not region.data.any():
        raise InputError(f"{region.name}: has no voxel above 0 on the reference. Give a mask in the reference's space.")
    return region


def compute_foreground_mask(image: Image) -> Image:
    """Return the mask of the voxels that differ clearly from the background. Raise `InputError` if `image` is blank."""
    array = cpu.to_device(image.array)
    if (padding := find_padding_value(sample_intensities(array))) is not None:
        array = np.where(array == padding, np.float32(np.nan), array)
    low, high = compute_intensity_range(array, sample_intensities(array), not np.isfinite(array).all(), image.name)
    mask = np.isfinite(array) & ((array - low) / (high - low) > _FOREGROUND_FRACTION)
    return Image.from_array(mask.view(np.uint8), image.grid, "its foreground")
