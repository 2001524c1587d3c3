"""Reading and writing of images, from files of any format in `formats` and from the objects of other libraries."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, cast

from nibabel.spatialimages import SpatialImage

from voxwarp.arguments import require_flags, require_type
from voxwarp.errors import ArgumentError, collect_warnings, record_warnings
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid, require_regular_grid
from voxwarp.geometry.image import Image, LabelMap
from voxwarp.geometry.labels import to_label_map
from voxwarp.io.files import PathLike, has_suffix, require_existing_path, to_path, write_atomically
from voxwarp.io.images import dicom, metaimage, nifti, nrrd, simpleitk, tensors
from voxwarp.io.images.conversion import (
    ReadOptions,
    SeriesSelector,
    VolumeSelector,
    standardize_image,
    to_pixel_spacing,
    to_series_selector,
    to_volume_selector,
)
from voxwarp.io.images.conversion import make_image as make_image
from voxwarp.io.images.formats import get_image_stem as get_image_stem
from voxwarp.io.images.formats import open_path, select_writer
from voxwarp.io.images.stored import StoredImage, VolumeStream
from voxwarp.io.images.templates import is_template, read_template
from voxwarp.io.limits import require_within_limit
from voxwarp.io.outputs import claim_output_file

# A path; an Image; a nibabel, SimpleITK, ANTsPy, MONAI or TorchIO image; an array or a tensor
ImageLike: TypeAlias = Any


def is_path(source: object) -> bool:
    """Return whether `source` is a string or a path object."""
    return isinstance(source, str | os.PathLike)


def has_header(source: ImageLike) -> bool:
    """Return whether `source` is a path, or an in-memory image that has its own geometry."""
    return is_path(source) or any(hasattr(source, name) for name in ("affine", "GetDirection", "direction"))


def read_image(
    source: ImageLike,
    name: str = "image",
    *,
    volume: VolumeSelector = None,
    spacing: float | None = None,
    series: SeriesSelector = None,
) -> Image:
    """Return the `Image` of a file, a DICOM directory, a template, another library's image, an array or a tensor.

    A template is `"mni152"`, or one of TemplateFlow, such as `"templateflow:MNI152NLin2009cAsym:T2w"`. A colour
    volume gives its luminance.

    Args:
        name: The name in messages of a source that has no path.
        volume: The index of the volume to read from a 4-D image, from 0, or "mean".
        spacing: The pixel size in mm of a raster image or an array. By default, that of a TIFF file, or 1. An array's
            axes are taken as RAS; `make_image` takes any other geometry.
        series: The series to read from a DICOM directory that holds several: its number, description or UID.
    """
    options = ReadOptions(spacing_mm=to_pixel_spacing(spacing), series=to_series_selector(series))
    return _read_source(source, name, to_volume_selector(volume), options)


def read_labels(source: ImageLike, name: str = "labels", *, spacing: float | None = None) -> LabelMap:
    """Return the `LabelMap` of any source that `read_image` takes, or raise `InputError` unless it holds integers.

    A raster image with a palette gives its palette indices, and an .npz file its array `seg`.
    """
    options = ReadOptions(spacing_mm=to_pixel_spacing(spacing), is_label_map=True)
    return to_label_map(_read_source(source, name, None, options))


def read_grid(source: ImageLike | Grid, name: str = "image", *, series: SeriesSelector = None) -> Grid:
    """Return the grid of an image or a series. Of a file, only the header is read."""
    if isinstance(source, Grid):
        require_regular_grid(name, source)
        require_within_limit(source.shape, name)
        return source
    if isinstance(source, Image) or is_template(source):
        return read_image(source, name).grid
    return open_image(source, name, ReadOptions(series=to_series_selector(series))).grid


def _read_source(source: ImageLike, name: str, volume: VolumeSelector, options: ReadOptions) -> Image:
    if isinstance(source, Image):
        return standardize_image(source)
    if is_template(source):
        return read_template(source)
    return open_image(source, name, options).read_image(volume)


def open_image(source: ImageLike, name: str, options: ReadOptions) -> StoredImage:
    """Read the header of a path or of another library's image. Its warnings are also kept in `header_info`."""
    with record_warnings() as warnings:
        if is_path(source):
            path, series = dicom.split_series_selector(to_path(source))
            if series is not None:
                options = replace(options, series=series, requires_series=True)
            stored = open_path(require_existing_path(path), options)
        elif isinstance(source, SpatialImage):
            stored = nifti.convert_image(source, name)
        elif simpleitk.is_itk_image(source):
            stored = simpleitk.convert_image(source, name)
        else:
            stored = tensors.convert_tensor(source, name, options)
    return replace(stored, header_info=replace(stored.header_info, warnings=tuple(warnings)))


def write_image(image: Image, path: PathLike, overwrite: bool = False) -> None:
    """Write `image` atomically, in the format that the suffix of `path` names: NIfTI, MGZ, NRRD, MHA, PNG or TIFF."""
    image = _to_writable_image(image)
    require_flags(overwrite=overwrite)
    write_file = select_writer(to_path(path))
    with claim_output_file(path, overwrite) as output_path, write_atomically(output_path) as temporary_path:
        write_file(VolumeStream(image), temporary_path)


def require_writable_format(path: Path) -> None:
    """Raise `InputError` unless `write_image` supports the suffix of `path`."""
    select_writer(path)


def to_nibabel(image: Image) -> Any:
    """Return `image` as a nibabel NIfTI image: NIfTI-1, or NIfTI-2 if an axis has more than 32,767 voxels."""
    return nifti.build_nibabel_image(VolumeStream(_to_writable_image(image)))


def _to_writable_image(image: object) -> Image:
    """Return `image` with a data type that files can hold, or raise `InputError` unless it is a valid `Image`."""
    if isinstance(image, Transform):
        raise ArgumentError("image: got a transform. Write it with convert(transform, path), as a field or a matrix.")
    require_type("image", image, Image, "an Image, such as result.moved, or what read_image or make_image returns")
    return standardize_image(cast(Image, image))


def is_itk_compatible(source: PathLike, image: Image) -> bool:
    """Return whether ITK reads the file `source` with the voxels and the geometry of `image`."""
    if not has_suffix(source, (*nifti.SINGLE_FILE_SUFFIXES, *nrrd.SUFFIXES, *metaimage.SUFFIXES)):
        return False
    with collect_warnings():  # They were issued when `image` was read.
        return open_image(source, image.name, ReadOptions()).is_itk_compatible
