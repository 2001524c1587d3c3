"""The files of a motion directory, the schema of its summary.json, and the loading of its transforms.

Each `name` in the schema is a stored key, which must never change.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np

from voxwarp import __version__
from voxwarp.errors import InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.io.files import require_existing_path, translate_parse_errors
from voxwarp.io.limits import require_known_format
from voxwarp.io.output_directory import SUMMARY_FILE, DirectoryFormat
from voxwarp.io.transforms import itk

MotionKind = Literal["rigid", "affine", "deformable"]

FORMAT_VERSION = 1
CORRECTED_FILE = "corrected.nii.gz"
REFERENCE_FILE = "reference.nii.gz"
TRANSFORMS_FILE = "transforms.tfm"
TABLE_FILE = "motion.tsv"
BVECS_FILE = "rotated.bvec"
REPORT_FILE = "report.html"

_FILE_NAMES = (SUMMARY_FILE, CORRECTED_FILE, REFERENCE_FILE, TRANSFORMS_FILE, TABLE_FILE, BVECS_FILE, REPORT_FILE)
MOTION_FORMAT = DirectoryFormat("voxwarp-motion", "|".join([*map(re.escape, _FILE_NAMES), r"warp_\d{4,}\.nii\.gz"]))


class Outlier(msgspec.Struct, frozen=True, kw_only=True):
    """A volume that an analysis may have to censor."""

    index: int = msgspec.field(name="volume")
    reasons: list[str] = msgspec.field(name="reasons")


class MotionSummary(msgspec.Struct, frozen=True, kw_only=True):
    """The typed form of `MotionCorrection.summary`."""

    input_paths: dict[str, str | None] = msgspec.field(name="inputs")  # By role; None for an input in memory
    transform: MotionKind = msgspec.field(name="transform")
    reference: int | Literal["mean", "image"] = msgspec.field(name="reference")
    volume_count: int = msgspec.field(name="volume_count")
    rotation_centre: list[float] = msgspec.field(name="rotation_centre")  # RAS mm
    mean_displacement_mm: float = msgspec.field(name="mean_framewise_displacement")
    max_displacement_mm: float = msgspec.field(name="max_framewise_displacement")
    snr_before: float = msgspec.field(name="temporal_snr_before")  # The median over the foreground
    snr_after: float = msgspec.field(name="temporal_snr_after")
    outliers: list[Outlier] = msgspec.field(name="outliers")
    warnings: list[str] = msgspec.field(name="warnings")
    stage_seconds: dict[str, float] = msgspec.field(name="seconds")


class _Header(msgspec.Struct, frozen=True, kw_only=True):
    """The keys that describe the directory, which `MotionCorrection.summary` omits."""

    format_name: str = msgspec.field(name="format")
    format_version: int = msgspec.field(name="format_version")
    voxwarp_version: str = msgspec.field(name="voxwarp_version")
    reference_grid: dict[str, Any] = msgspec.field(name="reference_grid")
    series_grid: dict[str, Any] = msgspec.field(name="series_grid")
    file_names: list[str] = msgspec.field(name="files")


@dataclass(frozen=True, eq=False, repr=False)
class MotionTransforms:
    """The motion of a series.

    Attributes:
        transforms: For each volume, the transform from the reference to that volume.
        reference_grid: The grid of the reference and of the corrected series.
        series_grid: The grid of the uncorrected series.
    """

    transforms: Sequence[Transform]
    reference_grid: Grid
    series_grid: Grid


@dataclass(frozen=True)
class StoredFields(Sequence[Dense]):
    """The displacement fields of `volume_count` volumes in `directory`. Each access reads one file."""

    directory: Path
    grid: Grid
    volume_count: int

    def __len__(self) -> int:
        return self.volume_count

    def __getitem__(self, index: Any) -> Any:
        selection = range(self.volume_count)[index]
        if isinstance(selection, range):
            return [self[selected] for selected in selection]
        path = require_existing_path(get_field_path(self.directory, selection))
        return itk.read_field(path, self.grid, Affine(np.eye(4)))


def get_field_path(directory: Path, index: int) -> Path:
    """Return the path of the displacement field of the volume `index`."""
    return directory / f"warp_{index:04d}.nii.gz"


def write_summary(directory: Path, summary: MotionSummary, reference_grid: Grid, series_grid: Grid) -> None:
    """Write summary.json, which lists the files that are in `directory`."""
    header = _Header(
        format_name=MOTION_FORMAT.name,
        format_version=FORMAT_VERSION,
        voxwarp_version=__version__,
        reference_grid=reference_grid.to_json(),
        series_grid=series_grid.to_json(),
        file_names=sorted(path.name for path in directory.iterdir()),
    )
    # The format comes first in the file, and the long matrices last.
    stored = {"format": MOTION_FORMAT.name, **msgspec.to_builtins(summary), **msgspec.to_builtins(header)}
    (directory / SUMMARY_FILE).write_text(json.dumps(stored, indent=2) + "\n")


def is_motion_directory(directory: Path) -> bool:
    """Return whether `directory` holds the result of a motion correction."""
    return MOTION_FORMAT.read_summary(directory) is not None


def load_motion_transforms(directory: Path) -> MotionTransforms:
    """Return the transforms in a motion directory, or raise `InputError` if it is corrupt or too new."""
    stored = MOTION_FORMAT.read_summary(directory) or {}
    with translate_parse_errors(directory / SUMMARY_FILE, "the summary of a motion correction"):
        require_known_format(directory, stored["format_version"], FORMAT_VERSION)
        header = msgspec.convert(stored, _Header)
        summary = msgspec.convert(stored, MotionSummary)
        grids = Grid.from_json(header.reference_grid), Grid.from_json(header.series_grid)
    if summary.transform == "deformable":
        return MotionTransforms(StoredFields(directory.absolute(), grids[0], summary.volume_count), *grids)
    path = require_existing_path(directory / TRANSFORMS_FILE)
    transforms = itk.read_affine_list(path)
    if len(transforms) != summary.volume_count:
        raise InputError(
            f"{path}: holds {len(transforms)} transforms, but the series has {summary.volume_count} volumes. "
            "Copy it again, or repeat the motion correction."
        )
    return MotionTransforms(transforms, *grids)
