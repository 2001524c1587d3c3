"""The hypotheses about a pair's deformation that a plan proposes: its scale, its regularisation, or none at all."""

from dataclasses import dataclass, replace
from functools import partial

from voxwarp.optimization.regularizer import GAUSSIAN_REGULARIZER
from voxwarp.optimization.schedule import (
    build_combined_schedule,
    build_texture_schedule,
    damp_finest_level,
    narrow_coarse_windows,
    scale_iterations,
)
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.stages import DeformableFit, LinearOnly
from voxwarp.similarity.combined import COMBINED_METRICS
from voxwarp.similarity.lncc import LNCC, NOISE_TOLERANT_LNCC
from voxwarp.similarity.metric import SimilarityMetric
from voxwarp.similarity.mutual_information import MUTUAL_INFORMATION

_MIN_TEXTURE_SIMILARITY = 0.72  # Only two scans of one subject share this much detail.
# The combined metric is cheap on a slice, and costly on a volume.
_SLICE_EFFORT = partial(scale_iterations, 2)
_VOLUME_EFFORT = partial(scale_iterations, 0.66)


@dataclass(frozen=True)
class Hypothesis:
    """A candidate for the deformation. Its two conditions stop the competition early.

    Attributes:
        name: The name under which results record it.
        fit: The stage that estimates the transform under this hypothesis.
        prior: The fraction of its similarity that is added to its score.
        required_leader: It is tried only while the hypothesis of this name leads.
        min_similarity: It is tried only if the leader's held-out similarity is above this.
    """

    name: str
    fit: DeformableFit | LinearOnly
    prior: float = 0
    required_leader: str | None = None
    min_similarity: float = 0


def propose_hypotheses(config: RegistrationConfig, metric: SimilarityMetric) -> tuple[Hypothesis, ...]:
    """Return the hypotheses in the order in which they are tried."""
    fit = DeformableFit(metric, config.regularizer, config.preset, smoothness=1)
    return tuple(_propose_for_similar_images(fit) if metric is LNCC else _propose_for_dissimilar_images(fit, config))


def _propose_for_similar_images(fit: DeformableFit) -> list[Hypothesis]:
    flexible = replace(fit, metric=NOISE_TOLERANT_LNCC, schedule_modifiers=(narrow_coarse_windows,))
    smooth = replace(fit, smoothness=1.5, schedule_modifiers=(damp_finest_level,))
    preserves_edges = fit.regularizer == GAUSSIAN_REGULARIZER
    sliding = replace(flexible, schedule_modifiers=(build_texture_schedule,), preserves_edges=preserves_edges)
    return [
        Hypothesis("flexible", flexible),
        Hypothesis("smooth", smooth, prior=0.013),
        # Its advantage lies mostly on finer levels than those that are scored.
        Hypothesis("sliding", sliding, prior=0.007, min_similarity=_MIN_TEXTURE_SIMILARITY),
    ]


def _propose_for_dissimilar_images(fit: DeformableFit, config: RegistrationConfig) -> list[Hypothesis]:
    # The criterion favours the combined metric, whose terms it shares, so the other hypotheses get a prior.
    prior = 0.07 if fit.metric is MUTUAL_INFORMATION else 0
    if fit.metric is MUTUAL_INFORMATION:
        hypotheses = [Hypothesis("flexible", fit, prior)]
        fit = replace(fit, metric=COMBINED_METRICS[3], schedule_modifiers=(build_combined_schedule, _VOLUME_EFFORT))
    else:
        scale_effort = _SLICE_EFFORT if fit.metric is COMBINED_METRICS[2] else _VOLUME_EFFORT
        fit = replace(fit, schedule_modifiers=(build_combined_schedule, scale_effort))
        hypotheses = [Hypothesis("flexible", fit)]
    hypotheses += [
        Hypothesis("smooth", replace(fit, smoothness=1.6)),
        Hypothesis("stiff", replace(fit, smoothness=7), prior=-0.02, required_leader="smooth"),
    ]
    if config.restrict:  # The caller knows of a distortion.
        return hypotheses
    hypotheses.append(Hypothesis("linear", LinearOnly(config.preset), prior))
    if config.linear_transform_type == "affine":
        # Where no deformation helps, a change of scale mostly matches one modality's outline to another's.
        rigid = LinearOnly(config.preset, is_rigid=True)
        hypotheses.append(Hypothesis("rigid", rigid, prior + 0.05, required_leader="linear"))
    return hypotheses
