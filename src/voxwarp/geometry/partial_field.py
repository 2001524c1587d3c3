"""Displacement fields in which some voxels have no match in the moving space, as ANTs and SPM write them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import compose_transforms, list_steps
from voxwarp.geometry.fields import compute_affine_vectors, fit_affine_matrix
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import Image
from voxwarp.geometry.resample import resample
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.kernels.backend import Backend, FloatArray

_OUTSIDE_DISPLACEMENT_MM = 1e6  # It moves a point out of any image.


@dataclass(frozen=True, eq=False, repr=False)
class PartialField(Dense):
    """A field that equals its linear part at the voxels of the (Z, Y, X) `unmatched_mask`.

    So it can be inverted and differentiated. Only `exclude_unmatched_voxels` treats those voxels differently.
    """

    unmatched_mask: NDArray[np.bool_]

    @classmethod
    def from_mask(cls, grid: Grid, vectors: FloatArray, unmatched_mask: NDArray[np.bool_]) -> "PartialField":
        """Return the field of the (3, Z, Y, X) `vectors`, which are modified in place."""
        np.copyto(vectors, np.nan, where=unmatched_mask)
        matrix = fit_affine_matrix(vectors, grid)
        np.copyto(vectors, compute_affine_vectors(matrix, grid), where=unmatched_mask)
        return cls(grid, vectors, Affine(matrix), unmatched_mask)


def exclude_unmatched_voxels(field: Affine | Dense, transform: Transform, backend: Backend) -> Affine | Dense:
    """Return `field`, which samples `transform`, with every voxel that has no match mapped outside any image."""
    steps = list_steps(transform)
    for index, step in enumerate(steps):
        if isinstance(step, PartialField) and isinstance(field, Dense):
            mask_image = Image.from_array(step.unmatched_mask[None].view(np.uint8), step.grid)
            to_step = compose_transforms(*steps[:index])
            mask = resample(mask_image, to_step, field.grid, "nearest", backend).array
            field = Dense(field.grid, field.volume + backend.to_device(mask) * _OUTSIDE_DISPLACEMENT_MM, field.linear)
    return field
