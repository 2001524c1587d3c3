"""From the field that a network predicts to a transform."""

import numpy as np

from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Affine, AffineAndField
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, get_namespace
from voxwarp.networks.operations import Batch


def to_affine_and_field(field: Batch, fixed: Grid, moving: Grid, backend: Backend = cpu) -> AffineAndField:
    """Return the transform of a (1, n, *spatial) `field` in array order, from `fixed` voxels to `moving` voxels."""
    xp = get_namespace(field)
    vectors = field[0]
    if len(vectors) == 2:
        vectors = xp.concatenate([xp.zeros_like(vectors[:1]), vectors])[:, None]
    return AffineAndField(fixed, backend.to_device(vectors), Affine(moving.affine @ np.linalg.inv(fixed.affine)))
