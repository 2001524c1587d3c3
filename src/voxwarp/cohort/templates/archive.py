"""The .npz archives of an unfinished template: a transform, a JSON header, and optionally a moved image."""

import json
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np

from voxwarp.cohort.templates.schema import FORMAT_VERSION, TransformHeader, VersionHeader
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Affine, AffineAndField
from voxwarp.io.files import translate_parse_errors, write_atomically
from voxwarp.io.limits import require_known_format
from voxwarp.kernels.backend import FloatArray

Header = TypeVar("Header", bound=msgspec.Struct)

# The stored names of the arrays
_HEADER_KEY = "facts"
_FIELD_KEY = "field"
_MOVED_KEY = "moved"

_MAX_QUANTIZED_VALUE = 32000
_FILE_DESCRIPTION = "an intermediate file of a template"


def write_archive(
    path: Path, transform: AffineAndField, header: msgspec.Struct, moved: FloatArray | None = None
) -> None:
    """Write an archive atomically.

    An iteration stores one for every image, so arrays have 16 bits. That resolves about 0.001 voxels of displacement.
    """
    arrays: dict[str, np.ndarray] = {} if moved is None else {_MOVED_KEY: moved.astype(np.float16)}
    step = None
    if transform.field is not None:
        step = max(float(transform.field.max()), -float(transform.field.min()), 1.0) / _MAX_QUANTIZED_VALUE
        arrays[_FIELD_KEY] = np.rint(transform.field / np.float32(step)).astype(np.int16)
    transform_header = TransformHeader(
        format_version=FORMAT_VERSION,
        grid=transform.grid.to_json(),
        linear_matrix=transform.linear.matrix.tolist(),
        quantization_step=step,
    )
    arrays[_HEADER_KEY] = np.array(json.dumps(msgspec.to_builtins(header) | msgspec.to_builtins(transform_header)))
    with write_atomically(path) as temporary_path:
        np.savez(temporary_path, allow_pickle=False, **arrays)


def read_header(path: Path, header_type: type[Header]) -> Header:
    """Return the keys of the archive's header that `header_type` declares."""
    with translate_parse_errors(path, _FILE_DESCRIPTION):
        content = json.loads(str(_read_array(path, _HEADER_KEY)))
        require_known_format(path, msgspec.convert(content, VersionHeader).format_version, FORMAT_VERSION)
        return msgspec.convert(content, header_type)


def read_transform(path: Path) -> AffineAndField:
    """Return the transform in an archive."""
    header = read_header(path, TransformHeader)
    field = None
    if header.quantization_step is not None:
        field = _read_array(path, _FIELD_KEY) * np.float32(header.quantization_step)
    return AffineAndField(Grid.from_json(header.grid), field, Affine(np.array(header.linear_matrix)))


def read_moved_image(path: Path) -> FloatArray:
    """Return the normalised moved image in an archive, as a (1, Z, Y, X) array with NaN outside its field of view."""
    return _read_array(path, _MOVED_KEY).astype(np.float32)


def _read_array(path: Path, key: str) -> np.ndarray:
    with translate_parse_errors(path, _FILE_DESCRIPTION), np.load(path) as archive:
        return archive[key]
