"""The evaluation of a registration: similarity, regularity, label overlap and the quality-control metrics."""

from dataclasses import dataclass, replace

import numpy as np

from voxwarp.evaluation.overlap import compute_dice, find_unmatched_labels
from voxwarp.evaluation.quality_control import LNCC_EPSILON, MIN_LNCC_RATIO, QualityMetrics
from voxwarp.evaluation.regularity import Regularity, compute_regularity
from voxwarp.evaluation.volume_change import ExtremeRegion, find_extreme_region
from voxwarp.geometry.alignment import compute_header_affine
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.image import LabelMap
from voxwarp.geometry.transform import Affine, AffineAndField, Dense
from voxwarp.kernels.backend import Backend, DeviceArray, FloatArray
from voxwarp.optimization.affine_initialization import AffineAlignment, estimate_affine
from voxwarp.optimization.alignment_competition import select_alignment
from voxwarp.optimization.criterion import HypothesisScore
from voxwarp.optimization.mirror import fit_mirrored_alignment
from voxwarp.optimization.schedule import compute_affine_spacing, compute_working_spacing
from voxwarp.preprocessing.pyramid import FOREGROUND_THRESHOLD, TISSUE_THRESHOLD, ImagePyramid
from voxwarp.registration.estimate import TransformEstimate
from voxwarp.registration.schema import DiceScores, SimilarityScores
from voxwarp.similarity.lncc import LNCC
from voxwarp.similarity.pair_statistics import PairStatistics, compute_coarse_spacing

_BASELINE_OFFSETS = ((3, 3), (-3, 3))  # In coarse voxels, along the two longest axes of the fixed foreground
_MIN_LINEAR_MATCH_RATIO = 2
_MIN_LOCAL_FIT_LNCC = 0.15  # At or below it, the best affine may be far away, and needs a global search.


@dataclass(frozen=True)
class RegistrationMetrics:
    """All measurements of one registration. `dice` is None without label maps."""

    similarity: SimilarityScores
    regularity: Regularity
    quality: QualityMetrics
    dice: DiceScores | None


def compute_metrics(
    estimate: TransformEstimate, has_affine_stage: bool, labels: tuple[LabelMap, LabelMap] | None
) -> RegistrationMetrics:
    """Return the measurements of `estimate`. They use one resolution and metric for all options, to be comparable."""
    transform = estimate.transform
    fixed, moving = estimate.alignment.fixed, estimate.alignment.moving
    header_affine = Affine(compute_header_affine(fixed.grid, moving.grid))
    spacing = compute_working_spacing(fixed, moving, "default")
    final_transform: AffineAndField | Affine = transform.linear
    regularity = Regularity(0.0, 0.0, 0.0)
    extreme_region = None
    if isinstance(transform, Dense):
        final_transform = transform.to_affine_and_field(fixed.backend)
        foreground = _compute_foreground(fixed, transform.grid)
        regularity = compute_regularity(final_transform, foreground, fixed.backend)
        extreme_region = find_extreme_region(final_transform, foreground, moving.finest_level, fixed.backend)
    lncc_spacing = compute_affine_spacing(fixed, spacing, "default")
    similarity = SimilarityScores(
        before=_compute_foreground_lncc(PairStatistics.from_pair(fixed, moving, header_affine, lncc_spacing)),
        after=_compute_foreground_lncc(PairStatistics.from_pair(fixed, moving, final_transform, lncc_spacing)),
    )
    quality = _compute_quality_metrics(estimate, spacing, has_affine_stage, regularity, extreme_region)
    dice = _compute_dice_scores(labels, header_affine, transform, fixed.backend) if labels else None
    return RegistrationMetrics(similarity, regularity, quality, dice)


def _compute_foreground(pyramid: ImagePyramid, grid: Grid) -> DeviceArray:
    """Return the foreground mask on `grid`, which has the voxels of `pyramid` in any axis order."""
    return pyramid.finest_level.resample(grid, pyramid.backend).volume[0] > FOREGROUND_THRESHOLD / 2


def _compute_foreground_lncc(statistics: PairStatistics) -> float:
    return statistics.compute_mean_lncc(statistics.fixed > FOREGROUND_THRESHOLD)


def _compute_dice_scores(
    labels: tuple[LabelMap, LabelMap], header_affine: Affine, transform: Transform, backend: Backend
) -> DiceScores:
    before, after = compute_dice(*labels, [header_affine, transform], backend)
    return DiceScores(
        before=float(np.mean(list(before.values()))),
        after=float(np.mean(list(after.values()))),
        by_label={str(label): score for label, score in after.items()},
        unmatched_labels=find_unmatched_labels(*labels),
    )


def _compute_quality_metrics(
    estimate: TransformEstimate,
    working_spacing: float,
    has_affine_stage: bool,
    regularity: Regularity,
    extreme_region: ExtremeRegion | None,
) -> QualityMetrics:
    """Measure no similarity that the final deformation has optimised, because it can make unrelated images similar."""
    alignment = replace(estimate.alignment, linear=estimate.transform.linear)
    fixed, moving, linear = alignment.fixed, alignment.moving, alignment.linear
    spacing = compute_coarse_spacing(fixed, moving, working_spacing)
    forward = PairStatistics.from_pair(fixed, moving, linear, spacing)
    backward = PairStatistics.from_pair(moving, fixed, linear.inverse, spacing)
    axes = np.linalg.qr(fixed.grid.directions[:, fixed.grid.spatial_axis_mask])[0]
    rotation_degrees, scales = _decompose_linear_part(linear, axes)
    refitted = alignment if has_affine_stage else _refit_affine(alignment, forward.interior_lncc, spacing)
    baseline_lncc = _compute_baseline_lncc(alignment, axes, spacing)
    probe_score, probe_score_gain = None, 0.0
    if forward.interior_lncc < MIN_LNCC_RATIO * baseline_lncc and not _matches_linearly(refitted, axes, spacing):
        scores = estimate.hypotheses or select_alignment(alignment, working_spacing, is_given=True).scores
        probe_score = _get_alignment_score(scores)
        if not has_affine_stage:
            best_scores = select_alignment(refitted, working_spacing, is_given=False).scores
            probe_score_gain = _get_alignment_score(best_scores) - probe_score

    def compute_gain(other: AffineAlignment) -> float:
        if other is alignment:
            return 1.0
        return other.compute_statistics(spacing).interior_lncc / max(forward.interior_lncc, LNCC_EPSILON)

    volume_ratio = abs(np.linalg.det(refitted.linear.matrix) / np.linalg.det(linear.matrix))
    return QualityMetrics(
        overlap_fraction=max(_compute_overlap_fraction(forward), _compute_overlap_fraction(backward)),
        interior_lncc=forward.interior_lncc,
        baseline_lncc=baseline_lncc,
        probe_score=probe_score,
        probe_score_gain=probe_score_gain,
        mirror_gain=compute_gain(fit_mirrored_alignment(alignment, spacing)),
        rotation_degrees=rotation_degrees,
        scales=scales,
        affine_gain=compute_gain(refitted),
        affine_scale=float(volume_ratio ** (1 / len(scales))),
        folded_percent=regularity.folded_percent,
        sd_log_j=regularity.sd_log_j,
        extreme_region=extreme_region,
    )


def _matches_linearly(alignment: AffineAlignment, axes: FloatArray, spacing: float) -> bool:
    """Return whether an affine suffices for this anatomy, so that a deformation cannot excuse a poor one."""
    baseline_lncc = _compute_baseline_lncc(alignment, axes, spacing)
    return alignment.compute_statistics(spacing).interior_lncc > _MIN_LINEAR_MATCH_RATIO * baseline_lncc


def _get_alignment_score(hypotheses: tuple[HypothesisScore, ...]) -> float:
    return max(hypothesis.score for hypothesis in hypotheses if hypothesis.competition == "alignment")


def _decompose_linear_part(linear: Affine, axes: FloatArray) -> tuple[float, tuple[float, ...]]:
    """Return the rotation angle in degrees and the scales of `linear`, within the span of the orthonormal `axes`."""
    left, scales, right = np.linalg.svd(linear.matrix[:3, :3] @ axes, full_matrices=False)
    cosine = np.clip((np.trace(left @ right @ axes.T) - 1) / 2, -1, 1)
    rotation_degrees = float(np.degrees(np.arccos(cosine))) if len(scales) == 3 else 0.0
    return rotation_degrees, tuple(scales.tolist())


def _refit_affine(alignment: AffineAlignment, interior_lncc: float, spacing: float) -> AffineAlignment:
    initial = alignment.linear if interior_lncc > _MIN_LOCAL_FIT_LNCC else None
    fitted = estimate_affine(alignment.fixed, alignment.moving, "affine", LNCC, spacing, initial)
    return replace(alignment, linear=fitted.linear)


def _compute_baseline_lncc(alignment: AffineAlignment, axes: FloatArray, spacing: float) -> float:
    fixed, moving = alignment.fixed, alignment.moving
    longest_axes = axes[:, np.argsort(fixed.foreground_bounds.extent[fixed.grid.spatial_axis_mask])[-2:]]
    translations = (build_affine(np.eye(3), longest_axes @ offset * spacing) for offset in _BASELINE_OFFSETS)
    transforms = (Affine(alignment.linear.matrix @ translation) for translation in translations)
    values = [PairStatistics.from_pair(fixed, moving, transform, spacing).interior_lncc for transform in transforms]
    return float(np.mean(values))


def _compute_overlap_fraction(statistics: PairStatistics) -> float:
    tissue_mask = statistics.fixed > TISSUE_THRESHOLD
    return int(np.count_nonzero(statistics.overlap_mask & tissue_mask)) / max(int(np.count_nonzero(tissue_mask)), 1)
