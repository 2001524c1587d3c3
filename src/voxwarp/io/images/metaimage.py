"""MetaImage files, as ITK's MetaIO library defines them."""

import os
import re
from pathlib import Path

import numpy as np

from voxwarp.errors import InputError
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.images import raw_data
from voxwarp.io.images.conversion import ReadOptions, build_grid, from_lps_axes, get_mm_per_unit, to_lps_axes
from voxwarp.io.images.raw_data import RawData, format_numbers
from voxwarp.io.images.stored import StoredImage, VolumeLayout, VolumeStream, classify_channels
from voxwarp.kernels.backend import FloatArray

SUFFIXES = (".mha", ".mhd")

_TYPE_NAMES = {
    "i1": "MET_CHAR",
    "i2": "MET_SHORT",
    "i4": "MET_INT",
    "i8": "MET_LONG_LONG",
    "f4": "MET_FLOAT",
    "u1": "MET_UCHAR",
    "u2": "MET_USHORT",
    "u4": "MET_UINT",
    "u8": "MET_ULONG_LONG",
    "f8": "MET_DOUBLE",
}
_TYPE_CODES = {name: code for code, name in _TYPE_NAMES.items()} | {"MET_LONG": "i4", "MET_ULONG": "u4"}
_FIELD = re.compile(r"^[ \t]*(\w+)[ \t]*[=:](.*)", re.MULTILINE)


def open_image(path: Path, options: ReadOptions) -> StoredImage:
    """Open a MetaImage file. Its channels, and its axes after the third, index volumes."""
    with translate_parse_errors(path, "a MetaImage file"), np.errstate(all="ignore"):
        fields, data = _read_header(path)
        ndim = int(fields["NDims"])
        spacing = _parse_numbers(fields, ("ElementSpacing", "ElementSize"), np.ones(ndim))
        origin = _parse_numbers(fields, ("Origin", "Offset", "Position"), np.zeros(ndim))
        directions = _parse_numbers(fields, ("TransformMatrix", "Rotation", "Orientation"), np.eye(ndim)).T
        mm_per_unit = get_mm_per_unit(fields.get("DistanceUnits", ""), str(path))
        affine = from_lps_axes((directions * spacing)[:3, :3] * mm_per_unit, origin[:3] * mm_per_unit)
        grid = build_grid(data.volume_shape, affine, str(path))
    has_only_channels = data.volume_count == data.shape[0]
    layout = VolumeLayout(
        shape=(data.volume_count,),
        components=classify_channels(data.volume_count, data.dtype, grid) if has_only_channels else "volumes",
        is_interleaved=data.is_interleaved,
        time_step=float(spacing[3]) if ndim > 3 else 1.0,
    )
    is_itk_compatible = data.volume_count == 1 and mm_per_unit == 1
    return StoredImage(
        name=str(path), grid=grid, read_arrays=data.read_volumes, layout=layout, is_itk_compatible=is_itk_compatible
    )


def _read_header(path: Path) -> tuple[dict[str, str], RawData]:
    """Return the fields of the header, and the data that they describe. Its first axis indexes the channels."""
    with path.open("rb") as file:
        content = file.read(raw_data.MAX_HEADER_BYTES)
    last_line = re.search(rb"^[ \t]*ElementDataFile\b.*\n?", content, re.MULTILINE)
    header_bytes = last_line.end() if last_line else 0
    fields = {name: value.strip() for name, value in _FIELD.findall(os.fsdecode(content[:header_bytes]))}
    for name in ("ElementDataFile", "NDims", "DimSize", "ElementType"):
        if not fields.get(name):
            raise ValueError(f"its header has no {name}")
    ndim = int(fields["NDims"])
    sizes = tuple(map(int, fields["DimSize"].split()[:ndim]))
    if len(sizes) != ndim or ndim > 10:  # MetaIO's limit
        raise ValueError("DimSize does not have NDims values")
    type_code = _TYPE_CODES.get(fields["ElementType"].removesuffix("_ARRAY"))
    if type_code is None or ndim < 2:
        raise InputError(
            f"{path}: is {ndim}-D with elements of type {fields['ElementType']!r}. Give a 2-D or 3-D image of numbers."
        )
    is_big_endian = _is_true(fields.get("BinaryDataByteOrderMSB", fields.get("ElementByteOrderMSB", "False")))
    is_local = fields["ElementDataFile"].upper() == "LOCAL"
    paths = [path]
    if not is_local:
        later_lines = os.fsdecode(content[header_bytes:]).splitlines()
        paths = raw_data.list_data_files(path, fields["ElementDataFile"], later_lines)
    encoding: raw_data.Encoding = "deflate" if _is_true(fields.get("CompressedData", "False")) else "raw"
    if not _is_true(fields.get("BinaryData", "True")):
        encoding = "text"
    if len(paths) == 1 and not paths[0].exists() and (compressed_path := Path(f"{paths[0]}.gz")).exists():
        paths = [compressed_path]  # MetaIO falls back to this name.
        encoding = "deflate"
    data_offset = int(fields.get("HeaderSize", 0))  # With -1, the data ends with its file.
    return fields, RawData(
        header_path=path,
        paths=paths,
        shape=(int(fields.get("ElementNumberOfChannels", 1)), *sizes),
        spatial_axes=(1, 2, 3)[:ndim],
        dtype=np.dtype((">" if is_big_endian else "<") + type_code),
        encoding=encoding,
        offset=data_offset if data_offset > 0 else header_bytes * is_local,
        skipped_bytes=-1 if data_offset == -1 and encoding == "raw" else 0,
    )


def _is_true(value: str) -> bool:
    return value.startswith(("T", "t", "1"))


def _parse_numbers(fields: dict[str, str], synonyms: tuple[str, ...], default: FloatArray) -> FloatArray:
    """Return the first of the fields `synonyms` that exists, in the shape of `default`."""
    name = next((name for name in synonyms if name in fields), None)
    return default if name is None else np.array(fields[name].split()[: default.size], float).reshape(default.shape)


def write_file(volumes: VolumeStream, path: Path) -> None:
    """Write an uncompressed .mha file in LPS mm. A series has a fourth axis, and other components are channels."""
    layout = volumes.layout
    is_interleaved = layout.is_interleaved or layout.components != "volumes"
    has_time_axis = layout.volume_count > 1 and not is_interleaved
    axes, origin = to_lps_axes(volumes.grid, allow_2d=not has_time_axis)
    sizes = volumes.grid.shape[: len(origin)]
    if has_time_axis:
        axes = np.pad(axes, (0, 1))
        axes[3, 3] = layout.time_step if layout.time_step > 0 else 1
        origin = np.append(origin, layout.time_offset)
        sizes = (*sizes, layout.volume_count)
    spacing = np.linalg.norm(axes, axis=0)
    fields = {
        "ObjectType": "Image",
        "NDims": len(sizes),
        "BinaryData": True,
        "BinaryDataByteOrderMSB": False,
        "CompressedData": False,
        "TransformMatrix": format_numbers((axes / spacing).T),
        "Offset": format_numbers(origin),
        "ElementSpacing": format_numbers(spacing),
        "DimSize": " ".join(map(str, sizes)),
        "ElementNumberOfChannels": layout.volume_count if is_interleaved else 1,
        "ElementType": _TYPE_NAMES[volumes.dtype.str[1:]],
        "ElementDataFile": "LOCAL",
    }
    with path.open("wb") as file:
        file.write("".join(f"{name} = {value}\n" for name, value in fields.items()).encode())
        arrays = [volumes.interleave_arrays()] if is_interleaved else volumes.iterate_arrays()
        raw_data.write_arrays(file, arrays, volumes.dtype.newbyteorder("<"))
