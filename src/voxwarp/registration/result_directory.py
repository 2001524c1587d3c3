"""The files of a result directory, and the loading of its summary."""

import re
from pathlib import Path
from typing import Any

import msgspec

from voxwarp.io.files import translate_parse_errors
from voxwarp.io.limits import require_known_format
from voxwarp.io.output_directory import SUMMARY_FILE, DirectoryFormat
from voxwarp.registration.schema import FORMAT_NAME, FORMAT_VERSION, FormatHeader, ResultHeader, Summary

STUDY_FORMAT = "voxwarp-study"
STUDY_FILE = "study.json"  # Marks a directory of many results

MOVED_FILE = "moved.nii.gz"
WARP_FILE = "warp.nii.gz"
LINEAR_FILE = "linear_only.mat"
REPORT_FILE = "report.html"
MOVING_FOR_ITK_FILE = "moving_for_itk.nii.gz"
MOVED_PNG_FILE = "moved.png"
MOVED_TIFF_FILE = "moved.tif"
RESULT_FILE_NAMES = (
    SUMMARY_FILE,
    MOVED_FILE,
    WARP_FILE,
    LINEAR_FILE,
    REPORT_FILE,
    MOVING_FOR_ITK_FILE,
    MOVED_PNG_FILE,
    MOVED_TIFF_FILE,
)
RESULT_FORMAT = DirectoryFormat(FORMAT_NAME, "|".join(map(re.escape, RESULT_FILE_NAMES)))


def parse_summary(directory: Path, stored: dict[str, Any]) -> tuple[ResultHeader, Summary]:
    """Validate the JSON object of the result in `directory`. Raise `InputError` if it is corrupt or too new."""
    with translate_parse_errors(directory / SUMMARY_FILE, "a registration's summary"):
        require_known_format(directory, msgspec.convert(stored, FormatHeader).format_version, FORMAT_VERSION)
        return msgspec.convert(stored, ResultHeader), Summary.from_json(stored)


def load_summary(directory: Path) -> Summary | None:
    """Return the validated summary of the result in `directory`, or None if it holds no result."""
    stored = RESULT_FORMAT.read_summary(directory)
    return None if stored is None else parse_summary(directory, stored)[1]
