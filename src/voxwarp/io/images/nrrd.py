"""NRRD images, as specified at teem.sourceforge.net/nrrd/format.html."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip_threaded
from numpy.typing import NDArray

from voxwarp.errors import InputError
from voxwarp.geometry.image import HeaderInfo
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.images import raw_data
from voxwarp.io.images.conversion import ReadOptions, build_grid, from_lps_axes, get_mm_per_unit, to_lps_axes
from voxwarp.io.images.raw_data import Encoding, RawData, format_numbers
from voxwarp.io.images.stored import COLOR_CHANNEL_COUNTS, Components, StoredImage, VolumeLayout, VolumeStream
from voxwarp.kernels.backend import FloatArray

SUFFIXES = (".nrrd", ".nhdr")
SIGNATURE = b"NRRD000"

_TYPE_NAMES = {  # The first is the one that is written.
    "i1": ("int8", "int8_t", "signed char"),
    "u1": ("uint8", "uint8_t", "uchar", "unsigned char"),
    "i2": ("int16", "int16_t", "short", "short int", "signed short", "signed short int"),
    "u2": ("uint16", "uint16_t", "ushort", "unsigned short", "unsigned short int"),
    "i4": ("int32", "int32_t", "int", "signed int"),
    "u4": ("uint32", "uint32_t", "uint", "unsigned int"),
    "i8": ("int64", "int64_t", "longlong", "long long", "long long int", "signed long long", "signed long long int"),
    "u8": ("uint64", "uint64_t", "ulonglong", "unsigned long long", "unsigned long long int"),
    "f4": ("float",),
    "f8": ("double",),
}
_DTYPES = {name: np.dtype(code) for code, names in _TYPE_NAMES.items() for name in names}
_ENCODINGS: dict[str, Encoding] = {
    "raw": "raw",
    "hex": "hex",
    "txt": "text",
    "text": "text",
    "ascii": "text",
    "gz": "deflate",
    "gzip": "deflate",
    "bz2": "bzip2",
    "bzip2": "bzip2",
}
# The signs that convert coordinates to LPS. As in ITK, any other space is taken as LPS.
_LPS_SIGNS = {
    **dict.fromkeys(("ras", "rast", "right-anterior-superior", "right-anterior-superior-time"), (-1, -1, 1)),
    **dict.fromkeys(("las", "last", "left-anterior-superior", "left-anterior-superior-time"), (1, -1, 1)),
}
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_COLOR_KINDS = ("rgb-color", "rgba-color", "3-color", "4-color")
_VECTOR_KINDS = ("vector", "covariant-vector", "normal", "2-vector", "3-vector", "3-gradient", "3-normal")
_TENSOR_ELEMENTS = {  # The index on the file's axis of each element of the 3×3 matrix
    "3d-symmetric-matrix": [0, 1, 2, 1, 3, 4, 2, 4, 5],
    "3d-masked-symmetric-matrix": [1, 2, 3, 2, 4, 5, 3, 5, 6],
    "3d-matrix": [0, 1, 2, 3, 4, 5, 6, 7, 8],
    "3d-masked-matrix": [1, 2, 3, 4, 5, 6, 7, 8, 9],
}
_TIME_UNITS = {"s": "sec", "sec": "sec", "ms": "msec", "msec": "msec", "us": "usec", "usec": "usec"}
_SEGMENTATION_KEY = b"\nSegment0_ID:="  # Of 3D Slicer's .seg.nrrd files
_MAX_DIRECTION_COSINE = 1.01
_COMPRESSION_LEVEL = 1


@dataclass(frozen=True)
class _Header:
    """The fields of a header, by their names in lower case and without spaces."""

    fields: dict[str, str]
    later_lines: list[str]  # Those after the data file field
    byte_count: int
    is_segmentation: bool

    @classmethod
    def read(cls, path: Path) -> "_Header":
        with path.open("rb") as file:
            content = file.read(raw_data.MAX_HEADER_BYTES)
        if not content.startswith(SIGNATURE):
            raise ValueError("it does not start with NRRD")
        if blank_line := re.search(rb"\n\r?\n", content):
            content = content[: blank_line.end()]
        fields = {}
        lines = iter(os.fsdecode(content).split("\n"))
        for line in lines:
            if field := re.match(r"([A-Za-z ]+):(?!=)(.*)", line):
                fields[field[1].replace(" ", "").lower()] = field[2].strip()
                if fields.get("datafile", "").startswith("LIST"):
                    break
        for name in ("type", "dimension", "sizes", "encoding"):
            if name not in fields:
                raise ValueError(f"its header has no {name}")
        return cls(fields, list(lines), len(content), _SEGMENTATION_KEY in content)

    def get_axis_values(self, name: str, default: str = "") -> list[str]:
        """Return one value for each axis: a word, a quoted string without its quotes, or a vector."""
        axis_count = len(self.fields["sizes"].split())
        values = _split_values(self.fields[name]) if name in self.fields else [default] * axis_count
        if not len(values) == axis_count == int(self.fields["dimension"]):
            raise ValueError(f"its field {name} does not have a value for each axis")
        return values

    @property
    def has_space(self) -> bool:
        return "space" in self.fields or "spacedimension" in self.fields

    @property
    def lps_signs(self) -> FloatArray:
        return np.array(_LPS_SIGNS.get(self.fields.get("space", "").lower(), (1, 1, 1)), float)


def _split_values(text: str) -> list[str]:
    return [value.strip('"') for value in re.findall(r'\([^()]*\)|"[^"]*"|\S+', text)]


def _parse_vector(text: str) -> FloatArray:
    """Return the first three coordinates of a vector such as `(1,0,0)`, padded with zeros."""
    return np.array([*map(float, text.strip("()").split(",")), 0, 0][:3])


def open_image(path: Path, options: ReadOptions) -> StoredImage:
    """Open a NRRD image. One whose header has no `space` field has no orientation."""
    with translate_parse_errors(path, "a NRRD image"), np.errstate(all="ignore"):
        header = _Header.read(path)
        data = _locate_data(path, header)
        axes, origin = _read_geometry(header, data.spatial_axes)
        mm_per_unit = _read_units(path, header, data.spatial_axes)
        affine = from_lps_axes(axes * mm_per_unit[:, None], origin * mm_per_unit)
        is_read_by_itk = data.volume_count == 1 and data.encoding != "bzip2"
        has_itk_geometry = bool((mm_per_unit == 1).all()) and "axismaxs" not in header.fields  # ITK ignores both.
        stored = StoredImage(
            name=str(path),
            grid=build_grid(data.volume_shape, affine, str(path)),
            read_arrays=data.read_volumes,
            header_info=HeaderInfo(has_orientation=header.has_space, declares_labels=header.is_segmentation),
            is_itk_compatible=is_read_by_itk and has_itk_geometry,
        )
        return _add_layout(stored, header, data) if data.volume_count > 1 else stored


def _locate_data(path: Path, header: _Header) -> RawData:
    fields = header.fields
    dtype = _DTYPES.get(fields["type"].lower())
    encoding = _ENCODINGS.get(fields["encoding"].lower())
    if dtype is None or encoding is None:
        raise InputError(
            f"{path}: has type {fields['type']!r} and encoding {fields['encoding']!r}, of which one is not supported. "
            "Save it with a numeric type, as raw or gzip."
        )
    if dtype.itemsize > 1 and encoding != "text":
        if (byte_order := fields.get("endian", "").lower()) not in ("little", "big"):
            raise ValueError("its header has no valid endian")
        dtype = dtype.newbyteorder("<" if byte_order == "little" else ">")
    if "spacedirections" in fields:
        is_spatial = [value.startswith("(") for value in header.get_axis_values("spacedirections")]
    else:
        is_spatial = [kind.lower() in _SPATIAL_KINDS for kind in header.get_axis_values("kinds", "domain")]
    if sum(is_spatial) < 2:
        raise InputError(f"{path}: has fewer than two spatial axes, so it is not an image. Give a 2-D or 3-D image.")
    is_detached = "datafile" in fields
    return RawData(
        header_path=path,
        paths=raw_data.list_data_files(path, fields["datafile"], header.later_lines) if is_detached else [path],
        shape=tuple(map(int, header.get_axis_values("sizes"))),
        spatial_axes=tuple(np.flatnonzero(is_spatial)[:3].tolist()),
        dtype=dtype,
        encoding=encoding,
        offset=0 if is_detached else header.byte_count,
        skipped_lines=int(fields.get("lineskip", 0)),
        skipped_bytes=int(fields.get("byteskip", 0)),
    )


def _read_geometry(header: _Header, spatial_axes: tuple[int, ...]) -> tuple[FloatArray, FloatArray]:
    """Return the (3, axis) voxel steps and the origin, in LPS and in the header's units."""
    origin = np.nan_to_num(_parse_vector(header.fields.get("spaceorigin", "0").replace("none", "0")))
    if "spacedirections" in header.fields:
        directions = header.get_axis_values("spacedirections")
        axes = np.transpose([_parse_vector(directions[axis]) for axis in spatial_axes])
        return axes * header.lps_signs[:, None], origin * header.lps_signs
    sizes, spacing, minimum, maximum = (
        np.array(header.get_axis_values(name, "nan"), float)[list(spatial_axes)]
        for name in ("sizes", "spacings", "axismins", "axismaxs")
    )
    centerings = header.get_axis_values("centerings" if "centerings" in header.fields else "centers")
    is_cell_centered = np.array([centerings[axis] != "node" for axis in spatial_axes])
    spacing = np.where(np.isnan(spacing), (maximum - minimum) / np.maximum(sizes - 1 + is_cell_centered, 1), spacing)
    spacing = np.nan_to_num(spacing, nan=1)
    origin = origin * header.lps_signs
    origin[: len(spacing)] += np.nan_to_num(minimum + is_cell_centered * spacing / 2)
    return np.eye(3, len(spacing)) * spacing, origin


def _read_units(path: Path, header: _Header, spatial_axes: tuple[int, ...]) -> FloatArray:
    """Return the length in mm of the unit of each of the three coordinates."""
    if "spaceunits" in header.fields:
        units = _split_values(header.fields["spaceunits"])
    else:
        units = [header.get_axis_values("units")[axis] for axis in spatial_axes]
    return np.array([get_mm_per_unit(unit, str(path)) for unit in [*units, "", "", ""][:3]])


def _add_layout(stored: StoredImage, header: _Header, data: RawData) -> StoredImage:
    """Return `stored` with the meaning of its volumes. Vectors and tensors are converted to LPS."""
    volume_axes = [axis for axis, size in enumerate(data.shape) if axis not in data.spatial_axes and size > 1]
    kind = header.get_axis_values("kinds")[volume_axes[0]].lower() if len(volume_axes) == 1 else "list"
    count = data.volume_count
    components: Components = "volumes"
    matrix = None  # From the file's components to voxwarp's
    if count in COLOR_CHANNEL_COUNTS and (kind in _COLOR_KINDS or (kind == "vector" and data.dtype == np.uint8)):
        components = "colors"  # SimpleITK writes colours with the kind `vector`.
    elif kind in _VECTOR_KINDS and max(stored.grid.ndim, 2) <= count <= 3:
        components = "lps_vector"
        matrix = _read_measurement_frame(header)[:count, :count]
    elif kind in _TENSOR_ELEMENTS:
        components = "lps_tensor"
        elements = _TENSOR_ELEMENTS[kind]
        if count != max(elements) + 1:
            raise ValueError(f"its axis of kind {kind} has {count} values")
        frame = _read_measurement_frame(header)
        upper_triangle = np.ravel_multi_index(np.triu_indices(3), (3, 3))
        matrix = (np.kron(frame, frame) @ np.eye(count)[elements])[upper_triangle]
    if matrix is not None and not np.array_equal(matrix, np.eye(count)):
        stored = replace(stored, read_arrays=partial(_read_converted_components, data, matrix))
        count = len(matrix)
    layout = VolumeLayout(shape=(count,), components=components, is_interleaved=data.is_interleaved)
    return replace(stored, layout=_add_timing(layout, header, volume_axes[0]))


def _read_measurement_frame(header: _Header) -> FloatArray:
    """Return the 3×3 matrix from the components of the file's vectors to LPS."""
    frame = np.eye(3)
    for index, vector in enumerate(_split_values(header.fields.get("measurementframe", ""))[:3]):
        frame[:, index] = _parse_vector(vector)
    if not (np.abs(frame) <= _MAX_DIRECTION_COSINE).all():
        raise ValueError("its measurement frame does not consist of unit vectors")
    return header.lps_signs[:, None] * frame


def _read_converted_components(data: RawData, matrix: FloatArray, indices: range) -> Iterator[NDArray[Any]]:
    components = np.array([volume.T for volume in data.read_volumes(range(data.volume_count))])
    for weights in matrix[indices].astype(np.promote_types(data.dtype, np.float32)):
        is_used = weights != 0  # A missing value in another component must not spread.
        yield np.tensordot(weights[is_used], components[is_used], 1).T


def _add_timing(layout: VolumeLayout, header: _Header, axis: int) -> VolumeLayout:
    direction = header.get_axis_values("spacedirections")[axis]
    if direction.startswith("("):  # ITK writes a 4-D image in a 4-D space.
        time_step = float(direction.strip("()").split(",")[-1])
    else:
        time_step = float(header.get_axis_values("spacings", "nan")[axis])
    time_unit = _TIME_UNITS.get(header.get_axis_values("units")[axis], "unknown")
    return replace(layout, time_step=time_step, time_unit=time_unit) if time_step > 0 else layout


def write_file(volumes: VolumeStream, path: Path) -> None:
    """Write a gzip-encoded NRRD file in LPS mm. A series has a `list` axis."""
    layout = volumes.layout
    is_interleaved = layout.is_interleaved or layout.components != "volumes"
    with path.open("wb") as file:
        file.write(_format_header(volumes, is_interleaved).encode())
        with igzip_threaded.open(file, "wb", _COMPRESSION_LEVEL, threads=0) as stream:
            arrays = [volumes.interleave_arrays()] if is_interleaved else volumes.iterate_arrays()
            raw_data.write_arrays(stream, arrays, volumes.dtype.newbyteorder("<"))


def _format_header(volumes: VolumeStream, is_interleaved: bool) -> str:
    layout = volumes.layout
    axes, origin = to_lps_axes(volumes.grid)
    ndim = len(origin)
    axis_fields = {
        "sizes": list(map(str, volumes.grid.shape[:ndim])),
        "space directions": [f"({format_numbers(axis, ',')})" for axis in axes.T],
        "kinds": ["domain"] * ndim,
    }
    if layout.volume_count > 1:
        color_kind = "RGB-color" if layout.volume_count == 3 else "RGBA-color"
        kinds = {"volumes": "list", "colors": color_kind, "lps_tensor": "3D-symmetric-matrix"}
        volume_axis = [str(layout.volume_count), "none", kinds.get(layout.components, "vector")]
        if layout.components == "volumes":
            axis_fields |= {"spacings": ["nan"] * ndim, "units": ['""'] * ndim}
            volume_axis += [format_numbers(layout.time_step), f'"{layout.time_unit.replace("unknown", "")}"']
        for values, value in zip(axis_fields.values(), volume_axis, strict=True):
            values.insert(0 if is_interleaved else ndim, value)
    lines = [
        "NRRD0004",
        f"type: {_TYPE_NAMES[volumes.dtype.str[1:]][0]}",
        f"dimension: {len(axis_fields['sizes'])}",
        "space: left-posterior-superior" if ndim == 3 else "space dimension: 2",
        *(f"{name}: {' '.join(values)}" for name, values in axis_fields.items()),
        "endian: little",
        "encoding: gzip",
        "space units:" + ' "mm"' * ndim,
        f"space origin: ({format_numbers(origin, ',')})",
    ]
    return "\n".join(lines) + "\n\n"
