"""The first phase of a registration: the linear transform and the metric."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.alignment import compute_header_affine, compute_mean_extent, find_nearest_rigid_matrix
from voxwarp.geometry.base import Transform
from voxwarp.geometry.transform import Affine, AffineAndField, Dense
from voxwarp.optimization.affine import MULTIMODAL_WINDOW_RADIUS, WINDOW_RADIUS, LinearTransformType, refine_affine
from voxwarp.optimization.affine_initialization import (
    AffineAlignment,
    estimate_affine,
    prefer_header_affine,
    remove_unequal_shading,
)
from voxwarp.optimization.alignment_competition import AlignmentSelection, select_alignment
from voxwarp.optimization.criterion import HypothesisScore
from voxwarp.optimization.metric_selection import MetricSelection, is_monomodal, select_metric
from voxwarp.optimization.schedule import compute_affine_spacing, compute_working_spacing
from voxwarp.optimization.symmetric import optimize_symmetric_affine
from voxwarp.preprocessing.distance_maps import DistanceMaps
from voxwarp.preprocessing.pyramid import ImagePyramid
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.restriction import AxisRestriction
from voxwarp.runtime.progress import StageTimer
from voxwarp.similarity.feature_term import FeatureMaps
from voxwarp.similarity.lncc import LNCC
from voxwarp.similarity.metric import SimilarityMetric
from voxwarp.similarity.mind import MIND
from voxwarp.similarity.pair_statistics import compute_coarse_spacing

if TYPE_CHECKING:
    from voxwarp.models.class_maps import ClassMaps
    from voxwarp.models.encoding import ImageEncoding
    from voxwarp.models.model import Model

type EncodingCache = dict[Model, ImageEncoding]  # Of one image, aligned to each model's reference

_MAX_EXTENT_RATIO = 100
_LABEL_WEIGHT = 20


@dataclass(frozen=True)
class Initialization:
    """Everything that the stages of a plan start from.

    Attributes:
        alignment: The linear transform, and the images as the metric sees them.
        selection: The metric.
        initial_field: A deformation to continue: the caller's, or the coarse one that selected the alignment.
        encodings: Those of the fixed and the moving image, if a network is to predict the field.
        class_maps: The segmentations in `encodings`, if there are any.
        stripped_role: The image from which a model removed the surrounding tissue, because the other has none.
        is_initial_field_given: Whether `initial_field` is the caller's, whose detail must be kept.
        feature_maps: Further channels that the deformable stage compares.
        hypotheses: The candidates for the alignment, with their scores.
        restriction: The directions to which the deformation is confined.
    """

    alignment: AffineAlignment
    selection: MetricSelection
    initial_field: AffineAndField | None = None
    encodings: "tuple[ImageEncoding, ImageEncoding] | None" = None
    class_maps: "ClassMaps | None" = None
    stripped_role: Literal["fixed", "moving"] | None = None
    is_initial_field_given: bool = False
    feature_maps: tuple[FeatureMaps, ...] = ()
    hypotheses: tuple[HypothesisScore, ...] = ()
    restriction: AxisRestriction | None = None


def check_pair(
    fixed: ImagePyramid, moving: ImagePyramid, config: RegistrationConfig, initial: Transform | None
) -> None:
    """Raise `InputError` if the images cannot be registered, or `initial` cannot be continued."""
    names = f"{fixed.name} and {moving.name}"
    if fixed.grid.ndim != moving.grid.ndim:
        raise InputError(f"{names}: one is a slice and the other a volume. Give two 2-D or two 3-D images.")
    extent_ratio = compute_mean_extent(fixed.grid) / compute_mean_extent(moving.grid)
    if not 1 / _MAX_EXTENT_RATIO < extent_ratio < _MAX_EXTENT_RATIO:
        raise InputError(
            f"{names}: one is over {_MAX_EXTENT_RATIO} times as wide as the other. "
            "Check the spacing and units in their headers."
        )
    if isinstance(initial, Dense) and (
        config.transform != "deformable" or config.explicit_model or config.same_subject or config.restrict
    ):
        raise InputError(
            "`init`: is a deformation, which only deformable registration without `model`, `same_subject` and "
            "`restrict` can continue. Give its linear_only.mat."
        )


def compute_initial_affine(fixed: ImagePyramid, moving: ImagePyramid, initial: Transform | None) -> Affine:
    """Return the linear part of `initial`, or the identity, adjusted to map a fixed slice into the moving plane."""
    matrix = np.eye(4) if initial is None else initial.linear.matrix
    return Affine(compute_header_affine(fixed.grid.apply_affine(matrix), moving.grid) @ matrix)


def initialize_without_model(
    fixed: ImagePyramid, moving: ImagePyramid, config: RegistrationConfig, timer: StageTimer, initial: Transform | None
) -> Initialization:
    """Align the pair by its intensities, from `initial` or from competing candidates, and select its metric."""
    transform_type = None if isinstance(initial, Dense) else config.linear_transform_type
    initial_affine = compute_initial_affine(fixed, moving, initial) if initial or not transform_type else None
    working_spacing = compute_working_spacing(fixed, moving, config.preset)
    spacing = compute_affine_spacing(fixed, working_spacing, config.preset)
    linear_metric = config.explicit_metric or LNCC
    with timer(transform_type or "metric"):
        if config.same_subject:
            return _initialize_symmetrically(fixed, moving, config, spacing, initial_affine)
        # The finest level takes most of the time, so it waits until this candidate has won.
        coarse_spacing = compute_coarse_spacing(fixed, moving, spacing)
        alignment = estimate_affine(fixed, moving, transform_type, linear_metric, coarse_spacing, initial_affine)
        alignment = remove_unequal_shading(alignment, spacing)
        if isinstance(initial, Dense):
            field = initial.to_affine_and_field(fixed.backend)
            metric = config.explicit_metric or select_metric(alignment, field, 1, working_spacing)
            return Initialization(alignment, MetricSelection(metric, 1), field, is_initial_field_given=True)
        winner = select_alignment(alignment, working_spacing, is_given=initial_affine is not None)
        metric = config.explicit_metric or select_metric(alignment, winner.probe, winner.similarity, working_spacing)
        if transform_type:
            alignment = _finish_linear_stage(
                alignment,
                winner,
                transform_type,
                linear_metric,
                spacing,
                metric is not LNCC and config.metric == "auto",
            )
    if config.transform != "deformable":
        return Initialization(alignment, MetricSelection(linear_metric), hypotheses=winner.scores)
    # The probe's field is worth keeping where the linear transform alone was not convincing.
    keeps_field = len(winner.scores) > 1 and config.metric == "auto" and not config.restrict
    initial_field = replace(winner.probe, linear=alignment.linear) if keeps_field else None
    return Initialization(alignment, MetricSelection(metric), initial_field, hypotheses=winner.scores)


def _finish_linear_stage(
    alignment: AffineAlignment,
    winner: AlignmentSelection,
    transform_type: LinearTransformType,
    metric: SimilarityMetric,
    spacing: float,
    is_dissimilar: bool,
) -> AffineAlignment:
    """Return `alignment` with the winner's linear part. Only a fit is refined, since the others are no optimum."""
    fixed, linear = alignment.fixed, winner.probe.linear
    if not winner.keeps_linear:
        rigid = Affine(find_nearest_rigid_matrix(linear.matrix, fixed.foreground_bounds.centre))
        return replace(alignment, linear=rigid if transform_type == "rigid" else linear)
    radius = MULTIMODAL_WINDOW_RADIUS if is_dissimilar else WINDOW_RADIUS
    linear = refine_affine(fixed, alignment.moving, spacing, linear, transform_type, metric, radius)
    return prefer_header_affine(replace(alignment, linear=linear), spacing)


def initialize_from_distance_maps(
    maps: tuple[DistanceMaps, DistanceMaps], config: RegistrationConfig, timer: StageTimer, initial: Transform | None
) -> Initialization:
    """Align two masks or label maps by the squared difference of their distance maps."""
    fixed, moving = maps
    initialization = initialize_without_model(
        fixed.outline, moving.outline, replace(config, metric="mse"), timer, initial
    )
    if not (fixed.labels and moving.labels):
        return initialization
    return replace(initialization, feature_maps=(FeatureMaps(fixed.labels, moving.labels, _LABEL_WEIGHT),))


def _initialize_symmetrically(
    fixed: ImagePyramid, moving: ImagePyramid, config: RegistrationConfig, spacing: float, initial: Affine | None
) -> Initialization:
    """Return the initialisation of `same_subject`, which must not depend on the order of the images."""
    transform_type = config.linear_transform_type
    metric = config.explicit_metric or LNCC
    alignment = estimate_affine(fixed, moving, transform_type, metric, spacing, initial)
    if transform_type:
        images = alignment.fixed, alignment.moving
        linear = optimize_symmetric_affine(*images, transform_type, metric, spacing, alignment.linear)
        alignment = replace(alignment, linear=linear)
    if config.metric == "auto" and not is_monomodal(alignment, spacing):
        metric = MIND
    return Initialization(alignment, MetricSelection(metric))
