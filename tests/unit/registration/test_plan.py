"""Which stages a plan has, and how the loop runs them."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest

from voxwarp import Affine
from voxwarp.models.refinement import RefinementConfig
from voxwarp.optimization.affine_initialization import AffineAlignment
from voxwarp.optimization.metric_selection import MetricSelection
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.initialization import Initialization
from voxwarp.registration.plan import build_plan, run_plan
from voxwarp.registration.stages import DeformableFit, Stage
from voxwarp.runtime.progress import StageTimer
from voxwarp.similarity.registry import METRICS

FINE_TUNING = RefinementConfig(feature_weight=1, fine_tune=True)
FINAL_STAGES = ["FieldUpsampling", "FoldRemoval"]


def make_plan(selected_metric="cc", metric_smoothness=1, refinement=False, has_initial_field=False, **options):
    """Return the plan for a model with `refinement`, or for no model if that is False."""
    model = None if refinement is False else SimpleNamespace(refinement=refinement)
    config = RegistrationConfig(model=model and "model", **options)
    return build_plan(config, MetricSelection(METRICS[selected_metric], metric_smoothness), model, has_initial_field)


def list_stage_names(plan):
    return [type(stage).__name__ for stage in plan]


def list_fits(plan):
    return [stage for stage in plan if isinstance(stage, DeformableFit)]


@pytest.mark.parametrize("transform", ["rigid", "affine"])
def test_linear_transform_has_no_stages(transform):
    assert make_plan(transform=transform) == []


def test_classical_plan_is_a_competition():
    assert list_stage_names(make_plan(metric_smoothness=None)) == ["DeformationCompetition", *FINAL_STAGES]


@pytest.mark.parametrize(("metric", "smoothness"), [("cc", 4), ("mse", None)])
def test_known_smoothness_or_another_metric_gives_one_fit(metric, smoothness):
    assert list_stage_names(make_plan(metric, smoothness)) == ["DeformableFit", *FINAL_STAGES]


def test_same_subject_plan_is_symmetric():
    expected = ["OutlineMasking", "SymmetricAffineFit", "SymmetricDeformableFit", *FINAL_STAGES]
    assert list_stage_names(make_plan(same_subject=True)) == expected


def test_plan_without_refinement_keeps_the_folds_of_the_network():
    assert list_stage_names(make_plan(refinement=FINE_TUNING, refine=False)) == ["FieldPrediction", "FieldUpsampling"]


def test_model_without_refinement_only_has_its_folds_removed():
    assert list_stage_names(make_plan(refinement=None)) == ["FieldPrediction", *FINAL_STAGES]


@pytest.mark.parametrize("options", [{"refinement": None, "refine": True}, {"has_initial_field": True}])
def test_field_without_settings_keeps_its_detail(options):
    (fit,) = list_fits(make_plan(**options))
    assert fit.regularize_residual_only


def test_multimodal_fine_tuning_ends_with_lncc_on_matched_intensities():
    plan = make_plan("mi", refinement=FINE_TUNING)
    assert list_stage_names(plan)[3:6] == ["DeformableFit", "IntensityMatching", "DeformableFit"]
    assert [fit.metric.name for fit in list_fits(plan)] == ["mi", "cc"]


def test_explicit_metric_is_never_replaced():
    assert [fit.metric.name for fit in list_fits(make_plan("mi", refinement=FINE_TUNING, metric="mi"))] == ["mi"]


@pytest.mark.parametrize(("model_smoothness", "expected"), [(1, 8), (6, 12), (0.5, 4)])
def test_smoothness_takes_the_stronger_reason_and_any_reduction(model_smoothness, expected):
    (fit,) = list_fits(make_plan("mind", 4, RefinementConfig(smoothness=model_smoothness), smoothness=2))
    assert fit.smoothness == expected


def test_equal_arguments_give_equal_plans():
    assert make_plan("mi", same_subject=True) == make_plan("mi", same_subject=True)


@dataclass(frozen=True)
class HalfReportingStage(Stage):
    progress_weight = 1

    def run(self, state, advance):
        advance(0.5)
        return state


def test_consecutive_stages_of_a_phase_share_its_progress():
    events = []
    initialization = Initialization(AffineAlignment(None, None, Affine(np.eye(4))), None)
    run_plan([HalfReportingStage()] * 2, initialization, None, StageTimer(lambda *event: events.append(event)))
    assert events == [("deformable", fraction) for fraction in (0, 0.25, 0.75, 1)]
