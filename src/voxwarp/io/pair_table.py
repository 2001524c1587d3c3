"""The table that lists pairs of fixed and moving images, with their optional label maps and masks."""

import difflib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from voxwarp.errors import InputError
from voxwarp.io.files import PathLike, require_existing_path
from voxwarp.io.images.dispatch import get_image_stem
from voxwarp.io.images.templates import is_template
from voxwarp.io.subjects import (
    ANNOTATION_NAMES,
    Subject,
    find_listed_file,
)
from voxwarp.io.tables import Table, is_number, normalize_heading, read_table

_ROLES = ("fixed", "moving")
# These are singular. A heading may also be the plural.
_ANNOTATION_COLUMNS = [f"{role}_{name.removesuffix('s')}" for role in _ROLES for name in ANNOTATION_NAMES]
_ROLE_WORD = re.compile(r"fixed|moving|(?<![a-z])(fix|mov)(?![a-z])")
_ANNOTATION_WORD = re.compile(r"label|mask|exclu|(?<![a-z])(d?seg|segmentation|lesion|roi|gt)s?(?![a-z])")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_MIN_MISSPELLING_SIMILARITY = 0.88  # By `difflib`, from 0 to 1


def read_pairs(
    path: PathLike, images: Sequence[Path] = (), *, keep_missing: bool = False
) -> list[tuple[Subject, Subject]]:
    """Read a table with the columns fixed and moving and, optionally, the labels, mask and exclude of each.

    Args:
        path: The table. Relative paths in it start at its directory.
        images: Paths that the columns fixed and moving may give by file name alone, with or without the suffix.
        keep_missing: Return the path of a file that does not exist, so that only its own pair fails later.
    """
    table = read_table(require_existing_path(path), _ROLES)
    _require_known_columns(table)
    if not table.rows:
        raise InputError(f"{path}: has no rows below its header. Add a row for each pair.")
    reader = _SubjectReader(table, images, keep_missing)
    return list(zip(reader.read_subjects("fixed"), reader.read_subjects("moving"), strict=True))


@dataclass(frozen=True)
class _SubjectReader:
    """Resolves the cells of a pair table to paths. `read_pairs` describes the fields."""

    table: Table
    images: Sequence[Path]
    keep_missing: bool

    def read_subjects(self, role: str) -> list[Subject]:
        images = [self._resolve_path(cell, line, role, self.images) for line, cell in self._get_cells(role).items()]
        annotations = [self._read_optional_paths(f"{role}_{name}") for name in ANNOTATION_NAMES]
        return list(map(Subject, images, *annotations))

    def _read_optional_paths(self, column: str) -> list[Path | None]:
        cells = self._get_cells(column)
        return [self._resolve_path(cell, line, column, ()) if cell else None for line, cell in cells.items()]

    def _get_cells(self, column: str) -> dict[int, str]:
        """Return the cells by line number, from whichever of the singular and the plural heading has any."""
        singular = column.removesuffix("s")
        singular_cells = self.table.get_column(singular)
        plural_cells = self.table.get_column(f"{singular}s")
        if not any(plural_cells.values()):
            return singular_cells
        if any(singular_cells.values()):
            raise InputError(f"{self.table.path}: has both the columns {singular} and {singular}s. Keep one.")
        return plural_cells

    def _resolve_path(self, cell: str, line: int, column: str, images: Sequence[Path]) -> Path:
        directory = self.table.path.parent
        if cell:
            if self.keep_missing and is_template(cell) and not (directory / cell).is_file():
                return Path(cell)
            if path := find_listed_file(cell, images, directory):
                return path
            if self.keep_missing:
                return (directory / cell).absolute()
        cause = f"{cell!r} is not a file" if cell else "is empty"
        raise InputError(
            f"{self.table.path}, line {line}: {column} {cause}. "
            "Give a path, absolute or relative to the table's directory."
        )


def _require_known_columns(table: Table) -> None:
    """Reject an unknown column that resembles a known one, since ignoring it would change the result silently."""
    for heading, cells in itertools.zip_longest(table.header, table.columns, fillvalue=""):
        is_known = normalize_heading(str(heading)).removesuffix("s") in (*_ROLES, *_ANNOTATION_COLUMNS)
        if not is_known and "".join(cells).strip() and _resembles_known_column(str(heading), cells):
            raise InputError(
                f"{table.path}: the column {heading!r} is not known, but resembles one that is. Name it fixed_ or "
                "moving_ and then labels, mask (the region to use) or exclude (a lesion), or remove it."
            )


def _resembles_known_column(heading: str, cells: Sequence[str]) -> bool:
    key = normalize_heading(_CAMEL_CASE_BOUNDARY.sub(" ", heading))
    if difflib.get_close_matches(key, _ANNOTATION_COLUMNS, 1, _MIN_MISSPELLING_SIMILARITY):
        return True
    names_role = bool(_ROLE_WORD.search(key))
    names_annotation = bool(_ANNOTATION_WORD.search(key))
    is_numeric = all(is_number(cell) for cell in cells if cell.strip())  # As moving_lesion_volume is
    if names_role and names_annotation and not is_numeric:
        return True
    lists_images = any(get_image_stem(Path(cell.strip())) for cell in cells)
    return lists_images and (names_role or names_annotation or not key)
