"""Points in a delimited text table, with the columns x, y and z; r, a and s; or l, p and s."""

import csv
import heapq
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voxwarp.errors import InputError, warn
from voxwarp.geometry.grid import Grid
from voxwarp.io.points.coordinates import AXIS_SIGNS, CoordinateSystem, PointFile, add_missing_z, parse_coordinate
from voxwarp.io.tables import Table, escape_formula, normalize_heading, read_table
from voxwarp.kernels.backend import FloatArray

# The required coordinate columns in order of preference, and the coordinate system that their names imply
_COLUMN_SETS: dict[tuple[str, ...], CoordinateSystem | None] = {
    ("r", "a", "s"): "ras",
    ("l", "p", "s"): "lps",
    ("x", "y"): None,
}
_Z_LIKE_HEADING = re.compile(r"(^|_)z(_|$|coord|pos|\d)")
_ROWS_PER_CHUNK = 2000  # The text of one chunk fits in the CPU's cache.

_TOTAL_LABEL = re.compile(r"^\W*((grand |sub-?)?totals?|sum)\W*$", re.IGNORECASE)
_MEAN_LABEL = re.compile(r"\W*(mean|average|avg)\W*$", re.IGNORECASE)
_SUM_TOLERANCE_MM = 0.011  # A sum may be rounded to two decimals,
_MEAN_TOLERANCE_MM = 0.51  # and a mean to an integer.
# Among this many points with integer coordinates, such as a cube's corners, one may be the sum of the others.
_MAX_COINCIDENTAL_SUM_ROWS = 8


def read_point_table(path: Path, system: CoordinateSystem, grid: Grid | None) -> PointFile:
    """Read a table of points. `system` applies to the columns x, y and z, and `grid` supplies a missing z."""
    table = read_table(path, *reversed(_COLUMN_SETS))
    if any("".join(column).strip() for column in table.columns[len(table.header) :]):
        raise InputError(
            f"{path}: a row has more cells than the header, as when decimal commas are not quoted. Use decimal points."
        )
    column_names = _select_coordinate_columns(table)
    return parse_point_table(table, column_names, _COLUMN_SETS.get(column_names) or system, grid)


def parse_point_table(
    table: Table,
    column_names: tuple[str, ...],
    system: CoordinateSystem,
    grid: Grid | None,
    verbatim_header: str | None = None,
) -> PointFile:
    """Return the points in the two or three columns `column_names` of `table`.

    Args:
        verbatim_header: For a format that spreadsheets do not open, the text to write in place of the table's preamble
            and header. Formulas are then not escaped.
    """
    column_indices = [index for index in map(table.find_column_index, column_names) if index is not None]
    coordinates, decimal_mark = _parse_coordinates(table, column_indices)
    _reject_summary_rows(table, column_indices, coordinates)
    writer = _PointTableWriter(table, column_indices, system, decimal_mark, verbatim_header)
    points = add_missing_z(coordinates, grid, table.path) * AXIS_SIGNS[system]
    return PointFile(points, f"{system.upper()} mm", writer.write_points, has_z=len(column_names) == 3)


def _select_coordinate_columns(table: Table) -> tuple[str, ...]:
    names = list(map(normalize_heading, table.header))
    selected, *ignored = (column_names for column_names in _COLUMN_SETS if set(names).issuperset(column_names))
    if ignored:
        warn(
            f"{table.path}: its columns {', '.join(selected)} are used, and {', '.join(ignored[0])} are left unchanged."
        )
    if len(selected) == 3:
        return selected
    if "z" in names:
        return (*selected, "z")
    for heading, name in zip(table.header, names, strict=True):
        if _Z_LIKE_HEADING.search(name):
            raise InputError(
                f"{table.path}: has the column {heading!r}, but none named z. Name it z, with values in mm."
            )
    return selected


def _parse_coordinates(table: Table, column_indices: list[int]) -> tuple[FloatArray, str]:
    """Return the (n, 2) or (n, 3) numbers in the given columns, and their decimal mark."""
    columns = [table.columns[index] for index in column_indices]
    try:
        coordinates = np.array([np.fromiter(map(float, column), float) for column in columns]).T
        if np.isfinite(coordinates).all():
            return coordinates, "."
    except ValueError:
        pass
    # The slower parser accepts decimal commas, and names the line of an invalid cell.
    values = [
        [parse_coordinate(cell.strip(), table.path, line) for line, cell in zip(table.rows, column, strict=True)]
        for column in columns
    ]
    has_decimal_commas = any("," in "".join(column) for column in columns)
    return np.array(values).T, "," if has_decimal_commas else "."


def _reject_summary_rows(table: Table, coordinate_indices: list[int], coordinates: FloatArray) -> None:
    """Reject a row of totals or means, as spreadsheets add below the data, by its label or by its values."""
    lines = list(table.rows)
    text_columns = [column for index, column in enumerate(table.columns) if index not in coordinate_indices]
    summary_lines = [
        lines[column.index(cell)] for column in text_columns for cell in filter(_TOTAL_LABEL.match, set(column))
    ]
    if len(coordinates) > 2:
        has_mean_label = any(_MEAN_LABEL.match(column[-1]) for column in text_columns)
        is_mean = has_mean_label and np.allclose(coordinates[-1], coordinates[:-1].mean(0), 0, _MEAN_TOLERANCE_MM)
        if is_mean or _is_last_row_sum(coordinates):
            summary_lines.append(lines[-1])
    if summary_lines:
        raise InputError(
            f"{table.path}, line {min(summary_lines)}: seems to be a total or a mean, not a point. "
            "Remove the row or, if it is a point, rename it or move it up."
        )


def _is_last_row_sum(coordinates: FloatArray) -> bool:
    last_row = coordinates[-1]
    other_rows = coordinates[:-1]
    may_be_coincidence = len(coordinates) <= _MAX_COINCIDENTAL_SUM_ROWS and not (last_row % 1).any()
    if may_be_coincidence or not np.allclose(last_row, other_rows.sum(0), 0, _SUM_TOLERANCE_MM):
        return False
    return bool(np.abs(last_row).max() > np.abs(other_rows).max())


@dataclass(frozen=True)
class _PointTableWriter:
    """Writes `table` with new coordinates, keeping its other columns, comments, separator and decimal mark."""

    table: Table
    column_indices: list[int]
    system: CoordinateSystem
    decimal_mark: str
    verbatim_header: str | None

    def write_points(self, points: FloatArray, path: Path) -> None:
        table = self.table
        rows: Iterable[Any] = itertools.chain.from_iterable(self._format_chunks(points))
        if table.comments:
            numbered_comments = ((line, self._escape_cells(row)) for line, row in table.comments.items())
            rows = (row for _, row in heapq.merge(zip(table.rows, rows, strict=True), numbered_comments))
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter=table.separator, lineterminator="\n")
            if self.verbatim_header:
                file.write(self.verbatim_header)
            else:
                writer.writerows(map(self._escape_cells, (*table.preamble, table.header)))
            writer.writerows(rows)

    def _format_chunks(self, points: FloatArray) -> Iterator[Iterable[Any]]:
        """Yield the data rows in chunks. Formatting a column at a time is much faster than a cell at a time."""
        for start in range(0, len(points), _ROWS_PER_CHUNK):
            chunk = slice(start, start + _ROWS_PER_CHUNK)
            columns = [self._escape_cells(column[chunk]) for column in self.table.columns]
            coordinates = (points[chunk] * AXIS_SIGNS[self.system]).T.tolist()
            for index, values in zip(self.column_indices, coordinates, strict=False):  # A table may have no z.
                text = "%.6f " * len(values) % tuple(values)
                columns[index] = text.replace(".", self.decimal_mark).split()
            yield zip(*columns, strict=True)

    def _escape_cells(self, cells: Iterable[str]) -> Iterable[object]:
        return cells if self.verbatim_header else map(escape_formula, cells)
