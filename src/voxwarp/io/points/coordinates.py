"""What all point formats have in common: the parsed file, coordinate systems, and points without a z coordinate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid
from voxwarp.kernels.backend import FloatArray

CoordinateSystem = Literal["lps", "ras"]

# The factors that convert a point from each system to RAS, and back
AXIS_SIGNS = {"lps": np.array([-1.0, -1.0, 1.0]), "ras": np.ones(3)}

_MAX_OUT_OF_PLANE_COEFFICIENT = 1e-5
_MAX_QUOTED_LENGTH = 40  # Of a cell in a message


@dataclass(frozen=True)
class PointFile:
    """The points of a file, and the function that writes that file again with other coordinates."""

    points: FloatArray  # (n, 3), RAS mm
    description: str  # The format or coordinate system, for messages
    write: Callable[[FloatArray, Path], object]  # Called with (n, 3) points in RAS mm and the output path
    has_z: bool = True  # False if the file has two coordinates for each point
    unset_indices: tuple[int, ...] = ()  # Of the file's points that have no position, and that `points` omits

    def list_all_points(self) -> FloatArray:
        """Return `points` with a row of NaN for each unset point, so that two files can be paired by row."""
        all_points = np.full((len(self.points) + len(self.unset_indices), 3), np.nan)
        all_points[np.delete(np.arange(len(all_points)), self.unset_indices)] = self.points
        return all_points


def parse_coordinate(text: str, path: Path, line: int) -> float:
    """Return the finite number in `text`, which may have a decimal comma or a typographic minus sign."""
    try:
        value = float(text.replace("\N{MINUS SIGN}", "-").replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(
            f"{path}, line {line}: {text[:_MAX_QUOTED_LENGTH]!r} is not a number. "
            "Give every point all its coordinates, in mm."
        )
    return value


def add_missing_z(points: FloatArray, grid: Grid | None, path: Path) -> FloatArray:
    """Return (n, 2) or (n, 3) `points` as (n, 3). A missing z is that of the axial slice `grid`, or 0 without one."""
    if points.shape[1] == 3:
        return points
    if grid is not None and (grid.shape[2] > 1 or np.abs(grid.directions[2, :2]).max() > _MAX_OUT_OF_PLANE_COEFFICIENT):
        raise InputError(f"{path}: has two coordinates for each point, but its image is not an axial slice. Add z.")
    return np.insert(points, 2, grid.centre[2] if grid else 0, 1)


def require_planar_transform(path: Path, transform: Transform, grids: tuple[Grid | None, ...]) -> None:
    """Reject a `transform` between `grids` that is not 2-D, for the points in `path`, which have no z."""
    matrix = transform.linear.matrix
    couples_z = np.abs([matrix[:2, 2], matrix[2, :2]]).max() > _MAX_OUT_OF_PLANE_COEFFICIENT
    if couples_z or any(grid is not None and grid.shape[2] > 1 for grid in grids):
        raise InputError(
            f"{path}: has two coordinates for each point, but the transform is 3-D. Add a column z, in mm."
        )
