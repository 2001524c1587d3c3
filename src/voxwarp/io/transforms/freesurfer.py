"""FreeSurfer's warps, in NIfTI or MGZ.

Big-endian tags, in a NIfTI header extension or after the voxels of an MGZ file, hold the geometry of both images and
the meaning of the values. nibabel reads neither these tags nor the MGZ version number of a warp.
"""

import io
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import nibabel as nib
import numpy as np
from isal import igzip

from voxwarp.errors import InputError
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Dense
from voxwarp.io.files import has_suffix, translate_parse_errors
from voxwarp.io.images import nifti
from voxwarp.io.limits import require_enough_data, require_within_limit
from voxwarp.io.transforms import fields
from voxwarp.io.transforms.lta import build_centred_grid
from voxwarp.io.transforms.with_grids import TransformWithGrids
from voxwarp.kernels.backend import FloatArray

_EXTENSION_CODE = 14  # NIFTI_ECODE_FREESURFER
_EXTENSION_HEADER = struct.Struct(">cHB")  # The byte order, the intent and the version
_WARP_INTENTS = (3, 4)  # MGZ_INTENT_WARPMAP and MGZ_INTENT_WARPMAP_INV

# The version and the intent, the shape, the data type, the degrees of freedom, a validity flag and the geometry
_MGH_HEADER = struct.Struct(">i4I2ih15f194x")
_MGH_FLOAT = 3
_MGH_SCAN_PARAMETER_BYTES = 20
_MGH_NAME_BYTES = 512
_MAX_FOOTER_BYTES = 2**20
_CHUNK_BYTES = 2**20

_GEOMETRY_TAG = 10  # TAG_GCAMORPH_GEOM. In MGZ it has no length.
_FORMAT_TAG = 13  # TAG_GCAMORPH_META
_SHEARED_GEOMETRY_TAG = 15  # TAG_GCAMORPH_GEOM_PLUSSHEAR
_END_TAG = -1
_TAGS_WITHOUT_LENGTH = (1, 2, 11, 12, 20, 30)  # Of older files. They follow the tags of a warp, and cannot be skipped.

_ABSOLUTE_VOXELS, _RELATIVE_VOXELS, _ABSOLUTE_RAS, _RELATIVE_RAS = range(4)


@dataclass
class _WarpTags:
    """The content of the tags, with the values that apply where one is absent."""

    value_format: int
    moving: Grid | None = None
    fixed: Grid | None = None


def is_nifti_warp(file: Any) -> bool:
    """Return whether the nibabel image `file` has FreeSurfer's header extension, with the intent of a warp."""
    return int.from_bytes(_get_extension_content(file)[1:3], "big") in _WARP_INTENTS


def _get_extension_content(file: Any) -> bytes:
    return next((extension.content for extension in file.header.extensions if extension.code == _EXTENSION_CODE), b"")


def read_nifti_warp(path: Path) -> TransformWithGrids:
    """Read a warp from NIfTI. Without FreeSurfer's extension, its values are displacements in RAS mm."""
    file = nifti.open_file(path)
    values, grid = fields.read_vector_image(file, path)
    with translate_parse_errors(path, "a FreeSurfer warp"):
        tags = _parse_tags(_get_extension_content(file)[_EXTENSION_HEADER.size :], is_extension=True)
        return _decode_warp(fields.append_zero_component(values), grid, tags, path)


def read_mgh_warp(path: Path, is_ras_field: bool = False) -> TransformWithGrids:
    """Read a warp from MGZ or MGH. With `is_ras_field`, a file without tags holds displacements in RAS mm."""
    is_compressed = has_suffix(path, ".mgz")
    open_stream: Any = igzip.open if is_compressed else open
    with (
        translate_parse_errors(path, "a FreeSurfer warp"),
        open_stream(path, "rb") as stream,
    ):
        version, *shape, component_count, data_type, _, _ = _MGH_HEADER.unpack(header := stream.read(_MGH_HEADER.size))[
            :8
        ]
        if component_count != 3 or data_type != _MGH_FLOAT:
            raise InputError(f"{path}: is an image, not a field of three floating-point frames. Give a transform.")
        if not is_ras_field and version >> 8 not in _WARP_INTENTS:
            raise InputError(
                f"{path}: lacks the header of a FreeSurfer warp, which states its units. "
                f"Write ras:{path} for displacements in RAS mm, as SynthMorph's first release wrote them."
            )
        require_within_limit((*shape, 3), str(path))
        grid = _build_grid(shape, _MGH_HEADER.unpack(header)[8:])
        values = _read_frames(stream, grid, path)
        tags = _parse_tags(stream.read(_MAX_FOOTER_BYTES)[_MGH_SCAN_PARAMETER_BYTES:], is_extension=False)
        return _decode_warp(values, grid, tags, path)


def _read_frames(stream: BinaryIO, grid: Grid, path: Path) -> FloatArray:
    """Read three frames. Memory grows with the data that the file holds, and not with the size that it declares."""
    expected_bytes = 3 * grid.size * np.dtype(">f4").itemsize
    require_enough_data(expected_bytes, path.stat().st_size, path, has_suffix(path, ".mgz"))
    content = bytearray()
    while chunk := stream.read(min(_CHUNK_BYTES, expected_bytes - len(content))):
        content += chunk
    require_enough_data(expected_bytes, len(content), path)
    return np.frombuffer(content, ">f4").astype(np.float32).reshape(3, *grid.array_shape)


def _parse_tags(content: bytes, is_extension: bool) -> _WarpTags:
    tags = _WarpTags(_RELATIVE_RAS)
    stream = io.BytesIO(content)
    while (tag := int.from_bytes(stream.read(4), "big", signed=True)) not in (0, _END_TAG, *_TAGS_WITHOUT_LENGTH):
        length = _unpack(stream, ">Q")[0] if is_extension or tag != _GEOMETRY_TAG else 0
        if tag in (_GEOMETRY_TAG, _SHEARED_GEOMETRY_TAG):
            tags.moving = _parse_geometry(stream, tag == _SHEARED_GEOMETRY_TAG, is_extension)
            tags.fixed = _parse_geometry(stream, tag == _SHEARED_GEOMETRY_TAG, is_extension)
        elif tag == _FORMAT_TAG:
            tags.value_format = _unpack(io.BytesIO(stream.read(length)), ">i")[0]
        else:
            stream.read(length)
    return tags


def _unpack(stream: BinaryIO, layout: str) -> tuple[Any, ...]:
    return struct.unpack(layout, stream.read(struct.calcsize(layout)))


def _parse_geometry(stream: BinaryIO, has_shear: bool, is_extension: bool) -> Grid | None:
    is_valid, *shape = _unpack(stream, ">4i")
    parameters = _unpack(stream, ">18f" if has_shear else ">15f")
    stream.read(_unpack(stream, ">I")[0] if is_extension else _MGH_NAME_BYTES)  # The file name
    return _build_grid(shape, parameters) if is_valid else None


def _build_grid(shape: list[int], parameters: tuple[float, ...]) -> Grid:
    """Return the grid of the voxel size, the direction cosines, the centre and an optional shear in `parameters`."""
    spacing, directions, centre, shear = np.split(np.array(parameters), [3, 12, 15])
    shear_matrix = np.eye(3)
    shear_matrix[np.triu_indices(3, 1)] = shear if len(shear) else 0
    return build_centred_grid(np.array(shape), directions.reshape(3, 3).T * spacing @ shear_matrix, centre)


def _decode_warp(values: FloatArray, grid: Grid, tags: _WarpTags, path: Path) -> TransformWithGrids:
    if tags.fixed and tags.fixed.shape != grid.shape:
        raise InputError(f"{path}: has fewer nodes than its target has voxels. Resample it with mri_warp_convert.")
    if tags.fixed and not tags.fixed.matches(grid):  # Otherwise the header has the space code too.
        grid = tags.fixed
    if tags.value_format in (_ABSOLUTE_RAS, _RELATIVE_RAS):
        encoding = fields.RAS_POSITIONS if tags.value_format == _ABSOLUTE_RAS else fields.RAS_DISPLACEMENTS
    elif tags.value_format in (_ABSOLUTE_VOXELS, _RELATIVE_VOXELS) and tags.moving:
        to_fixed = np.linalg.inv(grid.affine) * (tags.value_format == _RELATIVE_VOXELS)
        encoding = fields.FieldEncoding(np.linalg.inv(tags.moving.affine), to_fixed)
    else:
        raise ValueError("its format code is unknown, or it is in voxels of an unknown source")
    return TransformWithGrids(encoding.decode_field(values, grid, path), tags.moving, grid, str(path))


def write_nifti_warp(transform: Dense, moving: Grid, fixed: Grid, path: Path) -> None:
    """Write `transform` as (X, Y, Z, 1, 3) displacements in RAS mm, with FreeSurfer's header extension."""
    content = _EXTENSION_HEADER.pack(b">", _WARP_INTENTS[0], 1) + _format_tags(moving, fixed, is_extension=True)
    content += _format_tag(_END_TAG, b"*")  # nibabel would strip trailing zeros.
    extension = nib.nifti1.Nifti1Extension(_EXTENSION_CODE, content)
    fields.write_vector_image(path, transform.vectors, fixed, True, extension, intent_code=fields.DISPLACEMENT_INTENT)


def write_mgh_warp(transform: Dense, moving: Grid, fixed: Grid, path: Path) -> None:
    """Write `transform` as three frames of displacements in RAS mm, with FreeSurfer's tags."""
    version = _WARP_INTENTS[0] << 8 | 1
    with igzip.open(path, "wb", 1) if has_suffix(path, ".mgz") else path.open("wb") as stream:
        stream.write(_MGH_HEADER.pack(version, *fixed.shape, 3, _MGH_FLOAT, 1, 1, *_list_parameters(fixed)[:15]))
        for frame in transform.vectors:
            stream.write(frame.astype(">f4").tobytes())
        stream.write(bytes(_MGH_SCAN_PARAMETER_BYTES) + _format_tags(moving, fixed, is_extension=False))


def _format_tags(moving: Grid, fixed: Grid, is_extension: bool) -> bytes:
    empty_name = bytes(4 if is_extension else _MGH_NAME_BYTES)

    def format_geometries(parameter_count: int) -> bytes:
        return b"".join(
            struct.pack(f">4i{parameter_count}f", 1, *grid.shape, *_list_parameters(grid)[:parameter_count])
            + empty_name
            for grid in (moving, fixed)
        )

    return (
        _format_tag(_GEOMETRY_TAG, format_geometries(15), has_length=is_extension)
        + _format_tag(_SHEARED_GEOMETRY_TAG, format_geometries(18))
        + _format_tag(_FORMAT_TAG, struct.pack(">2if", _RELATIVE_RAS, 1, 0))  # A node at each voxel
    )


def _format_tag(tag: int, content: bytes, has_length: bool = True) -> bytes:
    return struct.pack(">i", tag) + struct.pack(">Q", len(content)) * has_length + content


def _list_parameters(grid: Grid) -> list[float]:
    """Return the 18 parameters from which `_build_grid` builds `grid`."""
    orthogonal, triangular = np.linalg.qr(grid.affine[:3, :3])
    diagonal = np.diag(triangular)
    shear = (triangular / diagonal[:, None])[np.triu_indices(3, 1)]
    centre = grid.to_world(np.array(grid.shape) / 2)
    return [*np.abs(diagonal), *(orthogonal * np.sign(diagonal)).T.flat, *centre, *shear]
