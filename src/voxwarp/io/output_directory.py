"""Output directories with a `summary.json`, and their atomic replacement, which leaves every other file unchanged.

The summary declares the format and lists the files. It marks a directory as complete, so it is removed first and moved
into place last.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxwarp.errors import InputError
from voxwarp.io.files import check_output_path, require_not_input, stage_output
from voxwarp.io.images.templates import is_template
from voxwarp.io.outputs import OutputState, check_replaceable, lock_output

SUMMARY_FILE = "summary.json"


def read_manifest(path: Path, format_name: str) -> dict[str, Any] | None:
    """Return the JSON object in `path` if it declares `format_name`. Return None for a missing or foreign file."""
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return stored if isinstance(stored, dict) and stored.get("format") == format_name else None


@dataclass(frozen=True)
class DirectoryFormat:
    """One type of output directory.

    Attributes:
        name: The value of the key `format` in the summary.
        file_pattern: A regular expression for the name of every file that such a directory may have.
    """

    name: str
    file_pattern: str

    def read_summary(self, directory: Path) -> dict[str, Any] | None:
        """Return the unvalidated JSON object of the result in `directory`, or None if it holds no result."""
        summary = read_manifest(directory / SUMMARY_FILE, self.name)
        return summary if summary and isinstance(summary.get("files"), list) else None

    def list_files(self, directory: Path) -> list[str]:
        """Return the names of the files that the result in `directory` consists of, or [] if it holds no result."""
        summary = self.read_summary(directory)
        return self._select_names([SUMMARY_FILE, *summary["files"]]) if summary else []

    @contextmanager
    def claim_directory(self, directory: Path, overwrite: bool, inputs: Iterable[object]) -> Iterator[None]:
        """Lock `directory` for the block, and check that a result may be written there."""
        with lock_output(directory):
            self._check_directory(directory, overwrite, inputs)
            yield

    @contextmanager
    def replace_result(self, directory: Path, overwrite: bool, inputs: Collection[object]) -> Iterator[Path]:
        """Yield an empty directory. If the block succeeds, its files replace the result in `directory`."""
        with (
            self.claim_directory(directory, overwrite, inputs),
            stage_output(directory if directory.exists() else directory.parent, directory) as staging_directory,
        ):
            (staging_directory / "new").mkdir()
            yield staging_directory / "new"
            self._check_directory(directory, overwrite, inputs)  # Other programs ignore the lock.
            self.move_files(staging_directory / "new", directory)

    def move_files(self, new_directory: Path, directory: Path) -> None:
        """Replace the result in `directory` by that in `new_directory`. The old files move to a sibling of that."""
        if not directory.exists():
            new_directory.rename(directory)
            return
        old_directory = new_directory.with_name("old")
        old_directory.mkdir()
        moves = [(directory / name, old_directory / name) for name in self._list_existing_names(directory)]
        moves += [(new_directory / name, directory / name) for name in self._list_existing_names(new_directory)[::-1]]
        try:
            for source, target in moves:
                source.rename(target)
        except BaseException:
            for source, target in reversed(moves):
                if not source.exists():
                    target.rename(source)
            raise

    def _check_directory(self, directory: Path, overwrite: bool, inputs: Iterable[object]) -> None:
        """Raise `InputError` if a new result would replace anything but, with `overwrite`, an earlier result."""
        result_files = self.list_files(directory)
        inputs = [source for source in inputs if not is_template(source)]
        if result_files:
            require_not_input(directory, inputs)
        for name in self._list_existing_names(directory):
            check_output_path(directory / name, True, inputs)
            if name not in result_files:
                check_replaceable(directory / name, OutputState.FOREIGN, overwrite)
        if result_files and not overwrite:
            raise InputError(
                f"{directory}: already holds a result. Choose another directory, or pass `overwrite=True`."
            )

    def _list_existing_names(self, directory: Path) -> list[str]:
        return self._select_names(path.name for path in directory.glob("*"))

    def _select_names(self, names: Iterable[object]) -> list[str]:
        """Return the distinct `names` of this format, with the summary first. Some file systems ignore letter case."""
        selected = {name for name in map(str, names) if re.fullmatch(self.file_pattern, name, re.IGNORECASE)}
        return sorted(selected, key=lambda name: (name != SUMMARY_FILE, name))
