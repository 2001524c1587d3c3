"""Displacement fields in voxel units, as VoxelMorph and Learn2Reg store them: moved[i] = moving[i + d(i)]."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxwarp.errors import InputError
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Dense
from voxwarp.io.files import has_suffix
from voxwarp.io.images import nifti, nifti_header, npz
from voxwarp.io.images.conversion import ReadOptions
from voxwarp.io.limits import require_within_limit
from voxwarp.io.transforms import fields
from voxwarp.io.transforms.with_grids import TransformWithGrids

_INTENT_NAME = "voxel units"  # It marks our exports, so that they need no prefix.


def is_marked_field(file: Any) -> bool:
    """Return whether `write_field` wrote the nibabel image `file`."""
    return fields.get_header_text(file, "intent_name") == _INTENT_NAME


def read_field(path: Path, moving: Grid | None, fixed: Grid | None) -> TransformWithGrids:
    """Read a field from NIfTI or from an .npz file, with its components on the first or the last axis.

    The fixed grid is the first of these whose shape fits: the header's if we wrote it, `fixed`, and without `fixed`
    the header's or `moving`. Other tools' headers come late because Learn2Reg ignores them.
    """
    if moving is None:
        raise InputError(
            f"{path}: is in voxels of its moving image, which is not known. "
            "Give that image as `source` or, for the inverse, as `reference`."
        )
    grids = [fixed or moving]
    if has_suffix(path, npz.SUFFIXES):
        array = np.stack([volume.data for volume in npz.open_image(path, ReadOptions()).read_volumes()], -1)
    else:
        file = nifti.open_file(path)
        if min(file.shape, default=0) < 1:
            raise InputError(f"{path}: has shape {file.shape}, so it is not a field. Export it again.")
        require_within_limit(file.shape, str(path))
        array = nifti.read_data(file, str(path))
        if is_marked_field(file) or (fixed is None and fields.count_components(file) in (2, 3)):
            grids.insert(0, nifti_header.read_grid(file, str(path)))
    if array.dtype.kind not in "fiu":
        raise InputError(f"{path}: holds values of type {array.dtype}, so it is not a field. Give real numbers.")
    for grid in grids:
        if grid.is_regular and (values := _arrange_components(array.squeeze(), grid)) is not None:
            vectors = fields.append_zero_component(np.array(values.T, np.float32, order="C"))
            transform = _build_encoding(moving, grid).decode_field(vectors, grid, path)
            return TransformWithGrids(transform, moving, grid, str(path))
    raise InputError(
        f"{path}: has shape {array.shape}, which is not that of a field on {grids[-1]}. "
        "Give its fixed image as `reference`."
    )


def _arrange_components(array: NDArray[Any], grid: Grid) -> NDArray[Any] | None:
    """Return `array`, which has no axes of length 1, as (X, Y, Z, C), or None if it is not a field on `grid`."""
    shape = tuple(size for size in grid.shape if size > 1)
    for component_count in (3, 2) if grid.shape[2] == 1 else (3,):
        if array.shape == (*shape, component_count):
            return array.reshape(*grid.shape, component_count)
        if array.shape == (component_count, *shape):
            return np.moveaxis(array, 0, -1).reshape(*grid.shape, component_count)
    if array.shape == (3, *np.divide(grid.shape, 2)):  # Learn2Reg 2020 and 2021, in voxels of the full resolution
        from scipy.ndimage import zoom

        return np.stack([zoom(component.astype(np.float32), 2, order=2) for component in array], -1)
    return None


def write_field(transform: Dense, moving: Grid, fixed: Grid, path: Path, npz_key: str) -> None:
    """Write `transform` as (X, Y, Z, 3) displacements, or with two components if both images are slices."""
    values = _build_encoding(moving, fixed).encode_field(transform)
    is_planar = fixed.shape[2] == moving.shape[2] == 1
    values = values[:2] if is_planar else values
    if not has_suffix(path, npz.SUFFIXES):
        fields.write_vector_image(path, values, fixed, False, intent_name=_INTENT_NAME)
        return
    arrays: dict[str, Any] = {npz_key: values[:, 0].T if is_planar else values.T}
    with path.open("wb") as file:
        np.savez(file, **arrays)


def _build_encoding(moving: Grid, fixed: Grid) -> fields.FieldEncoding:
    return fields.FieldEncoding(np.linalg.inv(moving.affine), np.linalg.inv(fixed.affine))
