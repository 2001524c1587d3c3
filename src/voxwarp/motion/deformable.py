"""Deformable registration of the phases of a cine series or a 4-D CT to one reference.

There is no linear stage: the phases share the scanner's coordinates, and it would move the static anatomy with the
moving organ.
"""

from dataclasses import replace

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.image import Image
from voxwarp.geometry.transform import Affine, AffineAndField, Dense
from voxwarp.kernels import cpu
from voxwarp.motion.estimator import IDENTITY, VolumeFit
from voxwarp.optimization.deformable import DeformableObjective, bind_similarity_term, optimize_deformation
from voxwarp.optimization.fold_correction import remove_folds
from voxwarp.optimization.schedule import build_schedule, compute_working_spacing
from voxwarp.preprocessing.pyramid import preprocess_image
from voxwarp.similarity.lncc import LNCC

_SMOOTHNESS = 2  # Relative to the default of a registration between subjects


class DeformableEstimator:
    """A `MotionEstimator` that evaluates LNCC in `mask`, or everywhere."""

    def __init__(self, reference: Image, mask: Image | None) -> None:
        if mask is not None:
            reference = replace(reference, data=np.where(mask.data, reference.data, np.float32(np.nan)))
        self._grid = reference.grid
        self._reference = preprocess_image(reference)

    def fit_volume(self, volume: Image, initial: Affine | Dense) -> VolumeFit:
        """Implement `MotionEstimator.fit_volume`."""
        try:
            moving = preprocess_image(volume, self._grid)
        except InputError:  # It is blank.
            return VolumeFit(initial, is_aligned=False)
        grid = self._grid
        start = initial.to_affine_and_field() if isinstance(initial, Dense) else AffineAndField(grid, None, IDENTITY)
        spacing = compute_working_spacing(self._reference, moving, "default")
        schedule = build_schedule(self._reference.foreground_bounds, spacing, "default", _SMOOTHNESS)
        # The whole field is regularised, not only its change. Otherwise errors would accumulate from phase to phase.
        objective = DeformableObjective(bind_similarity_term(self._reference, moving, LNCC, start))
        fitted = optimize_deformation(objective, start, schedule, spacing)
        upsampled = AffineAndField(grid, fitted.resample_field(grid), IDENTITY)
        remove_folds(upsampled, cpu)
        return VolumeFit(upsampled.on(grid))
