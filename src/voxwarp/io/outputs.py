"""The rule for replacing outputs, which every command follows.

| The path holds                                                    | Default  | With `overwrite` |
|-------------------------------------------------------------------|----------|------------------|
| A file that we wrote for the same inputs, unchanged since         | replaced | replaced         |
| A file that we wrote for other inputs, or that has changed since  | rejected | replaced         |
| A file that the caller names as the output                        | rejected | replaced         |
| A foreign file under a name that we derive, or an input           | rejected | rejected         |

The check and the replacement happen under one lock, so one of two concurrent runs is rejected.
"""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from enum import Enum, auto
from pathlib import Path

from voxwarp.arguments import require_flags
from voxwarp.errors import InputError
from voxwarp.io.files import PathLike, check_output_path, require_writable, to_path, write_atomically
from voxwarp.io.identity import compute_file_digest
from voxwarp.io.locks import get_lock_path, hold_lock, remove_abandoned_files

_locked_outputs: ContextVar[frozenset[Path]] = ContextVar("locked_outputs", default=frozenset())


class OutputState(Enum):
    """The state of an output path before a run, which decides whether the run may replace it."""

    ABSENT = auto()
    UNCHANGED = auto()  # We wrote it for the same inputs and options, and it has not changed since.
    OUTDATED = auto()  # We wrote it for other inputs or options.
    MODIFIED = auto()  # We wrote it, and it has changed since.
    FOREIGN = auto()


_REJECTION_CAUSES = {
    OutputState.MODIFIED: "has changed since it was written",
    OutputState.OUTDATED: "was written for other inputs or options",
}


def check_replaceable(path: Path, state: OutputState, overwrite: bool) -> None:
    """Raise `InputError` unless the rule allows replacing or deleting `path`, which is in `state`."""
    if state is OutputState.FOREIGN:
        raise InputError(
            f"{path}: is not part of a voxwarp output, so it is never replaced. Move it, or choose another output."
        )
    if state in _REJECTION_CAUSES and not overwrite:
        raise InputError(
            f"{path}: {_REJECTION_CAUSES[state]}. "
            "Move it, choose another output, or pass `overwrite=True` to replace it."
        )


@contextmanager
def lock_output(path: Path) -> Iterator[None]:
    """Hold the exclusive right to write the file or directory `path`, and remove what killed runs left beside it.

    The lock is reentrant. Parent directories that it creates are removed again if they stay empty.
    """
    target = Path(os.path.realpath(path))
    if target in _locked_outputs.get():
        yield
        return
    is_directory = target.is_dir()
    lock_directory = target if is_directory else target.parent
    require_writable(path if is_directory else path.parent)
    with ExitStack() as stack:
        ancestors = (lock_directory, *lock_directory.parents)
        missing_directories = list(itertools.takewhile(lambda ancestor: not ancestor.exists(), ancestors))
        for directory in reversed(missing_directories):
            directory.mkdir(exist_ok=True)
            stack.callback(_remove_if_empty, directory)
        try:
            stack.enter_context(hold_lock(get_lock_path(lock_directory, "" if is_directory else target.name)))
        except TimeoutError as error:
            raise InputError(
                f"{path}: another run is writing this output. Wait for it, or choose another output."
            ) from error
        for directory in {lock_directory, target.parent}:
            remove_abandoned_files(directory)
        token = _locked_outputs.set(_locked_outputs.get() | {target})
        stack.callback(_locked_outputs.reset, token)
        yield


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()


@contextmanager
def claim_output_file(output: PathLike, overwrite: bool, inputs: Iterable[object] = ()) -> Iterator[Path]:
    """Lock the file that the caller names as the output, check that it may be written, and yield its path.

    Enter this before the computation, and write the file inside the block. Items of `inputs` that are not paths
    are ignored.
    """
    require_flags(overwrite=overwrite)
    path = to_path(output, "output")
    with lock_output(path):
        check_output_path(path, overwrite, inputs)
        yield path


class OutputJournal:
    """The digests of the files that we wrote below `directory`, by which later runs detect changes to them.

    A digest is appended to `journal_path` before its file is moved to its final path, so the journal is valid after
    `kill -9` at any point. Use it under `lock_output`.
    """

    def __init__(self, directory: Path, journal_path: Path) -> None:
        self._directory = directory
        self._journal_path = journal_path
        self._digests: dict[str, set[str]] = {}
        for line in journal_path.read_bytes().splitlines() if journal_path.exists() else []:
            with suppress(ValueError, AttributeError, TypeError):  # A killed run may leave a truncated line.
                self._add_digests(json.loads(line))

    def get_state(self, name: str) -> OutputState:
        """Return ABSENT, FOREIGN, MODIFIED or UNCHANGED for the file `name`, a path relative to the directory."""
        path = self._directory / name
        if not os.path.lexists(path):
            return OutputState.ABSENT
        if name not in self._digests or not path.is_file():
            return OutputState.FOREIGN
        return OutputState.UNCHANGED if compute_file_digest(path) in self._digests[name] else OutputState.MODIFIED

    def record_digests(self, digests: Mapping[str, str]) -> None:
        """Record the digests, by relative path, of files that are about to be moved into the directory."""
        new_digests = {name: digest for name, digest in digests.items() if digest not in self._digests.get(name, ())}
        if new_digests:
            self._journal_path.parent.mkdir(parents=True, exist_ok=True)
            with self._journal_path.open("a") as file:
                file.write("\n" + json.dumps(new_digests))  # The newline ends any truncated line.
            self._add_digests(new_digests)

    @contextmanager
    def write_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path. After the block its file is recorded, and atomically replaces the file `name`."""
        with write_atomically(self._directory / name) as temporary_path:
            yield temporary_path
            self.record_digests({name: compute_file_digest(temporary_path)})

    def _add_digests(self, digests: Mapping[str, str]) -> None:
        for name, digest in digests.items():
            self._digests.setdefault(name, set()).add(digest)
