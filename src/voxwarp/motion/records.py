"""What is kept of each volume's fit. A displacement field goes to its file at once, so that memory stays constant."""

from pathlib import Path

import numpy as np

from voxwarp.evaluation.regularity import Regularity, compute_regularity
from voxwarp.geometry.base import Transform
from voxwarp.geometry.fields import fit_affine_matrix
from voxwarp.geometry.image import Image
from voxwarp.geometry.transform import Dense
from voxwarp.io.transforms import itk
from voxwarp.kernels.backend import FloatArray
from voxwarp.motion.directory import get_field_path
from voxwarp.motion.estimator import VolumeFit


class FitRecords:
    """The fits of a series to a reference with the foreground `mask`. Fields are written to `directory`, if any.

    Attributes:
        is_aligned: For each volume, `VolumeFit.is_aligned`.
        matrices: For each volume, its 4×4 matrix, or the one that best fits its field.
        transforms: The transforms that were not written.
    """

    def __init__(self, mask: Image, is_deformable: bool, directory: Path | None) -> None:
        self._mask = mask
        self._is_deformable = is_deformable
        self._directory = directory
        self._regularities: list[Regularity] = []
        self.is_aligned: list[bool] = []
        self.matrices: list[FloatArray] = []
        self.transforms: list[Transform] = []

    def add_fit(self, fit: VolumeFit) -> None:
        """Record the fit of the next volume."""
        if self._is_deformable:
            self._add_field(fit.transform.on(self._mask.grid))
        else:
            self.transforms.append(fit.transform)
            self.matrices.append(fit.transform.linear.matrix)
        self.is_aligned.append(fit.is_aligned)

    def _add_field(self, field: Dense) -> None:
        if self._directory is None:
            self.transforms.append(field)
        else:
            itk.write_field(field, get_field_path(self._directory, len(self.matrices)))
        self.matrices.append(fit_affine_matrix(field.vectors, field.grid))
        self._regularities.append(compute_regularity(field.to_affine_and_field(), self._mask.array[0] > 0))

    def get_regularity_columns(self) -> dict[str, FloatArray]:
        """Return the columns of the motion table that only displacement fields have."""
        names = ("folded_percent", "sd_log_j") if self._is_deformable else ()
        return {name: np.array([getattr(regularity, name) for regularity in self._regularities]) for name in names}
