"""Selecting the similarity metric of a pair, from its statistics after a coarse probe registration."""

from dataclasses import dataclass

from voxwarp.geometry.transform import AffineAndField
from voxwarp.optimization.affine_initialization import AffineAlignment
from voxwarp.optimization.deformable import DeformableObjective, bind_similarity_term, optimize_deformation
from voxwarp.optimization.schedule import LevelSchedule
from voxwarp.similarity.combined import COMBINED_METRICS
from voxwarp.similarity.lncc import LNCC
from voxwarp.similarity.metric import SimilarityMetric
from voxwarp.similarity.mutual_information import MUTUAL_INFORMATION
from voxwarp.similarity.pair_statistics import PairStatistics, compute_coarse_spacing

_PROBE_SCHEDULE = [
    LevelSchedule(shrink_factor=factor, iteration_count=8, window_radius=0, update_sigma=1.2, field_sigma=1.1)
    for factor in (2, 1)
]
_MONOMODAL_CORRELATION = 0.88
_MIN_SIMILARITY_FOR_ONE_METRIC = 0.43  # Below it, or in a slice, each metric alone has too many false optima.
# The fraction of the variance that some function explains and an increasing line does not, by number of dimensions.
# A slice has fewer samples, and its structures differ more between subjects.
_MIN_NONLINEAR_VARIANCE = {2: 0.15, 3: 0.05}


@dataclass(frozen=True)
class MetricSelection:
    """A metric, and the regularisation that it needs."""

    metric: SimilarityMetric
    smoothness: float | None = None  # A multiple of the default, if it is known without a competition


def select_metric(
    alignment: AffineAlignment, probe: AffineAndField, probe_similarity: float, spacing: float
) -> SimilarityMetric:
    """Return LNCC or mutual information for a pair that one of them describes well, and otherwise their combination.

    `probe_similarity` is the held-out similarity under the coarse deformation `probe`.
    """
    images = alignment.fixed, alignment.moving
    statistics = PairStatistics.from_pair(*images, probe, compute_coarse_spacing(*images, spacing))
    if statistics.correlation > _MONOMODAL_CORRELATION:
        return LNCC
    if alignment.fixed.grid.ndim == 2 or probe_similarity < _MIN_SIMILARITY_FOR_ONE_METRIC:
        return COMBINED_METRICS[alignment.fixed.grid.ndim]
    return LNCC if is_monomodal(alignment, spacing) else MUTUAL_INFORMATION


def is_monomodal(alignment: AffineAlignment, spacing: float) -> bool:
    """Return whether the intensities of the images are related by an increasing line, apart from their shading."""
    if alignment.compute_statistics(spacing).correlation > _MONOMODAL_CORRELATION:
        return True
    statistics = _run_probe_registration(alignment, spacing)
    nonlinear_variance = statistics.correlation_ratio - max(statistics.correlation, 0) ** 2
    return nonlinear_variance < _MIN_NONLINEAR_VARIANCE[alignment.fixed.grid.ndim]


def _run_probe_registration(alignment: AffineAlignment, spacing: float) -> PairStatistics:
    """Return the statistics of the pair after a coarse, smooth deformation by mutual information."""
    fixed, moving = alignment.fixed, alignment.moving
    coarse_spacing = compute_coarse_spacing(fixed, moving, spacing)
    initial = AffineAndField(fixed.grid, None, alignment.linear)
    objective = DeformableObjective(bind_similarity_term(fixed, moving, MUTUAL_INFORMATION, initial))
    transform = optimize_deformation(objective, initial, _PROBE_SCHEDULE, coarse_spacing)
    return PairStatistics.from_pair(fixed, moving, transform, coarse_spacing)
