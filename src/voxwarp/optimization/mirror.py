"""Aligning a pair with left and right swapped. If one of a subject's two scans is mirrored, that matches better."""

from dataclasses import replace

import numpy as np

from voxwarp.geometry.grid import build_affine
from voxwarp.geometry.transform import Affine
from voxwarp.optimization.affine import MULTIMODAL_WINDOW_RADIUS, WINDOW_RADIUS, refine_affine
from voxwarp.optimization.affine_initialization import AffineAlignment
from voxwarp.similarity.lncc import LNCC

# The shrink factor and the window radius of each level. The first finds the plane of symmetry of a tilted head.
_LEVELS = ((4, WINDOW_RADIUS), (2, MULTIMODAL_WINDOW_RADIUS))


def fit_mirrored_alignment(alignment: AffineAlignment, spacing: float) -> AffineAlignment:
    """Return `alignment` after a reflection of the fixed image, and a rigid fit on levels coarser than `spacing` mm."""
    fixed = alignment.fixed
    level = fixed.get_foreground_level(_LEVELS[0][0] * spacing)
    weights = np.nan_to_num(fixed.backend.to_host(level.volume))[0].T + 1e-9
    centroid = level.grid.to_world([np.average(indices, weights=weights) for indices in np.indices(weights.shape)])
    axes = fixed.grid.directions[:, fixed.grid.spatial_axis_mask]
    # In a volume, this is the left-right axis of RAS. A slice is reflected within its plane.
    normal = np.eye(3)[0] if fixed.grid.ndim == 3 else axes[:, abs(axes[0]).argmax()]
    reflection = build_affine(np.eye(3) - 2 * np.outer(normal, normal), 2 * (normal @ centroid) * normal)
    linear = Affine(alignment.linear.matrix @ reflection)
    for shrink_factor, radius in _LEVELS:
        linear = refine_affine(fixed, alignment.moving, shrink_factor * spacing, linear, "rigid", LNCC, radius)
    return replace(alignment, linear=linear)
