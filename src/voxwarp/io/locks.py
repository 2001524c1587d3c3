"""Advisory file locks and staging directories that leave nothing behind, even after `kill -9`.

A staging directory `NAME` exists only while its owner holds the lock file `NAME.lock` beside it. The operating
system releases the lock of a killed process, so a later run can tell an abandoned directory from a live one.
"""

import hashlib
import platform
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

_PREFIX = ".voxwarp-"
_TEMPORARY_NAME = re.compile(re.escape(_PREFIX) + r"[0-9a-f]{12}(\.lock)?")
_HOST_PREFIX = _PREFIX + hashlib.sha256(platform.node().encode(errors="replace")).hexdigest()[:4]
# Another run's `remove_abandoned_files` may hold a new lock file for an instant.
_LOCK_TIMEOUT_SECONDS = 0.2
# Some cluster file systems do not share locks between hosts, so only age shows that another host's run has ended.
_MIN_REMOTE_AGE_SECONDS = 24 * 3600


@contextmanager
def hold_lock(lock_path: Path, timeout_seconds: float = _LOCK_TIMEOUT_SECONDS) -> Iterator[None]:
    """Hold an exclusive lock on `lock_path`, and remove that file afterwards.

    Raises:
        TimeoutError: If another thread or process still holds the lock after `timeout_seconds`.
    """
    with FileLock(lock_path, timeout=timeout_seconds):
        try:
            yield
        finally:
            with suppress(OSError):  # `FileLock` retries if the file that it locked has been unlinked.
                lock_path.unlink()


def get_lock_path(directory: Path, key: str) -> Path:
    """Return the path of the hidden lock file for `key` in `directory`. It is the same in every process."""
    return directory / f"{_PREFIX}{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:12]}.lock"


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a new hidden directory in `parent`, and remove it afterwards."""
    directory = parent / f"{_HOST_PREFIX}{uuid.uuid4().hex[:8]}"
    parent.mkdir(parents=True, exist_ok=True)
    with hold_lock(directory.with_suffix(".lock")):
        try:
            directory.mkdir()
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def remove_abandoned_files(parent: Path) -> None:
    """Remove the staging directories and lock files that killed runs left in `parent`."""
    for path in filter(lambda path: _TEMPORARY_NAME.fullmatch(path.name), parent.glob(f"{_PREFIX}*")):
        lock_path = path.with_suffix(".lock")
        directory = path.with_suffix("")
        with suppress(OSError):  # This includes the TimeoutError of a lock that is held.
            is_remote = directory.exists() and lock_path.exists() and not path.name.startswith(_HOST_PREFIX)
            if not is_remote or time.time() - directory.stat().st_mtime > _MIN_REMOTE_AGE_SECONDS:
                with hold_lock(lock_path, timeout_seconds=0):
                    shutil.rmtree(directory, ignore_errors=True)
