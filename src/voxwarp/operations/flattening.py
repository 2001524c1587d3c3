"""Evaluation of an inverse or composite transform as one displacement field."""

import logging

import numpy as np

from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import compute_inverse_consistency_error, invert, trace_points
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.kernels.backend import Backend

_ERROR_SAMPLE_COUNT = 20_000

logger = logging.getLogger(__name__)


def flatten_transform(transform: Transform, grid: Grid, backend: Backend, is_exported: bool) -> Affine | Dense:
    """Return `transform` as one matrix, or as one displacement field on `grid`.

    The inverse-consistency error of an inverted or composed field is logged. It is sampled at voxel centres, unless the
    field `is_exported`: other tools also interpolate it between them.
    """
    if isinstance(transform, Affine):
        return transform
    field = transform.on(grid, backend)
    if not isinstance(transform, Dense) and logger.isEnabledFor(logging.INFO):
        voxels = np.random.default_rng(0).uniform(0, np.array(grid.shape) - 1, (_ERROR_SAMPLE_COUNT, 3))
        points = grid.to_world(voxels if is_exported else voxels.round())
        errors_mm = compute_inverse_consistency_error(invert(transform), points, *trace_points(field, points))
        if len(errors_mm):
            logger.info(
                "Inverse-consistency error: mean %.2g mm, 99.9th percentile %.2g mm.",
                errors_mm.mean(),
                np.percentile(errors_mm, 99.9),
            )
    return field
