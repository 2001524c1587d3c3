"""What the field formats have in common: vector images, and the coordinates in which their values are measured."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.grid import MAX_COORDINATE_MM, Grid
from voxwarp.geometry.partial_field import PartialField
from voxwarp.geometry.transform import Dense
from voxwarp.io.images import nifti, nifti_header
from voxwarp.io.limits import require_within_limit
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import FloatArray, SamplingMap

DISPLACEMENT_INTENT = 1006  # NIFTI_INTENT_DISPVECT
VECTOR_INTENT = 1007  # NIFTI_INTENT_VECTOR

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class FieldEncoding:
    """The values that a format stores for a transform T: `to_moving @ T(x) - to_fixed @ x`.

    Attributes:
        to_moving: The 4×4 matrix from RAS mm to the format's coordinates of the moving image.
        to_fixed: The same for the fixed image if the format stores displacements, and 0 if it stores positions.
    """

    to_moving: FloatArray
    to_fixed: FloatArray = field(default_factory=lambda: np.zeros((4, 4)))

    def encode_field(self, transform: Dense) -> FloatArray:
        """Return the (3, Z, Y, X) values to store for `transform`."""
        values = cpu.empty(transform.vectors.shape)
        cpu.compute_positions(transform.vectors, self._build_encoding_map(transform.grid), 0, values)
        return values

    def decode_field(self, values: FloatArray, grid: Grid, path: Path) -> Dense:
        """Return the transform of the (3, Z, Y, X) stored `values` on `grid`, which are overwritten."""
        encoding_map = self._build_encoding_map(grid)
        to_ras = np.linalg.inv(encoding_map.vectors)
        cpu.compute_positions(values, SamplingMap(-to_ras @ encoding_map.points, to_ras), 0, values)
        return build_field(values, grid, path)

    def _build_encoding_map(self, grid: Grid) -> SamplingMap:
        return SamplingMap(((self.to_moving - self.to_fixed) @ grid.array_affine)[:3], self.to_moving[:3, :3])


RAS_POSITIONS = FieldEncoding(np.eye(4))
RAS_DISPLACEMENTS = FieldEncoding(np.eye(4), np.eye(4))


def build_field(vectors: FloatArray, grid: Grid, path: Path) -> Dense:
    """Return the transform of (3, Z, Y, X) displacements in RAS mm, which may be modified.

    A voxel has no match if its vector is NaN, as in SPM, or as large as a float can be, as in ANTs.
    """
    if vectors.min() > -MAX_COORDINATE_MM and vectors.max() < MAX_COORDINATE_MM:
        return Dense.from_vectors(grid, vectors, str(path))
    unmatched_mask = ~(np.abs(vectors) < MAX_COORDINATE_MM).all(0)
    if unmatched_mask.all():
        raise InputError(f"{path}: is corrupt, or matches no voxel: it has no finite vector. Export it again.")
    logger.info("%s: %.3g%% of its voxels are marked as having no match.", path, 100 * unmatched_mask.mean())
    return PartialField.from_mask(grid, vectors, unmatched_mask)


def get_header_text(file: Any, key: str) -> str:
    """Return a text field of the header of the nibabel image `file`, such as `intent_name`."""
    return file.header[key].item().partition(b"\0")[0].decode("latin-1").strip()


def count_components(file: Any) -> int:
    """Return C for a nibabel image of shape (X, Y, Z, C) or (X, Y, Z, 1, C), and 0 for any other shape."""
    return int(file.shape[-1]) if file.ndim == 4 or (file.ndim == 5 and file.shape[3] == 1) else 0


def read_vector_image(file: Any, path: Path) -> tuple[FloatArray, Grid]:
    """Return the (2 or 3, Z, Y, X) values and the grid of the nibabel image `file`. Two components need one slice."""
    component_count = count_components(file)
    if component_count != 3 and (component_count != 2 or file.shape[2] > 1):
        raise InputError(f"{path}: has shape {file.shape}, so it is not a field. Give one with 3 components per voxel.")
    require_within_limit(file.shape, str(path))
    grid = nifti_header.read_grid(file, str(path))
    if not grid.is_regular:
        raise InputError(f"{path}: is corrupt: its voxel-to-world matrix is singular. Export it again.")
    return nifti.read_vectors(file, str(path)).reshape(component_count, *grid.array_shape), grid


def append_zero_component(values: FloatArray) -> FloatArray:
    """Return (2 or 3, Z, Y, X) `values` with three components."""
    return values if len(values) == 3 else np.concatenate([values, np.zeros_like(values[:1])])


def write_vector_image(
    path: Path, values: FloatArray, grid: Grid, has_time_axis: bool, extension: Any = None, **header_fields: Any
) -> None:
    """Write (C, Z, Y, X) `values` as NIfTI, with shape (X, Y, Z, 1, C) if `has_time_axis` and else (X, Y, Z, C)."""
    header = nifti_header.build_header((*grid.shape, *[1] * has_time_axis, len(values)), np.float32, grid)
    for key, value in header_fields.items():
        header[key] = value
    if extension is not None:
        header.extensions.append(extension)
    nifti.write_blocks(path, header, values.reshape(-1, *values.shape[2:]))
