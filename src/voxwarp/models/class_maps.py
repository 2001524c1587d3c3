"""Comparing two images by a network's segmentations, which no contrast or surrounding tissue changes."""

from dataclasses import dataclass

import numpy as np

from voxwarp.geometry.grid import build_affine
from voxwarp.geometry.transform import Affine
from voxwarp.optimization.affine import LinearTransformType, refine_affine
from voxwarp.preprocessing.pyramid import ImagePyramid
from voxwarp.similarity.mse import MSE

_SLICE_STRIDE = 4  # `compute_detail_correlation` samples every fourth slice.


@dataclass(frozen=True)
class ClassMaps:
    """The embedded class probabilities of the fixed and the moving image, each in its image's space."""

    fixed: ImagePyramid
    moving: ImagePyramid

    def fit_linear_transform(self, transform_type: LinearTransformType, initial: Affine, spacing: float) -> Affine:
        """Return the transform near `initial` that best overlaps the segmentations, on voxels of `spacing` mm."""
        if transform_type == "rigid":
            left, _, right = np.linalg.svd(initial.matrix[:3, :3])
            rotation = left @ right
            centre = self.fixed.grid.centre
            initial = Affine(build_affine(rotation, initial(centre) - rotation @ centre))
        return refine_affine(self.fixed, self.moving, spacing, initial, transform_type, MSE)

    def compute_detail_correlation(self, linear: Affine) -> float:
        """Return the correlation of the maps' second derivatives under `linear`.

        Any two subjects share the large structures, but only one subject's images share the positions of their borders.
        """
        backend = self.fixed.backend
        grid = self.fixed.grid.with_spacing(self.fixed.grid.spacing * (1, 1, _SLICE_STRIDE))
        volumes = self.fixed.finest_level.resample(grid, backend).volume, self.moving.warp(linear, grid)
        fixed, moved = (
            backend.to_host(volume[..., 2:] - 2 * volume[..., 1:-1] + volume[..., :-2]) for volume in volumes
        )
        is_missing = np.isnan(fixed[0] + moved[0])
        fixed[:, is_missing] = moved[:, is_missing] = 0
        return float(np.vdot(fixed, moved) / (np.linalg.norm(fixed) * np.linalg.norm(moved) + 1e-12))
