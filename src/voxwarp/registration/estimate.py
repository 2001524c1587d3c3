"""From two preprocessed images to their transform: initialise, build the plan, and run it."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from voxwarp.errors import OutOfDomainError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid
from voxwarp.optimization.affine_initialization import AffineAlignment, may_have_fitted_scalp
from voxwarp.optimization.criterion import HypothesisScore
from voxwarp.preprocessing.distance_maps import build_distance_maps
from voxwarp.preprocessing.pyramid import ImagePyramid
from voxwarp.preprocessing.slab import mask_slab_padding
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.initialization import (
    EncodingCache,
    Initialization,
    check_pair,
    initialize_from_distance_maps,
    initialize_without_model,
)
from voxwarp.registration.model_selection import is_worth_using, iterate_automatic_models
from voxwarp.registration.plan import build_plan, run_plan
from voxwarp.registration.restriction import AxisRestriction
from voxwarp.runtime.progress import StageTimer
from voxwarp.runtime.threads import map_in_threads

if TYPE_CHECKING:
    from voxwarp.models.model import Model


@dataclass(frozen=True)
class TransformEstimate:
    """A transform, with what its evaluation needs to know about the estimation."""

    transform: Transform
    alignment: AffineAlignment
    metric_name: str
    model_name: str | None = None
    stripped_role: str | None = None  # See `Initialization`.
    hypotheses: tuple[HypothesisScore, ...] = ()


def estimate_transform(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    output_grid: Grid,
    config: RegistrationConfig,
    model: "Model | None",
    timer: StageTimer,
    initial: Transform | None = None,
    fixed_encodings: EncodingCache | None = None,
    restriction: AxisRestriction | None = None,
) -> TransformEstimate:
    """Return the transform of the pair: an affine, or a displacement field on `output_grid`.

    `model` is the loaded `config.explicit_model`. A caller that registers many images to one `fixed` image passes the
    same `fixed_encodings` each time. `restriction` is the resolved `config.restrict`.
    """
    check_pair(fixed, moving, config, initial)
    initialization, model = _initialize_pair(fixed, moving, config, model, timer, initial, fixed_encodings)
    alignment, selection = initialization.alignment, initialization.selection
    transform: Transform = alignment.linear
    predicting_model = model if initialization.encodings else None
    hypotheses = initialization.hypotheses
    if plan := build_plan(config, selection, predicting_model, initialization.is_initial_field_given):
        state = run_plan(plan, replace(initialization, restriction=restriction), output_grid, timer)
        # Quantised components would point slightly away from an oblique direction.
        field = state.transform.on(output_grid, fixed.backend, is_quantized=not restriction)
        # Within one subject, a change of size must appear in the field, so the linear part stays rigid.
        transform = replace(field, linear=alignment.linear) if config.same_subject else field
        hypotheses = state.hypotheses
    model_name = model.name if model else None
    return TransformEstimate(
        transform, alignment, selection.metric.name, model_name, initialization.stripped_role, hypotheses
    )


def _initialize_pair(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    config: RegistrationConfig,
    model: "Model | None",
    timer: StageTimer,
    initial: Transform | None,
    fixed_encodings: EncodingCache | None,
) -> "tuple[Initialization, Model | None]":
    """Return the initialisation, and the model that it used."""

    def initialize_with(candidate: "Model") -> "tuple[Initialization, Model]":
        from voxwarp.registration.model_initialization import initialize_with_model  # It imports the networks.

        return initialize_with_model(fixed, moving, config, candidate, timer, initial, fixed_encodings), candidate

    if model and is_worth_using(model, fixed, config):
        return initialize_with(model)
    if config.metric == "auto" and (distance_maps := build_distance_maps(fixed, moving)):
        return initialize_from_distance_maps(distance_maps, config, timer, initial), None

    def initialize_classically() -> Initialization:
        images = map_in_threads(mask_slab_padding, (fixed, moving))
        return initialize_without_model(images[0], images[1], config, timer, initial)

    without_model = None
    if config.transform != "deformable":  # That takes less time than a network, and usually suffices.
        without_model = initialize_classically()
        if not may_have_fitted_scalp(without_model.alignment):
            return without_model, None
    for candidate in iterate_automatic_models(fixed, moving, config, initial):
        with suppress(OutOfDomainError):
            return initialize_with(candidate)
    return without_model or initialize_classically(), None
