"""Identification of files by their content, independently of their paths and modification times."""

import hashlib
import json
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from voxwarp.io.bundled import BUNDLED_MODELS, get_bundled_name
from voxwarp.io.files import PathLike, to_path, write_atomically
from voxwarp.io.images.dicom import split_series_selector
from voxwarp.io.images.raw_data import MAX_HEADER_BYTES, list_data_files
from voxwarp.io.images.templates import is_template, list_template_files
from voxwarp.runtime.threads import map_in_threads

# The suffix of a file, and those of the files beside it that are read with it
_COMPANION_SUFFIXES = {
    ".hdr": (".img", ".mat"),
    ".img": (".hdr", ".mat"),
    ".hdr.gz": (".img.gz",),
    ".img.gz": (".hdr.gz",),
}
_DATA_FILE_FIELD = re.compile(rb"^\s*(?:data ?file\s*:|ElementDataFile\s*=)\s*(.*)", re.IGNORECASE | re.MULTILINE)
# File times are as coarse as 2 s, so a more recent file could change again without changing its signature.
_MIN_CACHED_AGE_NS = 2 * 10**9


def list_input_files(source: PathLike) -> list[Path]:
    """Return the existing files that are read for `source`.

    These are the files of a named resource, the files directly in a directory, or a file and its detached data.
    """
    if name := get_bundled_name(source):
        return [BUNDLED_MODELS[name]]
    if is_template(source):
        return list_template_files(source)
    path, _ = split_series_selector(to_path(source))
    if os.path.isdir(path):  # noqa: PTH112
        paths = sorted(child for child in path.iterdir() if not child.name.startswith("."))
    else:
        paths = [path, *_list_companion_files(path)]
    return list(filter(os.path.isfile, paths))


def _list_companion_files(path: Path) -> list[Path]:
    for suffix, companion_suffixes in _COMPANION_SUFFIXES.items():
        if path.name.lower().endswith(suffix):
            stem = path.name[: -len(suffix)]
            return [
                path.with_name(stem + spelling)
                for companion_suffix in companion_suffixes
                for spelling in (companion_suffix, companion_suffix.upper())
            ]
    is_detached_header = path.suffix.lower() in (".mhd", ".nhdr") and path.is_file()
    return _list_detached_data_files(path) if is_detached_header else []


def _list_detached_data_files(path: Path) -> list[Path]:
    """Return the data files that the MetaImage or NRRD header `path` names."""
    with path.open("rb") as file:
        header = file.read(MAX_HEADER_BYTES)
    if field := _DATA_FILE_FIELD.search(header):
        with suppress(ValueError, TypeError):  # The reader reports an invalid pattern.
            return list_data_files(path, os.fsdecode(field[1].strip()), os.fsdecode(header[field.end() :]).splitlines())
    return []


def get_file_signature(path: Path) -> tuple[int, int, int, int]:
    """Return the size, modification time, status change time and inode of a file.

    The last two change when a file is replaced by another of equal size and modification time.
    """
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of a file's bytes, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_fingerprint(description: object) -> str:
    """Return the SHA-256 of a JSON-serialisable `description`. The order of dictionary keys does not count."""
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()


class DigestCache:
    """Content digests of inputs, stored in `cache_path` so that a rerun reads only the files that have changed."""

    def __init__(self, cache_path: Path | None = None) -> None:
        self._cache_path = cache_path
        self._entries: dict[str, list[object]] = {}  # The signature and then the digest, by absolute path
        self._is_modified = False
        if cache_path is not None:
            self.load_entries(cache_path)

    def load_entries(self, cache_path: Path) -> None:
        """Add the entries of a stored cache, for the files that have none."""
        with suppress(OSError, ValueError, TypeError):  # A missing or corrupt cache only costs time.
            stored = {key: list(entry) for key, entry in dict(json.loads(cache_path.read_bytes())).items()}
            self._entries = stored | self._entries

    def get_digests(self, sources: Iterable[PathLike]) -> list[str]:
        """Return the content digest of each source (see `list_input_files`), or "" if it cannot be read."""
        digests = map_in_threads(self._get_source_digest, sources)
        if self._is_modified and self._cache_path is not None:
            with write_atomically(self._cache_path) as temporary_path:
                temporary_path.write_text(json.dumps(self._entries))
            self._is_modified = False
        return digests

    def _get_source_digest(self, source: PathLike) -> str:
        try:
            digests = [self._get_file_digest(path) for path in list_input_files(source)]
        except OSError:  # The reader of this input reports the cause.
            return ""
        if digests and (series := split_series_selector(to_path(source))[1]):
            digests.append(series)
        return compute_fingerprint(digests) if len(digests) > 1 else "".join(digests)

    def _get_file_digest(self, path: Path) -> str:
        key = str(path.absolute())
        now_ns = time.time_ns()
        signature = get_file_signature(path)
        entry = self._entries.get(key, [])
        if tuple(entry[:-1]) == signature:
            return str(entry[-1])
        digest = compute_file_digest(path)
        _, _, status_change_ns, _ = signature
        if now_ns - status_change_ns > _MIN_CACHED_AGE_NS:
            self._entries[key] = [*signature, digest]
            self._is_modified = True
        return digest
