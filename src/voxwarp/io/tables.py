"""Delimited text tables. Reading accepts title rows, comments and several separators; writing escapes formulas."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from voxwarp.errors import InputError
from voxwarp.io.files import translate_parse_errors, write_atomically

Row = tuple[str, ...]  # Not a list, because the garbage collector stops tracking a tuple of strings.

_SEPARATORS = ",;\t|"
_MAX_PREAMBLE_ROWS = 100
_NUMBER = re.compile(r"[+-]?[.,]*\d[\d.,]*(e[+-]?\d+)?%?", re.IGNORECASE)
_FORMULA_OPERAND = re.compile(r"[a-z]{1,3}\d+|[\d.,]+", re.IGNORECASE)  # A cell reference or a number


@dataclass(frozen=True)
class Table:
    """The cells of a table file, as text."""

    path: Path
    separator: str
    preamble: list[Row]  # The rows above the header
    header: Row
    rows: dict[int, Row]  # The data rows by line number, without empty ones
    comments: dict[int, Row] = field(default_factory=dict)  # The comment rows below the header, by line number

    @cached_property
    def columns(self) -> list[list[str]]:
        """The cells of the data rows by column. Rows are padded to the length of the header or the longest row."""
        column_count = max(map(len, [self.header, *self.rows.values()]))
        padded_rows = [
            row if len(row) == column_count else row + ("",) * (column_count - len(row)) for row in self.rows.values()
        ]
        cells = list(itertools.chain.from_iterable(padded_rows))
        return [cells[index::column_count] for index in range(column_count)]

    def find_column_index(self, name: str) -> int | None:
        """Return the index of the column whose normalised heading is `name`, or None if there is none."""
        names = list(map(normalize_heading, self.header))
        if names.count(name) > 1:
            raise InputError(f"{self.path}: has two columns named {name}. Keep one.")
        return names.index(name) if name in names else None

    def get_column(self, name: str) -> dict[int, str]:
        """Return the stripped cells of the column `name` by line number. They are empty if there is no such column."""
        if (index := self.find_column_index(name)) is None:
            return dict.fromkeys(self.rows, "")
        return dict(zip(self.rows, map(str.strip, self.columns[index]), strict=True))


def normalize_heading(heading: str) -> str:
    """Return `heading` in lower case with underscores, and without the unit mm: "X (mm)" becomes "x"."""
    return re.sub(r"[\W_]+", "_", heading.casefold()).strip("_").removesuffix("_mm")


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, with either decimal mark."""
    return bool(_NUMBER.fullmatch(cell.strip()))


def read_text(path: Path) -> str:
    """Return the content of a UTF-8 file without its byte order mark, or raise `InputError` for another encoding."""
    with translate_parse_errors(path, "text"):
        text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\ufffd" in text or "\0" in text:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as 'CSV UTF-8').")
    return text


def read_table(path: Path, *column_sets: Sequence[str]) -> Table:
    """Read a table whose header is the first row that has every normalised heading of one of `column_sets`."""
    text = read_text(path)
    for separator in _SEPARATORS:
        with translate_parse_errors(path, "a table"):
            if table := _parse_table(path, text, separator, column_sets):
                return table
    raise InputError(f"{path}: has no header row with the columns {', '.join(column_sets[0])}. Add one.")


def _parse_table(path: Path, text: str, separator: str, column_sets: Sequence[Sequence[str]]) -> Table | None:
    """Return the table in `text`, or None if splitting it at `separator` gives no header."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    numbered_rows = ((reader.line_num, row) for row in map(tuple, reader) if "".join(row).strip())
    preamble: list[Row] = []
    for _, header in itertools.islice(numbered_rows, _MAX_PREAMBLE_ROWS):
        names = list(map(normalize_heading, header))
        if required_names := next((columns for columns in column_sets if set(columns) <= set(names)), None):
            required_indices = list(map(names.index, required_names))
            rows = {line: row for line, row in numbered_rows if row != header}  # Concatenated files repeat it.
            comment_lines = [line for line, row in rows.items() if "#" in row[0] and _is_comment(row, required_indices)]
            comments = {line: rows.pop(line) for line in comment_lines}
            return Table(path, separator, preamble, header, rows, comments)
        preamble.append(header)
    return None


def _is_comment(row: Row, required_indices: list[int]) -> bool:
    """Return whether `row` starts with # and cannot be data. A row such as `#2,1.5,2,3` is data."""
    if len(row) == 1:
        return row[0].startswith("#")
    has_missing_cell = any(index >= len(row) or not row[index].strip() for index in required_indices)
    has_number = any(map(is_number, row[1:]))
    return bool(re.match(r"#+(\s+\D|\s*$)", row[0])) and has_missing_cell and not has_number


def escape_formula(cell: object) -> object:
    """Prefix a quote to text that a spreadsheet would evaluate as a formula.

    Text that starts with +, - or @ is a formula if it has an operator or a function call, or only cell references and
    numbers. A signed number, and a name such as `-left`, are returned unchanged.
    """
    if not isinstance(cell, str) or not (text := cell.lstrip()).startswith(("=", "+", "-", "@")):
        return cell
    if is_number(text):
        return cell
    tokens = re.findall(r"[\w.,]+", text)
    has_operator = text.startswith("=") or re.search(r"[^\w .,/-]", text[1:].rstrip())
    has_only_operands = tokens and all(map(_FORMULA_OPERAND.fullmatch, tokens))
    return f"'{cell}" if has_operator or has_only_operands else cell


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file atomically, with every cell escaped that a spreadsheet would evaluate as a formula."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        csv.writer(file).writerows(map(escape_formula, row) for row in (header, *rows))
