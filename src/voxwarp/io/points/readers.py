"""The table of point readers, by file suffix."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.grid import MAX_COORDINATE_MM, Grid
from voxwarp.io.points import delimited, elastix, gifti, slicer
from voxwarp.io.points.coordinates import CoordinateSystem, PointFile


def _read_text_points(path: Path, system: CoordinateSystem, grid: Grid | None) -> PointFile:
    if elastix.is_point_file(path):
        return elastix.read_point_file(path, grid)
    return delimited.read_point_table(path, system, grid)


_READERS: dict[str, Callable[[Path, CoordinateSystem, Grid | None], PointFile]] = {
    ".csv": delimited.read_point_table,
    ".tsv": delimited.read_point_table,
    ".fcsv": lambda path, system, grid: slicer.read_fiducials(path),
    ".json": lambda path, system, grid: slicer.read_markups(path),
    ".txt": _read_text_points,
    ".pts": _read_text_points,
    ".gii": lambda path, system, grid: gifti.read_surface(path),
}
SUFFIXES = tuple(_READERS)


def read_points(path: Path, system: CoordinateSystem | None = None, grid: Grid | None = None) -> PointFile:
    """Read the points of a file in the format that its suffix names. An unknown suffix is read as .txt is.

    Args:
        system: The coordinate system of columns named x, y and z. By default LPS, as in ANTs.
        grid: The image to which the points belong. It converts voxel indices, and gives 2-D points their z.
    """
    read_file = _READERS.get(path.suffix.lower(), _read_text_points)
    point_file = read_file(path, system or "lps", grid)
    if not len(point_file.points) or not (np.abs(point_file.points) < MAX_COORDINATE_MM).all():
        raise InputError(f"{path}: has no points, or some that are not finite. Check the file.")
    return point_file
