"""The plan of a registration: which stages follow the initialisation, and the one loop that runs them."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import AffineAndField
from voxwarp.models.refinement import RefinementConfig
from voxwarp.optimization.metric_selection import MetricSelection
from voxwarp.optimization.schedule import (
    build_fine_tuning_schedule,
    reuse_feature_gradients,
    select_finest_level,
    shorten_finest_level,
)
from voxwarp.registration import stages
from voxwarp.registration.competition import DeformationCompetition
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.hypotheses import propose_hypotheses
from voxwarp.registration.initialization import Initialization
from voxwarp.registration.stages import PipelineState, Stage
from voxwarp.runtime.progress import AdvanceCallback, StageTimer
from voxwarp.similarity.lncc import LNCC
from voxwarp.similarity.mse import MSE
from voxwarp.similarity.mutual_information import MUTUAL_INFORMATION

if TYPE_CHECKING:
    from voxwarp.models.model import Model

_SAME_SUBJECT_SMOOTHNESS = 12
# For a field that comes without settings of its own: the caller's, or that of a model without refinement
_DEFAULT_REFINEMENT = RefinementConfig(regularize_residual_only=True)


def build_plan(
    config: RegistrationConfig, selection: MetricSelection, model: "Model | None", has_initial_field: bool = False
) -> list[Stage]:
    """Return the stages of a registration. It is a pure function, and the plan of a linear transform is empty."""
    if config.transform != "deformable":
        return []
    if config.same_subject:
        plan = _plan_symmetric_fit(config, selection)
    elif not model and _has_hypotheses(config, selection):
        plan = [DeformationCompetition(propose_hypotheses(config, selection.metric), config.preset, config.smoothness)]
    elif not model:
        plan = _plan_fit(config, selection, _DEFAULT_REFINEMENT if has_initial_field else RefinementConfig())
    else:
        plan = [stages.FieldPrediction(model)]
        if refinement := _select_refinement(config, model):
            plan += [stages.FeatureExtraction(refinement.feature_weight), *_plan_fit(config, selection, refinement)]
    plan.append(stages.FieldUpsampling())
    if config.refine is not False:  # Without refinement, the result is exactly the network's field.
        plan.append(stages.FoldRemoval())
    return plan


def _has_hypotheses(config: RegistrationConfig, selection: MetricSelection) -> bool:
    if selection.smoothness is not None:
        return False
    return selection.metric is LNCC or (config.metric == "auto" and selection.metric is not MSE)


def _select_refinement(config: RegistrationConfig, model: "Model") -> RefinementConfig | None:
    if config.refine is None:
        return model.refinement
    return (model.refinement or _DEFAULT_REFINEMENT) if config.refine else None


def _combine_smoothness(config: RegistrationConfig, selection: MetricSelection, factor: float) -> float:
    """Return the total smoothness. Two reasons for a smoother field do not add up, but a `factor` below 1 applies."""
    return config.smoothness * (max(selection.smoothness or 1, factor) * min(factor, 1))


def _plan_symmetric_fit(config: RegistrationConfig, selection: MetricSelection) -> list[Stage]:
    smoothness = _combine_smoothness(config, selection, _SAME_SUBJECT_SMOOTHNESS)
    return [
        stages.OutlineMasking(config.preset),
        stages.SymmetricAffineFit(config.preset),
        stages.SymmetricDeformableFit(selection.metric, config.regularizer, config.preset, smoothness),
    ]


def _plan_fit(config: RegistrationConfig, selection: MetricSelection, refinement: RefinementConfig) -> list[Stage]:
    smoothness = _combine_smoothness(config, selection, refinement.smoothness)
    fit = stages.DeformableFit(
        selection.metric, config.regularizer, config.preset, smoothness, refinement.regularize_residual_only
    )
    if not refinement.fine_tune:
        return [fit]
    if selection.metric is LNCC:
        modifiers = (reuse_feature_gradients, build_fine_tuning_schedule)
        return [stages.SliceUpsampling(), replace(fit, schedule_modifiers=modifiers)]
    if selection.metric is not MUTUAL_INFORMATION or config.metric != "auto":
        return [stages.SliceUpsampling(), replace(fit, schedule_modifiers=(reuse_feature_gradients,))]
    # LNCC resolves more detail than mutual information, once both images have one contrast.
    shortening = (reuse_feature_gradients, shorten_finest_level)
    return [
        stages.SliceUpsampling(),
        replace(fit, schedule_modifiers=shortening),
        stages.IntensityMatching(config.preset),
        replace(fit, metric=LNCC, schedule_modifiers=(*shortening, select_finest_level, build_fine_tuning_schedule)),
    ]


def run_plan(
    plan: Sequence[Stage], initialization: Initialization, output_grid: Grid, timer: StageTimer
) -> PipelineState:
    """Run the stages of `plan` in order, and return the final state."""
    alignment = initialization.alignment
    state = PipelineState(
        initialization,
        output_grid,
        alignment.fixed,
        alignment.moving,
        initialization.initial_field or AffineAndField(output_grid, None, alignment.linear),
        initialization.feature_maps,
        initialization.hypotheses,
    )
    for phase, group in itertools.groupby(plan, lambda stage: stage.phase):
        phase_stages = list(group)
        weights = list(itertools.accumulate((stage.progress_weight for stage in phase_stages), initial=0.0))
        with timer(phase) as advance:
            for stage, (start, stop) in zip(phase_stages, itertools.pairwise(weights), strict=True):
                state = stage.run(state, partial(_report_progress, advance, start, stop, weights[-1]))
    return state


def _report_progress(advance: AdvanceCallback, start: float, stop: float, total: float, fraction: float) -> None:
    """Report `fraction` of a stage that spans `start` to `stop` of its phase's `total` weight."""
    advance((start + fraction * (stop - start)) / total)
