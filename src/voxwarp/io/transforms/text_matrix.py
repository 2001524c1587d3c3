"""A 4×4 matrix as 16 numbers in a text file, as FLIRT, greedy and NiftyReg write it. It states no convention."""

from pathlib import Path

import numpy as np

from voxwarp.geometry.grid import is_invertible_affine
from voxwarp.io.files import translate_parse_errors
from voxwarp.kernels.backend import FloatArray

_MAX_MATRIX_BYTES = 2000


def is_matrix_file(path: Path) -> bool:
    """Return whether the file `path` holds 16 tokens, and is not an ITK transform."""
    content = read_first_bytes(path)
    return len(content.split()) == 16 and b"Transform" not in content


def read_first_bytes(path: Path, byte_count: int = _MAX_MATRIX_BYTES) -> bytes:
    """Return the start of the transform file `path`, by which its format is recognised, with LF in place of CR."""
    with translate_parse_errors(path, "a transform"), path.open("rb") as file:
        return file.read(byte_count).replace(b"\r", b"\n")


def read_matrix(path: Path) -> FloatArray:
    """Return the matrix in `path`, or raise `InputError` unless it is affine and invertible."""
    with translate_parse_errors(path, "a 4×4 matrix as text"):
        matrix = np.array(list(map(_parse_number, path.read_text("utf-8-sig").split()))).reshape(4, 4)
        if not is_invertible_affine(matrix):
            raise ValueError("it is singular, or its last row is not 0 0 0 1")
    return matrix


def write_matrix(matrix: FloatArray, path: Path) -> None:
    """Write a 4×4 `matrix` as four lines."""
    np.savetxt(path, matrix, "%.10f")


def _parse_number(text: str) -> float:
    """Return a decimal number, or a hexadecimal one, which some versions of FLIRT write."""
    return float.fromhex(text) if "x" in text else float(text)
