"""The result of a motion correction."""

from dataclasses import dataclass
from typing import Any

from voxwarp.geometry.image import Image
from voxwarp.kernels.backend import FloatArray
from voxwarp.motion.directory import MotionTransforms


@dataclass(frozen=True, eq=False, repr=False)
class MotionCorrection(MotionTransforms):
    """The result of `correct_motion`. `apply` takes it as a transform.

    Attributes:
        transforms: For each volume, the `Affine` or `Dense` from the reference to that volume.
        reference_grid: The grid of the reference and of the corrected series.
        series_grid: The grid of the uncorrected series.
        corrected: The corrected series in float32: an array for an array, and otherwise a nibabel image.
        reference: The `Image` to which the volumes were aligned.
        confounds: The columns of motion.tsv, by name.
        bvecs: The rotated (3, N) b-vectors, or None.
        summary: The content of summary.json, without the keys that describe the directory.
    """

    corrected: Any
    reference: Image
    confounds: dict[str, FloatArray]
    bvecs: FloatArray | None
    summary: dict[str, Any]

    def __repr__(self) -> str:
        return f"MotionCorrection({self.summary['transform']}, {len(self.transforms)} volumes of {self.series_grid})"
