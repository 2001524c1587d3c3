"""The affine alignment of a pair, including pairs in which only one image is skull-stripped."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from voxwarp.geometry.alignment import compute_header_affine
from voxwarp.geometry.grid import build_affine
from voxwarp.geometry.transform import Affine
from voxwarp.optimization.affine import LinearTransformType, optimize_affine, refine_affine
from voxwarp.preprocessing.masking import (
    compute_solidity,
    compute_tissue_volume,
    is_skull_stripped,
    mask_background,
    mask_background_and_outline,
)
from voxwarp.preprocessing.pyramid import FOREGROUND_THRESHOLD, TISSUE_THRESHOLD, ImagePyramid
from voxwarp.preprocessing.shading import remove_image_shading
from voxwarp.similarity.metric import SimilarityMetric
from voxwarp.similarity.pair_statistics import PairStatistics, compute_coarse_spacing

_MIN_TISSUE_VOLUME_RATIO = 1.3  # A head has about 1.5 times the volume of its brain.
_MIN_UNMATCHED_TISSUE_FRACTION = 0.15
_MIN_CONVINCING_LNCC = 0.25  # Of the interiors. It is about 0.1 by chance.
_MIN_SOLIDITY = 0.88
_INITIAL_SCALE = 0.85  # The width of a brain, relative to that of its head
_MIN_INTERIOR_GAIN = 1.3
_MIN_SHADING_GAIN = 0.03


@dataclass(frozen=True)
class AffineAlignment:
    """Two images and the linear transform between them."""

    fixed: ImagePyramid
    moving: ImagePyramid
    linear: Affine
    # The image whose background is marked as missing, because the other image has tissue there
    masked_role: Literal["fixed", "moving"] | None = None

    def compute_statistics(self, spacing: float) -> PairStatistics:
        """Return the statistics of the aligned pair, on voxels of `spacing` mm or coarser."""
        coarse_spacing = compute_coarse_spacing(self.fixed, self.moving, spacing)
        return PairStatistics.from_pair(self.fixed, self.moving, self.linear, coarse_spacing)


def estimate_affine(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    transform_type: LinearTransformType | None,
    metric: SimilarityMetric,
    spacing: float,
    initial: Affine | None,
) -> AffineAlignment:
    """Return the alignment from `initial` or from a global search. Without a `transform_type`, `initial` is kept."""

    def fit_transform(fixed_image: ImagePyramid, moving_image: ImagePyramid) -> Affine:
        if transform_type:
            return optimize_affine(fixed_image, moving_image, transform_type, metric, spacing, initial)
        assert initial is not None
        return initial

    unmasked = AffineAlignment(fixed, moving, fit_transform(fixed, moving))
    coarse_spacing = compute_coarse_spacing(fixed, moving, spacing)
    masked = _mask_stripped_image(unmasked, coarse_spacing)
    if masked is None:
        return unmasked
    # A brain's outline fits a scalp as well as a brain, so only the interior can select the transform.
    refitted = replace(masked, linear=fit_transform(masked.fixed, masked.moving))
    if refitted.compute_statistics(spacing).interior_lncc >= unmasked.compute_statistics(spacing).interior_lncc:
        masked = refitted
    if transform_type == "affine" and fixed.grid.ndim == 3:
        masked = _refit_from_interior(masked, coarse_spacing)
    unmasked = replace(unmasked, linear=masked.linear)
    statistics = unmasked.compute_statistics(spacing)
    stripped, whole = statistics.fixed, statistics.moved
    if masked.masked_role == "moving":
        stripped, whole = whole, stripped
    unmatched_count = ((whole > TISSUE_THRESHOLD) & (stripped < FOREGROUND_THRESHOLD)).sum()
    unmatched_fraction = unmatched_count / max(int((stripped > TISSUE_THRESHOLD).sum()), 1)
    return masked if unmatched_fraction > _MIN_UNMATCHED_TISSUE_FRACTION else unmasked


def remove_unequal_shading(alignment: AffineAlignment, spacing: float) -> AffineAlignment:
    """Return `alignment` without the shading of its images if they then correlate better. Equal shading is harmless."""
    statistics = alignment.compute_statistics(spacing)
    if statistics.correlation < statistics.shaded_correlation + _MIN_SHADING_GAIN:
        return alignment
    return replace(
        alignment, fixed=remove_image_shading(alignment.fixed), moving=remove_image_shading(alignment.moving)
    )


def prefer_header_affine(alignment: AffineAlignment, spacing: float) -> AffineAlignment:
    """Return the headers' alignment if the fit is within a fraction of a voxel of it, and has a larger squared error.

    The optimum of LNCC is a few hundredths of a voxel off, even for two equal images.
    """
    fixed = alignment.fixed
    header = replace(alignment, linear=Affine(compute_header_affine(fixed.grid, alignment.moving.grid)))
    corners = fixed.foreground_bounds.corners
    if np.abs(header.linear(corners) - alignment.linear(corners)).max() > fixed.grid.spacing.max() / 2:
        return alignment
    return min(header, alignment, key=lambda candidate: candidate.compute_statistics(spacing).mean_squared_error)


def may_have_fitted_scalp(alignment: AffineAlignment) -> bool:
    """Return whether one image may be a stripped brain, and the interiors match too poorly to trust the transform."""
    images = alignment.fixed, alignment.moving
    spacing = compute_coarse_spacing(*images, alignment.fixed.grid.finest_spacing)
    if not any(compute_solidity(image) > _MIN_SOLIDITY and is_skull_stripped(image, spacing) for image in images):
        return bool(alignment.masked_role)
    return alignment.compute_statistics(spacing).interior_lncc < _MIN_CONVINCING_LNCC


def _mask_stripped_image(alignment: AffineAlignment, spacing: float) -> AffineAlignment | None:
    """Return `alignment` with the background of a skull-stripped image masked, if the other image may be a head.

    A head usually has more tissue. A small or cropped one may not, and then shows only in a poor match.
    """
    fixed, moving = alignment.fixed, alignment.moving
    volume_ratio = compute_tissue_volume(moving, spacing) / compute_tissue_volume(fixed, spacing)
    if 1 / _MIN_TISSUE_VOLUME_RATIO <= volume_ratio <= _MIN_TISSUE_VOLUME_RATIO:
        if fixed.grid.ndim == 2 or not may_have_fitted_scalp(alignment):
            return None
        is_fixed_smaller = compute_solidity(fixed) > compute_solidity(moving)
    else:
        is_fixed_smaller = volume_ratio > 1
    if not is_skull_stripped(fixed if is_fixed_smaller else moving, spacing):
        return None
    if is_fixed_smaller:
        return replace(alignment, fixed=mask_background(fixed), masked_role="fixed")
    return replace(alignment, moving=mask_background(moving), masked_role="moving")


def _refit_from_interior(alignment: AffineAlignment, spacing: float) -> AffineAlignment:
    """Repeat the affine fit with the skull-stripped image scaled by `_INITIAL_SCALE`, and return the better result.

    With low tissue contrast, coarse levels align the brain boundary to the scalp.
    """
    is_inverted = alignment.masked_role == "moving"
    stripped, whole = (alignment.moving, alignment.fixed) if is_inverted else (alignment.fixed, alignment.moving)
    to_whole = alignment.linear.inverse if is_inverted else alignment.linear
    scaling = build_affine(_INITIAL_SCALE * np.eye(3), (1 - _INITIAL_SCALE) * stripped.foreground_bounds.centre)
    refitted = refine_affine(mask_background_and_outline(stripped), whole, spacing, Affine(to_whole.matrix @ scaling))
    candidate = replace(alignment, linear=refitted.inverse if is_inverted else refitted)
    min_lncc = _MIN_INTERIOR_GAIN * alignment.compute_statistics(spacing).interior_lncc
    return candidate if candidate.compute_statistics(spacing).interior_lncc > min_lncc else alignment
