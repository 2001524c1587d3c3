"""3D Slicer's point files: .fcsv fiducial lists and .mrk.json markups."""

import csv
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from voxwarp.errors import InputError
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.points.coordinates import AXIS_SIGNS, CoordinateSystem, PointFile
from voxwarp.io.points.delimited import parse_point_table
from voxwarp.io.tables import Row, Table, is_number, read_text
from voxwarp.kernels.backend import FloatArray

_COORDINATE_SYSTEMS: dict[str, CoordinateSystem] = {"0": "ras", "ras": "ras", "1": "lps", "lps": "lps"}
_MM_PER_UNIT = {"mm": 1.0, "um": 0.001, "µm": 0.001, "nm": 1e-6, "cm": 10.0, "m": 1000.0}
_STATUS_COLUMN = 14  # Of an .fcsv file, since Slicer 5
_UNSET_STATUSES = ("0", "1", "3")  # Undefined, preview and missing
# The measurements that Slicer derives from the control points, and computes again when it loads them
_DERIVED_MEASUREMENTS = (
    "length",
    "angle",
    "area",
    "volume",
    "curvature mean",
    "curvature max",
    "torsion mean",
    "torsion max",
)


def read_fiducials(path: Path) -> PointFile:
    """Read an .fcsv file, whose rows start with an identifier, x, y and z."""
    lines = read_text(path).split("\n")
    with translate_parse_errors(path, "a Slicer .fcsv file"):
        reader = csv.reader(f"{line}\n" for line in lines)
        numbered_rows = [(reader.line_num, tuple(row)) for row in reader if "".join(row).strip()]
    header = "".join(f"{lines[line - 1]}\n" for line, row in numbered_rows if _is_comment(row))
    rows = {line: row for line, row in numbered_rows if not _is_comment(row)}
    system_field = re.search(r"CoordinateSystem\s*=\s*(\w+)", header, re.IGNORECASE)
    if system_field is None or system_field[1].lower() not in _COORDINATE_SYSTEMS:
        raise InputError(f"{path}: does not give its CoordinateSystem as RAS or LPS. Save it again from Slicer.")
    unset_rows = {line: row for line, row in rows.items() if _is_unset(row)}
    set_rows = {line: row for line, row in rows.items() if line not in unset_rows}
    table = Table(path, ",", [], ("id", "x", "y", "z"), set_rows, comments=unset_rows)
    point_file = parse_point_table(table, ("x", "y", "z"), _COORDINATE_SYSTEMS[system_field[1].lower()], None, header)
    return replace(point_file, unset_indices=tuple(index for index, line in enumerate(rows) if line in unset_rows))


def _is_unset(row: Row) -> bool:
    """Return whether a row of an .fcsv file has empty coordinates, or a status other than defined."""
    has_unset_status = len(row) > _STATUS_COLUMN and row[_STATUS_COLUMN].strip() in _UNSET_STATUSES
    return has_unset_status or (len(row) >= 4 and not "".join(row[1:4]).strip())


def _is_comment(row: Row) -> bool:
    """Return whether a row of an .fcsv file starts with #, and is not a point with such a name."""
    return row[0].startswith("#") and ("=" in row[0] or len(row) < 4 or not all(map(is_number, row[1:4])))


def read_markups(path: Path) -> PointFile:
    """Read the control points of every point list, line and curve in a markups file. Unset ones stay unchanged."""
    with translate_parse_errors(path, "a Slicer markups file"):
        document = json.loads(read_text(path))
        control_points = []  # Each is a dictionary within `document`, and the factors from its coordinates to RAS mm.
        unset_indices: list[int] = []
        for markup in document["markups"]:
            if markup.get("type") in ("ROI", "Plane"):
                raise InputError(f"{path}: holds a region or a plane. Give points, lines or curves.")
            factors = AXIS_SIGNS[markup.get("coordinateSystem", "LPS").lower()] * _get_unit_length(markup, path)
            for control_point in markup.get("controlPoints", []):
                if "position" in control_point and control_point.get("positionStatus", "defined") == "defined":
                    control_points.append((control_point, factors))
                else:
                    unset_indices.append(len(control_points) + len(unset_indices))
            _remove_derived_values(markup)
        points = np.array(
            [
                np.array(control_point["position"], float).reshape(3) * factors
                for control_point, factors in control_points
            ]
        )

    def write_points(new_points: FloatArray, output_path: Path) -> None:
        for (control_point, factors), point in zip(control_points, new_points, strict=True):
            control_point["position"] = (point / factors).round(9).tolist()
        output_path.write_text(json.dumps(document, indent=4))

    return PointFile(points, "Slicer markups", write_points, unset_indices=tuple(unset_indices))


def _get_unit_length(markup: dict[str, Any], path: Path) -> float:
    """Return the length in mm of the markup's unit, which is a name, or a list that starts with a code."""
    units = markup.get("coordinateUnits", "mm")
    code = units[0] if isinstance(units, list) else units
    if code not in _MM_PER_UNIT:
        raise InputError(f"{path}: has coordinates in the unknown unit {code!r}. Use {', '.join(_MM_PER_UNIT)}.")
    return _MM_PER_UNIT[code]


def _remove_derived_values(markup: dict[str, Any]) -> None:
    """Remove the values of the measurements that would be stale once the control points have moved."""
    for measurement in markup.get("measurements", []):
        if measurement.get("name") in _DERIVED_MEASUREMENTS:
            measurement.pop("value", None)
            measurement.pop("controlPointValues", None)
