"""Diffusion gradient directions in FSL's convention: along the voxel axes, with x negated if they are right-handed."""

from pathlib import Path
from typing import Any

import numpy as np

from voxwarp.arguments import to_real_array
from voxwarp.errors import InputError
from voxwarp.geometry.grid import Grid
from voxwarp.io.files import require_existing_path
from voxwarp.io.images.dispatch import is_path
from voxwarp.io.tables import read_text
from voxwarp.kernels.backend import FloatArray


def read_bvecs(source: Any, volume_count: int) -> FloatArray:
    """Return the (3, N) vectors of a file or an array, which has a row for each axis or for each volume."""
    name = source if is_path(source) else "`bvecs`"
    vectors = _parse_file(require_existing_path(source)) if is_path(source) else to_real_array(name, source)
    if vectors.shape not in ((3, volume_count), (volume_count, 3)):
        raise InputError(
            f"{name}: has shape {vectors.shape}, but the series has {volume_count} volumes. "
            f"Give FSL's b-vectors: 3 rows of {volume_count} numbers."
        )
    if np.isinf(vectors).any():
        raise InputError(f"{name}: has infinite values. Give unit vectors, and zeros for a volume with b = 0.")
    # Some converters write NaN where b = 0.
    return np.nan_to_num(vectors if len(vectors) == 3 else vectors.T).astype(np.float64)


def _parse_file(path: Path) -> FloatArray:
    rows = (line.partition("#")[0].replace(",", " ").split() for line in read_text(path).splitlines())
    try:
        return np.array([list(map(float, row)) for row in rows if row])
    except ValueError as error:
        raise InputError(f"{path}: is not a table of numbers with rows of equal length. Give a .bvec file.") from error


def rotate_bvecs(vectors: FloatArray, rotations: FloatArray, series_grid: Grid, reference_grid: Grid) -> FloatArray:
    """Return the (3, N) `vectors` for the corrected series. The (N, 3, 3) `rotations` lead from the reference."""
    world_vectors = (_compute_axes(series_grid) @ vectors).T
    return np.linalg.solve(_compute_axes(reference_grid), np.matvec(rotations.mT, world_vectors).T)


def _compute_axes(grid: Grid) -> FloatArray:
    """Return the matrix whose columns are the RAS directions of the components of a b-vector."""
    return grid.directions * [-np.sign(np.linalg.det(grid.directions)), 1, 1]


def write_bvecs(vectors: FloatArray, path: Path) -> None:
    """Write (3, N) `vectors` as three rows."""
    np.savetxt(path, vectors.round(8) + 0.0, "%.8g")  # The sum has no negative zeros.
