"""The point files of elastix: a line with `point` (LPS mm) or `index` (voxels), the point count, and the points.

Without the first line, the points are indices.
"""

import re
from pathlib import Path

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.grid import Grid
from voxwarp.io.points.coordinates import AXIS_SIGNS, PointFile, add_missing_z, parse_coordinate
from voxwarp.io.tables import read_text
from voxwarp.kernels.backend import FloatArray


def is_point_file(path: Path) -> bool:
    """Return whether the text file `path` starts with one of elastix's two keywords, or with a count alone."""
    return bool(re.match(r"\s*((point|index)\s|\d+[ \t]*\n\s*[-+.\d])", read_text(path), re.IGNORECASE))


def read_point_file(path: Path, grid: Grid | None) -> PointFile:
    """Read points, or voxel indices of `grid`. Both are written back as points."""
    numbered_lines = [(line, text.split()) for line, text in enumerate(read_text(path).splitlines(), 1) if text.strip()]
    keyword = numbered_lines[0][1][0].lower()
    if keyword in ("point", "index"):
        del numbered_lines[0][1][0]
    rows = [[parse_coordinate(token, path, line) for token in tokens] for line, tokens in numbered_lines if tokens]
    point_rows = rows[1:]
    if not point_rows or rows[0] != [len(point_rows)] or set(map(len, point_rows)) not in ({2}, {3}):
        raise InputError(
            f"{path}: a line must count the points that follow, and each needs 2 or 3 coordinates. Check the file."
        )
    coordinates = np.array(point_rows)
    ndim = coordinates.shape[1]
    if keyword == "point":
        points = add_missing_z(coordinates, grid, path) * AXIS_SIGNS["lps"]
    elif grid is None:
        raise InputError(f"{path}: holds voxel indices, but their image is not known. Give it as `source`.")
    else:
        points = grid.to_world(np.pad(coordinates, [(0, 0), (0, 3 - ndim)]))

    def write_points(new_points: FloatArray, output_path: Path) -> None:
        lps_points = (new_points * AXIS_SIGNS["lps"])[:, :ndim]
        np.savetxt(output_path, lps_points, "%.6f", header=f"point\n{len(new_points)}", comments="")

    return PointFile(points, "elastix", write_points, has_z=ndim == 3)
