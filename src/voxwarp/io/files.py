"""File access: path arguments, one-line errors for unreadable files, output checks and atomic writes."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from voxwarp.arguments import require_type
from voxwarp.errors import ArgumentError, InputError, ResourceError
from voxwarp.io.locks import create_staging_directory

PathLike = str | os.PathLike[str]

_MAX_CAUSE_LENGTH = 120  # Of another library's message, in characters


def to_path(path: PathLike, name: str = "path") -> Path:
    """Return the parameter `name` with ~ expanded. `Path.expanduser` would raise for a name such as ~draft.csv."""
    require_type(name, path, str | os.PathLike, "a str or a pathlib.Path")
    return Path(os.path.expanduser(path))  # noqa: PTH111


def path_exists(path: PathLike) -> bool:
    """Return whether `path` exists. `Path.exists` would raise for a name that is too long."""
    return os.path.exists(path)  # noqa: PTH110


def has_suffix(path: PathLike, suffixes: str | tuple[str, ...]) -> bool:
    """Return whether `path` ends with one of `suffixes` in any letter case. A suffix may have several dots."""
    return os.fspath(path).lower().endswith(suffixes)


def is_reserved_name(source: object, name: str) -> bool:
    """Return whether `source` is the `name` of a built-in resource in any letter case, and not an existing file."""
    return isinstance(source, str | Path) and str(source).lower() == name and not Path(source).is_file()


def require_existing_path(path: PathLike) -> Path:
    """Return `to_path(path)`, or raise `InputError` if it does not exist."""
    path = to_path(path)
    if not path.exists():
        raise InputError(f"{path}: no such file. Check the path.")
    return path


@contextmanager
def translate_parse_errors(path: PathLike, format_description: str) -> Iterator[None]:
    """Report the block's exceptions as an `InputError` about `path`. Parsers raise all types for a corrupt file."""
    try:
        yield
    except MemoryError:
        raise
    except PermissionError as error:
        raise InputError(f"{path}: you may not read this file. Check its permissions.") from error
    except Exception as error:
        if isinstance(error, InputError) and not isinstance(error, ArgumentError):  # It already names the file.
            raise
        message_lines = str(error).strip().splitlines() or [type(error).__name__]
        cause = message_lines[-1][:_MAX_CAUSE_LENGTH]
        raise InputError(
            f"{path}: is corrupt, or is not {format_description} ({cause}). Copy or export it again."
        ) from error


@contextmanager
def capture_log_records(logger: logging.Logger) -> Iterator[list[logging.LogRecord]]:
    """Yield a list that receives, instead of the handlers, what a parser logs from this thread within the block."""
    thread_id = threading.get_ident()
    records = []

    def filter_record(record: logging.LogRecord) -> bool:
        if threading.get_ident() != thread_id:
            return True
        records.append(record)
        return False

    logger.addFilter(filter_record)
    try:
        yield records
    finally:
        logger.removeFilter(filter_record)


def require_not_input(path: Path, inputs: Iterable[object]) -> None:
    """Raise `InputError` if the existing `path` is one of `inputs`. Items that are not paths are ignored."""
    input_paths = (to_path(source) for source in inputs if isinstance(source, str | os.PathLike))
    if any(path_exists(input_path) and path.samefile(input_path) for input_path in input_paths):
        raise InputError(f"{path}: is an input, and inputs are never overwritten. Choose another output.")


def check_output_path(path: Path, overwrite: bool, inputs: Iterable[object] = ()) -> None:
    """Raise `InputError` if the file `path` is an input, or exists and `overwrite` is false."""
    if path.exists():
        require_not_input(path, inputs)
        if path.is_dir():
            raise InputError(f"{path}: is a directory. Give the name of a file.")
        if not overwrite:
            raise InputError(f"{path}: already exists. Choose another output, or pass `overwrite=True`.")
    require_writable(path.parent)


def require_writable(directory: Path) -> None:
    """Raise `InputError` unless `directory`, or its nearest existing ancestor, is a writable directory."""
    ancestor = next(parent for parent in (directory, *directory.absolute().parents) if parent.exists())
    if not ancestor.is_dir():
        raise InputError(f"{ancestor}: is a file, not a directory. Choose another output.")
    if not os.access(ancestor, os.W_OK | os.X_OK):
        raise InputError(f"{ancestor}: you may not write here. Choose another output.")


@contextmanager
def stage_output(parent: Path, target: Path) -> Iterator[Path]:
    """Yield a hidden directory in `parent` in which to build `target`, and remove it afterwards."""
    try:
        with create_staging_directory(parent) as directory:
            yield directory
    except OSError as error:
        raise ResourceError(
            f"{target}: could not be written ({error.strerror or error}). Free some space, or write elsewhere."
        ) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the name of `path`. If the block succeeds, its file atomically replaces `path`."""
    with stage_output(path.parent, path) as directory:
        temporary_path = directory / path.name
        yield temporary_path
        temporary_path.replace(path)
