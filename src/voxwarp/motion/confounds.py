"""The table of motion parameters and signal changes, with fMRIPrep's columns, and the outlier volumes."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from voxwarp.kernels.backend import FloatArray
from voxwarp.motion.directory import Outlier
from voxwarp.motion.statistics import compute_median

TRANSLATION_COLUMNS = ("trans_x", "trans_y", "trans_z")
ROTATION_COLUMNS = ("rot_x", "rot_y", "rot_z")
DISPLACEMENT_COLUMN = "framewise_displacement"
DVARS_COLUMN = "dvars"

MAX_DISPLACEMENT_MM = 0.5  # fMRIPrep's threshold for censoring a volume
_MAX_DVARS_RATIO = 1.5  # To the median
_HEAD_RADIUS_MM = 50  # Converts rotations to displacements (Power et al., NeuroImage 2012).


def extract_rotations(matrices: FloatArray) -> FloatArray:
    """Return the (N, 3, 3) rotations that are nearest to (N, 4, 4) affine `matrices`, by polar decomposition."""
    left, _, right = np.linalg.svd(matrices[:, :3, :3])
    return left @ right


def compute_confounds(matrices: FloatArray, centre: FloatArray, dvars: FloatArray) -> dict[str, FloatArray]:
    """Return the columns for (N, 4, 4) `matrices`, each read as T(p) = Rz · Ry · Rx · (p - centre) + centre + t."""
    translations = matrices[:, :3, :3] @ centre + matrices[:, :3, 3] - centre
    rotations = extract_rotations(matrices)
    angles = np.column_stack(
        [
            np.arctan2(rotations[:, 2, 1], rotations[:, 2, 2]),
            np.arctan2(-rotations[:, 2, 0], np.hypot(rotations[:, 0, 0], rotations[:, 1, 0])),
            np.arctan2(rotations[:, 1, 0], rotations[:, 0, 0]),
        ]
    )
    displacements = np.abs(np.diff(np.hstack([translations, _HEAD_RADIUS_MM * angles]), axis=0)).sum(1)
    parameters = np.hstack([translations, angles]).T + 0.0  # The sum has no negative zeros.
    columns = dict(zip((*TRANSLATION_COLUMNS, *ROTATION_COLUMNS), parameters, strict=True))
    return columns | {DISPLACEMENT_COLUMN: np.append(np.nan, displacements), DVARS_COLUMN: dvars}


def find_outliers(confounds: Mapping[str, FloatArray], is_aligned: Sequence[bool], is_linear: bool) -> list[Outlier]:
    """Return the volumes that failed to align or changed abruptly. Deformable motion has no displacement limit."""
    dvars = confounds[DVARS_COLUMN]
    masks = {
        "not_aligned": np.logical_not(is_aligned),
        DISPLACEMENT_COLUMN: is_linear & (confounds[DISPLACEMENT_COLUMN] > MAX_DISPLACEMENT_MM),
        DVARS_COLUMN: dvars > compute_dvars_threshold(dvars),
    }
    return [
        Outlier(index=index, reasons=[reason for reason, mask in masks.items() if mask[index]])
        for index in np.flatnonzero(np.any(list(masks.values()), 0)).tolist()
    ]


def compute_dvars_threshold(dvars: FloatArray) -> float:
    """Return the value above which a volume is an outlier."""
    return _MAX_DVARS_RATIO * compute_median(dvars[1:])


def write_confounds(confounds: Mapping[str, FloatArray], path: Path) -> None:
    """Write a tab-separated table, with BIDS's n/a for NaN."""
    rows = np.column_stack(list(confounds.values())).tolist()
    lines = ["\t".join(confounds), *("\t".join(f"{value:.8g}" for value in row).replace("nan", "n/a") for row in rows)]
    path.write_text("\n".join(lines) + "\n")
