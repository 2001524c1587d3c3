"""DICOM files and directories. This module recognises them; the others import pydicom, and load on first use."""

import os
from pathlib import Path

from voxwarp.io.files import path_exists
from voxwarp.io.images.conversion import ReadOptions
from voxwarp.io.images.stored import StoredImage

SUFFIXES = (".dcm", ".ima", ".dicom")
SIGNATURE = b"DICM"
SIGNATURE_OFFSET = 128

_SERIES_SEPARATOR = "#"


def has_signature(path: Path) -> bool:
    """Return whether `path` is a DICOM file, other than the index of a medium. Scanners often write no suffix."""
    if path.name.upper() == "DICOMDIR" or not path.is_file() or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        return file.read(SIGNATURE_OFFSET + len(SIGNATURE))[SIGNATURE_OFFSET:] == SIGNATURE


def split_series_selector(path: Path) -> tuple[Path, str | None]:
    """Return the directory and the series of `DIRECTORY#SERIES`. Any other `path` is returned with None."""
    name, _, series = path.name.rpartition(_SERIES_SEPARATOR)
    if name and series and not path_exists(path) and path_exists(path.parent / name):
        return path.parent / name, series
    return path, None


def open_path(path: Path, options: ReadOptions) -> StoredImage:
    """Open a DICOM file, or one series of the files directly in a directory."""
    from voxwarp.io.images.dicom.volumes import open_series

    return open_series(path, options)
