"""FreeSurfer's .lta matrices, which map `src` (moving) to `dst` (fixed)."""

import re
from pathlib import Path

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.transform import Affine
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.transforms.with_grids import TransformWithGrids
from voxwarp.kernels.backend import FloatArray

_LINEAR_VOX_TO_VOX = 0
_LINEAR_RAS_TO_RAS = 1
_DIRECTION_KEYS = ("xras", "yras", "zras")


def read_lta(path: Path) -> TransformWithGrids:
    """Return the transform of an .lta file, and its moving and fixed grids if it stores them."""
    with translate_parse_errors(path, "a FreeSurfer .lta file"):
        header, *volume_blocks = re.split(r"(?:src|dst) volume info", path.read_text("utf-8-sig", "replace"))
        transform_type = _parse_numbers(header, "type")[0]
        transform_count = _parse_numbers(header, "nxforms")[0]
        if transform_type not in (_LINEAR_VOX_TO_VOX, _LINEAR_RAS_TO_RAS) or transform_count != 1:
            raise InputError(
                f"{path}: holds {transform_count:g} transforms of type {transform_type:g}. "
                "Give one, voxel to voxel or RAS to RAS."
            )
        matrix_text = re.split(r"^\s*1 4 4\s*$", header, flags=re.MULTILINE)[1]
        matrix = np.array(matrix_text.split()[:16], float).reshape(4, 4)
        moving, fixed = map(_parse_grid, volume_blocks)
        if transform_type == _LINEAR_VOX_TO_VOX:
            if moving is None or fixed is None:
                raise ValueError("the matrix maps voxels, but the volume info is missing")
            matrix = fixed.affine @ matrix @ np.linalg.inv(moving.affine)
        return TransformWithGrids(Affine(build_affine(matrix[:3, :3], matrix[:3, 3])).inverse, moving, fixed, str(path))


def _parse_numbers(text: str, key: str) -> FloatArray:
    match = re.search(rf"^\s*{key}\s*=([^#\n]*)", text, re.MULTILINE)
    if match is None:
        raise ValueError(f"the field {key} is missing")
    return np.array(match[1].split(), float)


def _parse_grid(volume_block: str) -> Grid | None:
    if not _parse_numbers(volume_block, "valid")[0]:
        return None
    shape = _parse_numbers(volume_block, "volume")
    directions = np.column_stack([_parse_numbers(volume_block, key) for key in _DIRECTION_KEYS])
    axes = directions * _parse_numbers(volume_block, "voxelsize")
    return build_centred_grid(shape, axes, _parse_numbers(volume_block, "cras"))


def build_centred_grid(shape: FloatArray, axes: FloatArray, centre: FloatArray) -> Grid:
    """Return the grid of a volume geometry of FreeSurfer, whose `centre` is the position of the voxel `shape / 2`."""
    grid = Grid(tuple(shape), build_affine(axes, centre - axes @ shape / 2))
    if not grid.is_regular:
        raise ValueError("a volume's geometry is singular")
    return grid


def write_lta(transform: Affine, moving: Grid, fixed: Grid, path: Path) -> None:
    """Write `transform` as a RAS-to-RAS .lta file with the geometry of both grids."""
    lines = [
        f"type      = {_LINEAR_RAS_TO_RAS} # LINEAR_RAS_TO_RAS",
        "nxforms   = 1",
        "mean      = 0.0 0.0 0.0",
        "sigma     = 1.0",
        "1 4 4",
        *map(_format_numbers, transform.inverse.matrix),
        *_format_volume_block("src", moving),
        *_format_volume_block("dst", fixed),
    ]
    path.write_text("\n".join(lines) + "\n")


def _format_numbers(values: FloatArray) -> str:
    return " ".join(f"{value:.15e}" for value in values)


def _format_volume_block(role: str, grid: Grid) -> list[str]:
    return [
        f"{role} volume info",
        "valid = 1  # volume info valid",
        "filename = ",
        f"volume = {' '.join(map(str, grid.shape))}",
        f"voxelsize = {_format_numbers(grid.spacing)}",
        *(f"{key}   = {_format_numbers(axis)}" for key, axis in zip(_DIRECTION_KEYS, grid.directions.T, strict=True)),
        f"cras   = {_format_numbers(grid.to_world(np.array(grid.shape) / 2))}",
    ]
