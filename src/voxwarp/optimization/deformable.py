"""Pair-specific optimisation of the deformation (eq. 1), from coarse to fine levels.

Each iteration smooths the gradient, scales it by Adam, composes it with the field, and smooths the field. Composing
small smooth updates, instead of adding them, keeps the field invertible.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from voxwarp.geometry.transform import AffineAndField
from voxwarp.kernels.backend import AdamStep, DeviceArray
from voxwarp.optimization.regularizer import GAUSSIAN_REGULARIZER, Regularizer, RegularizerContext
from voxwarp.optimization.schedule import LevelSchedule, iterate_progress_fractions
from voxwarp.preprocessing.pyramid import ImagePyramid
from voxwarp.runtime.progress import AdvanceCallback, ignore_event
from voxwarp.similarity.feature_term import FeatureMaps, FeatureTerm
from voxwarp.similarity.lncc import LNCC
from voxwarp.similarity.metric import SimilarityMetric
from voxwarp.similarity.terms import SimilarityTerm

_ADAM_BETA1 = 0.6
_ADAM_BETA2 = 0.99
_TYPICAL_RMS_DIFFERENCE = 0.03  # Two real images differ by about this much or more.
_MIN_RELATIVE_DIFFERENCE = 1e-3  # Closer images are equal, and any step would only grow from level to level.
_FEATURE_WEIGHT_EXPONENT = 0.8  # Of the shrink factor: coarse intensities cannot tell neighbouring folds apart.
_MIN_FEATURE_SPACING_RATIO = 1.4
_MAX_CAPTURED_VOXELS = 2e6  # A larger level saturates a GPU anyway, and a graph keeps its memory.


@dataclass(frozen=True)
class DeformableObjective:
    """The terms that the deformable stage minimises, and its regulariser."""

    create_term: Callable[[float, float], SimilarityTerm]  # From a level's spacing and window radius, both in mm
    feature_maps: Sequence[FeatureMaps] = ()
    regularizer: Regularizer = GAUSSIAN_REGULARIZER
    regularize_residual_only: bool = False  # Smooth only the change from the initial field, which keeps its detail.


def bind_similarity_term(
    fixed: ImagePyramid, moving: ImagePyramid, metric: SimilarityMetric, initial: AffineAndField
) -> Callable[[float, float], SimilarityTerm]:
    """Return `DeformableObjective.create_term` for a field on the foreground of `fixed`."""
    return partial(SimilarityTerm.from_pyramids, fixed, moving, metric, initial.linear.matrix)


def optimize_deformation(
    objective: DeformableObjective,
    initial: AffineAndField,
    schedule: Sequence[LevelSchedule],
    working_spacing: float,
    advance: AdvanceCallback = ignore_event,
) -> AffineAndField:
    """Return `initial` with its field optimised on each level of `schedule`, on the grid of the last level."""
    result = initial
    baseline: AffineAndField | None = None  # `initial` on the current level
    progress_fractions = iterate_progress_fractions(schedule, initial.grid.ndim)
    for level in schedule:
        spacing = working_spacing * level.shrink_factor
        term = objective.create_term(spacing, level.window_radius * spacing)
        field = result.resample_field(term.grid, term.backend)
        if objective.regularize_residual_only:
            # Only the residual is upsampled from the previous level. The rest comes from the initial field again.
            initial_field = initial.resample_field(term.grid, term.backend)
            if baseline is not None:
                field += initial_field - baseline.resample_field(term.grid, term.backend)
            baseline = replace(initial, grid=term.grid, field=initial_field)
        result = AffineAndField(term.grid, field, initial.linear)
        if level is schedule[-1] and not _are_features_coarser(objective.feature_maps, spacing):
            level = replace(level, feature_interval=1)  # A reused gradient would overshoot, and no level corrects that.
        optimizer = _LevelOptimizer(objective, term, result, baseline, level, spacing)
        optimizer.run_iterations(level, lambda: advance(next(progress_fractions)))
        del optimizer, term  # Free this level's buffers before the next level allocates its own.
    return result


def _are_features_coarser(feature_maps: Sequence[FeatureMaps], spacing: float) -> bool:
    """Return whether an update on voxels of `spacing` mm is small compared with the voxels of all `feature_maps`."""
    return all(maps.fixed.grid.finest_spacing > _MIN_FEATURE_SPACING_RATIO * spacing for maps in feature_maps)


class _LevelOptimizer:
    """The state of Adam on one level. It updates the field of `transform` in place."""

    def __init__(
        self,
        objective: DeformableObjective,
        term: SimilarityTerm,
        transform: AffineAndField,
        baseline: AffineAndField | None,
        level: LevelSchedule,
        spacing: float,
    ) -> None:
        backend = term.backend
        matrix = transform.linear.matrix
        axis_scales = term.grid.mm_to_voxels(spacing)
        gradient_scale = term.metric.typical_gradient
        feature_scale = level.feature_scale * level.shrink_factor**_FEATURE_WEIGHT_EXPONENT
        feature_weight = feature_scale * gradient_scale / LNCC.typical_gradient
        self._term = term
        self._feature_terms = [
            FeatureTerm(maps, matrix, term.grid, spacing, feature_weight) for maps in objective.feature_maps
        ]
        self._regularizer = objective.regularizer
        self._context = RegularizerContext(
            backend, term.grid, level.update_sigma * axis_scales, level.field_sigma * axis_scales
        )
        self._sampling_map = term.get_sampling_map(matrix)
        self._field = transform.field
        self._baseline_field: DeviceArray | None = baseline and baseline.field
        self._update = backend.empty(self._field.shape)
        self._first_moment = backend.zeros(self._field.shape)
        self._second_moment = backend.zeros((1, *term.grid.array_shape))
        self._step_number = backend.zeros((1,))
        term.evaluate(self._sampling_map, self._field)
        # Adam oscillates with an amplitude proportional to its learning rate, so nearly equal images get a lower one.
        relative_difference = min(term.compute_rms_difference() / _TYPICAL_RMS_DIFFERENCE, 1)
        rate_scale = max(relative_difference, _MIN_RELATIVE_DIFFERENCE)
        self._adam_step = AdamStep(
            step_number=self._step_number,
            learning_rate=rate_scale * level.learning_rate if relative_difference == rate_scale else 0.0,
            epsilon=rate_scale * (level.epsilon_scale * gradient_scale),
            beta1=_ADAM_BETA1,
            beta2=_ADAM_BETA2,
            axis_scales=tuple(axis_scales),
        )

    def run_iterations(self, level: LevelSchedule, on_iteration: Callable[[], None]) -> None:
        self._evaluate_features()
        self._update_field()  # The constructor has evaluated the first gradient.
        on_iteration()
        run_iteration: Callable[[], None] = self._run_iteration
        if self._term.grid.size <= _MAX_CAPTURED_VOXELS:
            run_iteration = self._term.backend.capture_graph(run_iteration)
        for index in range(1, level.iteration_count):
            if index % level.feature_interval == 0:
                self._evaluate_features()
            run_iteration()
            on_iteration()

    def _evaluate_features(self) -> None:
        for feature_term in self._feature_terms:
            feature_term.evaluate(self._field)

    def _run_iteration(self) -> None:
        self._term.evaluate(self._sampling_map, self._field)
        self._update_field()

    def _update_field(self) -> None:
        backend = self._term.backend
        gradient = self._term.displacement_gradient
        self._step_number += 1
        for feature_term in self._feature_terms:
            gradient += feature_term.gradient
        self._regularizer.smooth_update(gradient, self._update, self._context)
        backend.apply_adam(self._update, self._first_moment, self._second_moment, self._adam_step)
        composed = gradient  # This buffer is free until the next evaluation.
        backend.compose(self._field, self._update, composed)
        if self._baseline_field is not None:
            composed -= self._baseline_field
        self._regularizer.smooth_field(composed, self._field, self._context)
        if self._baseline_field is not None:
            self._field += self._baseline_field
