"""The outputs of a run: the model with the best weights, its log and its report."""

import copy
import logging
from dataclasses import replace

import msgspec

from voxwarp.errors import warn
from voxwarp.models.model import Model
from voxwarp.models.schema import DomainCheck
from voxwarp.models.serialization import save_model
from voxwarp.training.checkpoint import TrainingState
from voxwarp.training.job import TrainingJob
from voxwarp.training.losses import MAX_CLASS_COUNT
from voxwarp.training.report import format_metrics, write_log, write_report
from voxwarp.training.schema import SUMMARY_VERSION, TrainingSummary, ValidationMetrics
from voxwarp.training.selection import (
    NETWORK_ONLY,
    is_better,
    is_better_on_most_pairs,
    list_refinements,
    select_refinement,
)
from voxwarp.training.synthesis.label_scheme import LabelScheme
from voxwarp.training.validation import ExampleRegistration, Validator

_MIN_RELATIVE_CONFIDENCE = 0.7  # The threshold of the domain check, relative to the confidence on synthetic images

_logger = logging.getLogger(__name__)


def export_unfinished_model(job: TrainingJob, state: TrainingState) -> None:
    """Write the outputs for the best weights so far, unless that would replace those of another run."""
    metrics = state.best_record.metrics
    summary = _build_summary(job, state, metrics, is_finished=False)
    _stage_outputs(job, state, _build_best_model(job, state), summary, {NETWORK_ONLY: metrics}, None)
    job.workspace.commit_unfinished_outputs()


def export_finished_model(job: TrainingJob, state: TrainingState, validator: Validator) -> None:
    """Select the default refinement for the best weights, compare them with the baselines, and write the outputs."""
    model = _build_best_model(job, state)
    has_segmentation_head = model.network.has_segmentation_head
    refinements = list_refinements(job.config.synthesize, has_segmentation_head)
    method_metrics = validator.score_refinements(model, refinements)
    method = next(iter(refinements)) if job.config.synthesize else select_refinement(method_metrics)
    model = replace(model, refinement=refinements.get(method))
    if job.config.synthesize and has_segmentation_head and LabelScheme(state.run.label_values).is_brain:
        min_confidence = _MIN_RELATIVE_CONFIDENCE * validator.compute_median_confidence(model)
        model = replace(model, domain=DomainCheck("brain", min_confidence))
    summary = _build_summary(job, state, method_metrics[method], is_finished=True)
    # The refinement of a synthetic model is meant for real images, so it may not be the best on the validation pairs.
    best_method = select_refinement(method_metrics)
    best_model = replace(model, refinement=refinements.get(best_method))
    beats_baseline = _is_better_than_baseline(job, state, method_metrics[best_method]) and is_better_on_most_pairs(
        validator.compare_with_baselines(best_model, job.config.aligned)
    )
    summary = msgspec.structs.replace(summary, beats_baseline=beats_baseline)
    _stage_outputs(job, state, model, summary, method_metrics, validator.register_example(model))
    job.workspace.commit_finished_outputs()
    _report_outcome(job, summary, method)


def _build_best_model(job: TrainingJob, state: TrainingState) -> Model:
    network = copy.deepcopy(state.network)
    network.load_state_dict(state.best_weights)
    return replace(state.model, network=network, class_labels=_list_class_labels(job, state))


def _list_class_labels(job: TrainingJob, state: TrainingState) -> tuple[int, ...]:
    """Return the label value of each class of the segmentation head, or () unless this run has trained the head."""
    label_values = state.run.label_values
    if not (state.network.has_segmentation_head and label_values and job.config.label_weight):
        return ()
    if state.best_record.step == 0:
        return ()
    class_labels = LabelScheme(label_values).class_labels if job.config.synthesize else [0, *label_values]
    return tuple(class_labels[:MAX_CLASS_COUNT])


def _build_summary(
    job: TrainingJob, state: TrainingState, metrics: ValidationMetrics, is_finished: bool
) -> TrainingSummary:
    """Return the summary of the best weights, whose mean validation result is `metrics`."""
    assert state.baseline is not None
    return TrainingSummary(
        version=SUMMARY_VERSION,
        config=job.config,
        image_count=len(job.split.training_indices),
        step=state.best_record.step,
        is_finished=is_finished,
        metrics=metrics,
        baseline=state.baseline,
        beats_baseline=_is_better_than_baseline(job, state, metrics),
    )


def _is_better_than_baseline(job: TrainingJob, state: TrainingState, metrics: ValidationMetrics) -> bool:
    assert state.baseline is not None
    is_trained = job.start_model is not None or state.best_record.step > 0
    return is_trained and is_better(metrics, state.baseline)


def _stage_outputs(
    job: TrainingJob,
    state: TrainingState,
    model: Model,
    summary: TrainingSummary,
    method_metrics: dict[str, ValidationMetrics],
    example: ExampleRegistration | None,
) -> None:
    paths = job.workspace.staged
    # Networks for synthetic images are wide, so their weights are stored in float16.
    save_model(replace(model, training=msgspec.to_builtins(summary)), paths.model, half=job.config.synthesize)
    write_log(paths.log, state)
    write_report(paths.report, state, summary, job.split.has_held_out_subjects, method_metrics, example)


def _report_outcome(job: TrainingJob, summary: TrainingSummary, method: str) -> None:
    suffix = "" if summary.beats_baseline else "; no better than without a model"
    _logger.info("Kept step %d, %s: %s%s", summary.step, method, format_metrics(summary.metrics), suffix)
    if not summary.beats_baseline:
        warn(
            f"{job.workspace.model}: the model is no better than none: its network did not improve the validation "
            "pairs, so register will use it only with `refine=False`. Train for longer, or with `labels`."
        )
    elif summary.step == 0:
        warn(
            f"{job.workspace.model}: training did not improve on the initial weights. "
            "Train for longer, or with a lower `smoothness`."
        )
