"""TIFF images and stacks, through tifffile, with the spacing of OME, ImageJ or the resolution tags.

A parameter `series` is tifffile's `TiffPageSeries`, and `page` its first page.
"""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxwarp.arguments import format_value
from voxwarp.errors import InputError
from voxwarp.geometry.image import HeaderInfo
from voxwarp.io.files import capture_log_records, translate_parse_errors
from voxwarp.io.images import raster
from voxwarp.io.images.conversion import ReadOptions, get_mm_per_unit
from voxwarp.io.images.stored import StoredImage, VolumeLayout, VolumeStream
from voxwarp.io.limits import MAX_UNVERIFIED_BYTES, require_enough_data, require_within_limit

SUFFIXES = (".tif", ".tiff")
SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_SLICE_AXES = "ZIQ"  # tifffile's codes for depth, for a sequence of pages, and for an axis without a name
_MM_PER_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0, 5: 0.001}  # By the value of the ResolutionUnit tag
_SCREEN_DPI = (1, 72, 96, 144)  # Programs write these when they know no resolution.
_SCREEN_DPI_TOLERANCE = 0.002  # Relative. They are rounded when stored per centimetre.
_BYTE_STREAM_COMPRESSIONS = ("NONE", "LZW", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "LZMA", "ZSTD")
_COLOR_SAMPLE_COUNTS = {"RGB": 3, "YCBCR": 3, "SEPARATED": 4}  # By photometric interpretation
_GREY_PHOTOMETRICS = ("MINISBLACK", "MINISWHITE", "PALETTE", "MASK")


@contextmanager
def _open_series(path: Path) -> Iterator[Any]:
    """Yield the only full-resolution image of a file. tifffile logs and skips what is corrupt, which is raised here."""
    import tifffile

    with (
        translate_parse_errors(path, "a TIFF image"),
        capture_log_records(tifffile.logger()) as records,
        tifffile.TiffFile(path) as file,
    ):
        yield _select_series(path, list(file.series))
        if errors := [record for record in records if record.levelno >= logging.ERROR]:
            raise ValueError(errors[0].getMessage())


def _select_series(path: Path, all_series: list[Any]) -> Any:
    """Return the image with the largest pages. Smaller ones are thumbnails, labels or levels of a pyramid."""
    if not all_series:
        raise ValueError("it has no pages")
    areas = [series.keyframe.imagewidth * series.keyframe.imagelength for series in all_series]
    largest = [series for series, area in zip(all_series, areas, strict=True) if area == max(areas)]
    largest = [series for series in largest if not series.keyframe.is_mask] or largest
    if len(largest) == 1:
        return largest[0]
    import tifffile

    pages = [series.keyframe for series in largest]
    is_page_per_series = all(
        series.shape == pages[0].shape and series.keyframe.hash == pages[0].hash for series in largest
    )
    if largest[0].kind == "ome" or not is_page_per_series:
        raise InputError(f"{path}: holds {len(largest)} separate images, but one is needed. Save one as its own file.")
    # A stack that was appended page by page
    return tifffile.TiffPageSeries(pages, (len(pages), *pages[0].shape), pages[0].dtype, "I" + pages[0].axes)


@dataclass(frozen=True)
class _TiffImage:
    """The interpretation of the axes and samples of a series."""

    path: Path
    shape: tuple[int, ...]
    axis_groups: tuple[list[int], ...]  # The series' axes that index rows, columns, planes, volumes and colour samples
    photometric: str
    orientation: object

    @classmethod
    def from_series(cls, path: Path, series: Any) -> "_TiffImage":
        page = series.keyframe
        photometric = getattr(page.photometric, "name", format_value(page.photometric))
        is_color = page.samplesperpixel >= _COLOR_SAMPLE_COUNTS.get(photometric, math.inf)
        is_supported = is_color or photometric in _GREY_PHOTOMETRICS
        if photometric == "YCBCR":  # Only the JPEG decoder converts it to RGB.
            is_supported &= "JPEG" in getattr(page.compression, "name", "")
        if series.dtype.kind not in "biuf" or not is_supported:
            raise InputError(
                f"{path}: has {series.dtype} samples in the colour space {photometric}, which is not supported. "
                "Save it as greyscale or RGB."
            )
        if not isinstance(page.bitspersample, int):
            raise InputError(f"{path}: its samples differ in size, which is not supported. Save it with 8 or 16 bits.")
        codes = series.axes
        has_alpha = page.samplesperpixel == 2 and any(page.extrasamples)
        sample_axes = [codes.rindex("S")] if is_color or has_alpha else []
        slice_axes = [codes.rindex(code) for code in _SLICE_AXES if code in codes][:1]
        named_axes = [codes.rindex("Y"), codes.rindex("X"), *slice_axes, *sample_axes]
        volume_axes = [axis for axis in range(len(codes)) if axis not in named_axes]
        groups = (named_axes[:1], named_axes[1:2], slice_axes, volume_axes, sample_axes)
        return cls(path, series.shape, groups, photometric, page.tags.valueof(raster.ORIENTATION_TAG))

    @property
    def sizes(self) -> list[int]:
        """The counts of rows, columns, planes, volumes and colour samples."""
        return [math.prod(self.shape[axis] for axis in group) for group in self.axis_groups]

    @property
    def is_color(self) -> bool:
        return self.photometric in _COLOR_SAMPLE_COUNTS

    def read_pixels(self) -> NDArray[Any]:
        """Return the upright (row, column, plane, volume) grey values, or RGB colours along a fifth axis."""
        with _open_series(self.path) as series:
            _require_complete_data(self.path, series)
            page = series.keyframe
            samples = series.asarray(maxworkers=1).reshape(self.shape)
            samples = samples.transpose([axis for group in self.axis_groups for axis in group]).reshape(self.sizes)
            return raster.orient_pixels(self._convert_samples(samples, page), self.orientation)

    def _convert_samples(self, samples: NDArray[Any], page: Any) -> NDArray[Any]:
        if samples.dtype == bool:
            samples = samples * np.uint8(1 if self.photometric == "PALETTE" else 255)
        maximum = 1 if samples.dtype.kind == "f" else 255 if page.bitspersample == 1 else 2**page.bitspersample - 1
        if self.photometric == "SEPARATED":  # CMYK
            colors = (maximum - samples[..., :3]) * (1 - samples[..., 3:4] / np.float32(maximum))
            return (colors if samples.dtype.kind == "f" else np.rint(colors)).astype(samples.dtype)
        if self.is_color:
            alpha_type = int(page.extrasamples[0]) if page.extrasamples else 0  # 1 is premultiplied, and 0 is no alpha.
            return raster.composite_on_white(samples, alpha_type == 1) if alpha_type else samples[..., :3]
        is_inverted = self.photometric == "MINISWHITE" and samples.dtype.kind == "u"
        return maximum - samples[..., 0] if is_inverted else samples[..., 0]

    def read_volumes(self, indices: range) -> Iterator[NDArray[Any]]:
        """Yield (X, Y, Z) grey values, or (X, Y, Z, 3) colours."""
        pixels = self.read_pixels().swapaxes(0, 1)
        return (np.asfortranarray(pixels[:, :, :, index]) for index in indices)


def open_image(path: Path, options: ReadOptions) -> StoredImage:
    """Open a TIFF image. Its planes form a volume, and its time points and channels a series."""
    with _open_series(path) as series:
        image = _TiffImage.from_series(path, series)
        row_count, column_count, plane_count, volume_count, sample_count = image.sizes
        require_within_limit((column_count, row_count, plane_count, volume_count * sample_count), str(path))
        shape = (column_count, row_count, plane_count)[: 3 if plane_count > 1 else 2]
        grid = raster.build_raster_grid(shape, image.orientation, _read_spacing(path, series), str(path), options)
        palette = _read_palette(series.keyframe) if image.photometric == "PALETTE" else None
    if plane_count == volume_count == 1:
        return raster.open_picture(str(path), grid, lambda: image.read_pixels()[:, :, 0, 0], options, palette)
    stored = StoredImage(
        name=str(path),
        grid=grid,
        read_arrays=image.read_volumes,
        layout=VolumeLayout(shape=(volume_count,)),
        header_info=HeaderInfo(
            has_orientation=plane_count == 1, is_raster=True, palette=None if palette is None else palette.tobytes()
        ),
    )
    return stored.split_colors() if image.is_color else stored


def _read_palette(page: Any) -> NDArray[np.uint8]:
    """Return the (n, 3) colours of the palette. Some programs store them with 8 bits, against the specification."""
    colors = np.reshape(page.colormap, (3, -1)).T
    return np.ascontiguousarray(colors >> 8 if colors.max() > 255 else colors, np.uint8)


def _read_spacing(path: Path, series: Any) -> list[float | None]:
    """Return the spacing in mm of columns, rows and planes, or None for each that the file does not state."""
    page = series.keyframe
    file = page.parent
    lengths = [_get_pixel_length(page, name) for name in ("XResolution", "YResolution")]
    imagej = file.imagej_metadata or {}
    if "unit" in imagej:
        units = [str(imagej.get(key, imagej["unit"])) for key in ("unit", "yunit", "zunit")]
        spacing = [
            length * get_mm_per_unit(unit, str(path))
            for length, unit in zip([*lengths, abs(float(imagej.get("spacing", 1)))], units, strict=True)
        ]
        may_be_screen_default = units[0] == "inch"  # ImageJ keeps the resolution of a file that it has opened.
    else:
        mm_per_unit = _MM_PER_RESOLUTION_UNIT.get(page.resolutionunit, 0)
        spacing = [length * mm_per_unit for length in lengths] + [0]
        may_be_screen_default = True
    if may_be_screen_default and np.isclose(spacing[0] * np.array(_SCREEN_DPI), 25.4, _SCREEN_DPI_TOLERANCE).any():
        spacing = [0, 0, 0]
    if series.kind == "ome":
        attributes = _read_ome_attributes(file, series)
        for index, key in enumerate(("PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ")):
            if key in attributes:
                spacing[index] = float(attributes[key]) * get_mm_per_unit(attributes.get(f"{key}Unit", "µm"), str(path))
    return [length if 0 < length < math.inf else None for length in spacing]


def _get_pixel_length(page: Any, tag_name: str) -> float:
    """Return the reciprocal of a resolution tag, or 0 if it is absent."""
    pixel_count, length = page.tags.valueof(tag_name, (0, 0))[:2]
    return length / pixel_count if pixel_count else 0


def _read_ome_attributes(file: Any, series: Any) -> dict[str, str]:
    """Return the attributes of the `Pixels` element of `series`."""
    from xml.etree import ElementTree

    elements = ElementTree.fromstring(file.ome_metadata).iterfind("{*}Image/{*}Pixels")
    return next((item.attrib for item in elements if item.get("SizeX") == str(series.keyframe.imagewidth)), {})


def _require_complete_data(path: Path, series: Any) -> None:
    """Raise `InputError` unless the file can hold the pixels that it declares, or if no codec decodes them."""
    import tifffile

    page = series.keyframe
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", format_value(page.compression))
        raise InputError(f"{path}: its compression, {name}, is not supported. Save it with LZW, Deflate or none.")
    file_bytes = path.stat().st_size
    if series.dataoffset is not None:  # The planes are contiguous and not compressed.
        require_enough_data(series.dataoffset + series.nbytes, file_bytes, path)
        return
    segment_count = math.prod(page.chunked)
    if len(series) * page.size < series.size or any(item is None for item in series):
        raise InputError(f"{path}: declares planes that are missing. Keep the files of a data set together.")
    for item in series:
        if min(len(item.dataoffsets), len(item.databytecounts)) < segment_count:
            raise ValueError(f"a page has fewer than the {segment_count} strips or tiles that its size requires")
        data_end = max(map(sum, zip(item.dataoffsets, item.databytecounts, strict=True)))
        require_enough_data(data_end, item.parent.filehandle.size, path)
    segment_bytes = math.prod(page.chunks) * page.bitspersample // 8
    is_byte_stream = page.compression.name in _BYTE_STREAM_COMPRESSIONS
    if max(series.nbytes, segment_bytes) > MAX_UNVERIFIED_BYTES and is_byte_stream:
        index = next((index for index, size in enumerate(page.databytecounts) if size), 0)  # Tiles may be sparse.
        page.parent.filehandle.seek(page.dataoffsets[index])
        segment = tifffile.TIFF.DECOMPRESSORS[page.compression](page.parent.filehandle.read(page.databytecounts[index]))
        require_enough_data(segment_bytes, len(segment), path)


def write_file(volumes: VolumeStream, path: Path) -> None:
    """Write a TIFF image with its spacing: OME-TIFF for a stack or a series. TIFF holds no origin or orientation."""
    import tifffile

    grid = volumes.grid
    layout = volumes.layout
    is_series = layout.components == "volumes" and layout.volume_count > 1
    if is_series:
        pixels = np.stack(list(volumes.iterate_arrays()))
    elif grid.shape[2] == 1:
        pixels = raster.collect_pixels(volumes)
    else:
        pixels = volumes.interleave_arrays() if layout.components == "colors" else volumes.first_volume.array[0]
    if pixels.dtype.kind != "f" and pixels.itemsize == 8 and np.array_equal(pixels, narrowed := pixels.astype("i4")):
        pixels = narrowed  # Few programs read 64-bit integers.
    axes = "TZYX" if is_series else "ZYX" if grid.shape[2] > 1 else "YX"
    is_color = pixels.ndim > len(axes)
    options: dict[str, Any] = {"photometric": "rgb" if is_color else "minisblack", "metadata": None, "ome": False}
    if (palette := raster.build_output_palette(volumes.first_volume)) is not None:
        options |= {"photometric": "palette", "colormap": palette.T * np.uint16(257)}
    if not np.allclose(grid.spacing[:2], 1):
        options |= {"resolution": tuple(10 / grid.spacing[:2]), "resolutionunit": "CENTIMETER"}
    if axes != "YX":
        if pixels.dtype.kind != "f" and pixels.itemsize == 8:
            raise InputError(f"{path.name}: OME-TIFF cannot hold integers beyond 32 bits. Write .nii.gz.")
        sizes_um = {f"PhysicalSize{name}": 1000 * size for name, size in zip("XYZ", grid.spacing.tolist(), strict=True)}
        options |= {"ome": True, "metadata": {"axes": axes + "S" * is_color, **sizes_um}}
    tifffile.imwrite(path, pixels, **options)
