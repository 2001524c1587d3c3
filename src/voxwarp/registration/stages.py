"""The stages that a plan is made of. Each is an immutable description, and maps one pipeline state to the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from voxwarp.geometry.alignment import find_nearest_rigid_matrix
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Affine, AffineAndField
from voxwarp.optimization.affine import MULTIMODAL_WINDOW_RADIUS, refine_affine
from voxwarp.optimization.criterion import HypothesisScore
from voxwarp.optimization.deformable import DeformableObjective, bind_similarity_term, optimize_deformation
from voxwarp.optimization.edge_preserving import EdgePreservingRegularizer
from voxwarp.optimization.fold_correction import remove_folds
from voxwarp.optimization.intensity_mapping import match_intensities
from voxwarp.optimization.regularizer import Regularizer
from voxwarp.optimization.restriction import RestrictedRegularizer
from voxwarp.optimization.schedule import (
    LevelSchedule,
    Preset,
    build_schedule,
    compute_affine_spacing,
    compute_working_spacing,
)
from voxwarp.optimization.symmetric import optimize_symmetric_affine, optimize_symmetric_deformation
from voxwarp.preprocessing.masking import is_skull_stripped, mask_background_and_outline
from voxwarp.preprocessing.pyramid import ImagePyramid
from voxwarp.registration.initialization import Initialization
from voxwarp.runtime.progress import AdvanceCallback
from voxwarp.similarity.feature_term import FeatureMaps
from voxwarp.similarity.lncc import LNCC
from voxwarp.similarity.metric import SimilarityMetric

if TYPE_CHECKING:
    from voxwarp.models.model import Model

type ScheduleModifier = Callable[[Sequence[LevelSchedule]], list[LevelSchedule]]

_MAX_UPSAMPLED_VOXELS = 20e6  # On a larger output grid, folds are removed on the grid of the estimation.


@dataclass(frozen=True)
class PipelineState:
    """The current transform, and the images and feature maps that the next stage compares."""

    initialization: Initialization
    output_grid: Grid
    fixed: ImagePyramid
    moving: ImagePyramid
    transform: AffineAndField
    feature_maps: Sequence[FeatureMaps] = ()
    hypotheses: tuple[HypothesisScore, ...] = ()  # Of all competitions so far

    def compute_working_spacing(self, preset: Preset) -> float:
        return compute_working_spacing(self.fixed, self.moving, preset)


class Stage(ABC):
    """One step of a plan.

    Attributes:
        phase: The name under which consecutive stages are timed and reported together.
        progress_weight: This stage's part of its phase's progress. A stage with 0 does not call `advance`.
    """

    phase: ClassVar[str] = "deformable"
    progress_weight: ClassVar[float] = 0

    @abstractmethod
    def run(self, state: PipelineState, advance: AdvanceCallback) -> PipelineState:
        """Return the state after this stage. `advance` takes the fraction of the stage that is complete."""


@dataclass(frozen=True)
class FieldPrediction(Stage):
    """Replaces the transform by the network's."""

    phase = "network"
    model: "Model"
    augment: bool = True

    def run(self, state: PipelineState, advance: AdvanceCallback) -> PipelineState:
        assert state.initialization.encodings
        transform = self.model.predict_field(*state.initialization.encodings, state.fixed.backend, self.augment)
        return replace(state, transform=transform)


@dataclass(frozen=True)
class FeatureExtraction(Stage):
    """Adds the network's feature maps to the objective, so that the optimisation keeps what the network matched."""

    weight: float

    def run(self, state: PipelineState, advance: AdvanceCallback) -> PipelineState:
        maps = state.initialization.class_maps
        if not (maps and self.weight):
            return state
        return replace(state, feature_maps=[FeatureMaps(maps.fixed, maps.moving, self.weight)])


@dataclass(frozen=True)
class SliceUpsampling(Stage):
    """Interpolates thick fixed slices to the spacing of the current field, so that its detail between them is kept."""

    def run(self, state: PipelineState, advance: AdvanceCallback) -> PipelineState:
        field_grid = state.transform.grid
        spacing = max(state.fixed.grid.finest_spacing, *field_grid.spacing[field_grid.spatial_axis_mask])
        return replace(state, fixed=state.fixed.upsample_thick_slices(spacing))


@dataclass(frozen=True)
class OutlineMasking(Stage):
    """Ignores the outlines if both images are skull-stripped, since they come from the masks, not the anatomy."""

    preset: Preset

    def run(self, state: PipelineState, advance: AdvanceCallback) -> PipelineState:
        spacing = 4 * state.compute_working_spacing(self.preset)
        if not (is_skull_stripped(state.fixed, spacing) and is_skull_stripped(state.moving, spacing)):
            return state
        fixed, moving = map(mask_background_and_outline, (state.fixed, state.moving))
        return replace(state, fixed=fixed, moving=moving)


@dataclass(frozen=True)
class SymmetricAffineFit(Stage):
    """Fits an affine before a strongly regularised deformation, which would damp even a uniform change of size."""

    preset: Preset

    def run(self, state: PipelineState, advance: AdvanceCallback) -> PipelineState:
        spacing = compute_affine_spacing(state.fixed, state.compute_working_spacing(self.preset), self.preset)
        linear = optimize_symmetric_affine(state.fixed, state.moving, "affine", LNCC, spacing, state.transform.linear)
        return replace(state, transform=replace(state.transform, linear=linear))


@dataclass(frozen=True)
class IntensityMatching(Stage):
    """Maps one image to the other's contrast, from their joint histogram under the current transform."""

    preset: Preset

    def run(self, state: PipelineState, advance: AdvanceCallback) -> PipelineState:
        spacing = state.compute_working_spacing(self.preset)
        fixed, moving = match_intensities(state.fixed, state.moving, state.transform, spacing)
        return replace(state, fixed=fixed, moving=moving)


@dataclass(frozen=True)
class DeformableFit(Stage):
    """Optimises the field on the levels of the preset's schedule, after `schedule_modifiers` are applied in order."""

    progress_weight = 1
    metric: SimilarityMetric
    regularizer: Regularizer
    preset: Preset
    smoothness: float
    regularize_residual_only: bool = False
    schedule_modifiers: tuple[ScheduleModifier, ...] = ()
    preserves_edges: bool = False  # In place of `regularizer`

    def run(self, state: PipelineState, advance: AdvanceCallback) -> PipelineState:
        return replace(state, transform=self.optimize_transform(state, self.build_schedule(state), advance))

    def build_schedule(self, state: PipelineState) -> list[LevelSchedule]:
        spacing = state.compute_working_spacing(self.preset)
        bounds = state.fixed.foreground_bounds
        schedule = build_schedule(bounds, spacing, self.preset, self.smoothness, self.metric.min_shrink_factor)
        for modify_schedule in self.schedule_modifiers:
            schedule = modify_schedule(schedule)
        return schedule

    def optimize_transform(
        self, state: PipelineState, schedule: list[LevelSchedule], advance: AdvanceCallback
    ) -> AffineAndField:
        spacing = state.compute_working_spacing(self.preset)
        create_term = bind_similarity_term(state.fixed, state.moving, self.metric, state.transform)
        regularizer = EdgePreservingRegularizer(state.fixed) if self.preserves_edges else self.regularizer
        if restriction := state.initialization.restriction:
            regularizer = RestrictedRegularizer(regularizer, restriction.map_to_fixed_space(state.transform.linear))
        objective = DeformableObjective(create_term, state.feature_maps, regularizer, self.regularize_residual_only)
        return optimize_deformation(objective, state.transform, schedule, spacing, advance)


@dataclass(frozen=True)
class SymmetricDeformableFit(DeformableFit):
    """Optimises a new field in the midway space, which favours neither image."""

    def optimize_transform(
        self, state: PipelineState, schedule: list[LevelSchedule], advance: AdvanceCallback
    ) -> AffineAndField:
        spacing = state.compute_working_spacing(self.preset)
        return optimize_symmetric_deformation(
            state.fixed, state.moving, state.transform.linear, self.metric, self.regularizer, schedule, spacing, advance
        )


@dataclass(frozen=True)
class LinearOnly(Stage):
    """Discards any field, and with `is_rigid` also the scaling and shear of the linear part."""

    preset: Preset
    is_rigid: bool = False

    def run(self, state: PipelineState, advance: AdvanceCallback) -> PipelineState:
        linear = state.transform.linear
        if self.is_rigid:
            spacing = compute_affine_spacing(state.fixed, state.compute_working_spacing(self.preset), self.preset)
            linear = Affine(find_nearest_rigid_matrix(linear.matrix, state.fixed.foreground_bounds.centre))
            linear = refine_affine(state.fixed, state.moving, spacing, linear, "rigid", LNCC, MULTIMODAL_WINDOW_RADIUS)
        return replace(state, transform=AffineAndField(state.output_grid, None, linear))


@dataclass(frozen=True)
class FieldUpsampling(Stage):
    """Resamples the field on the output grid, where interpolation may reveal further folds."""

    phase = "field"

    def run(self, state: PipelineState, advance: AdvanceCallback) -> PipelineState:
        transform = state.transform
        grid = state.output_grid if state.output_grid.size <= _MAX_UPSAMPLED_VOXELS else transform.grid
        field = transform.resample_field(grid, state.fixed.backend)
        return replace(state, transform=AffineAndField(grid, field, transform.linear), feature_maps=())


@dataclass(frozen=True)
class FoldRemoval(Stage):
    """Smooths the field where it folds. It works in place, so it follows a stage that creates a new field."""

    phase = "field"

    def run(self, state: PipelineState, advance: AdvanceCallback) -> PipelineState:
        remove_folds(state.transform, state.fixed.backend)
        return state
