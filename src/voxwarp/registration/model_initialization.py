"""The first phase of a registration with a model: both encodings, and what they tell about the pair."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np

from voxwarp.errors import ArgumentError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Affine
from voxwarp.kernels import cpu
from voxwarp.models.class_maps import ClassMaps
from voxwarp.models.encoding import ImageEncoding
from voxwarp.models.model import Model
from voxwarp.models.schema import DomainCheck
from voxwarp.models.stripping import has_surrounding_tissue, strip_image
from voxwarp.optimization.affine_initialization import AffineAlignment, estimate_affine, remove_unequal_shading
from voxwarp.optimization.metric_selection import MetricSelection, is_monomodal
from voxwarp.optimization.schedule import compute_working_spacing
from voxwarp.preprocessing.pyramid import ImagePyramid
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.initialization import (
    EncodingCache,
    Initialization,
    compute_initial_affine,
    initialize_without_model,
)
from voxwarp.runtime.progress import StageTimer
from voxwarp.runtime.threads import map_in_threads
from voxwarp.similarity.lncc import LNCC
from voxwarp.similarity.mutual_information import MUTUAL_INFORMATION

type _Encodings = tuple[ImageEncoding, ImageEncoding]
type _Images = tuple[ImagePyramid, ImagePyramid]

_LINEAR_SHRINK_FACTOR = 4
_SAME_SUBJECT_SMOOTHNESS = 4  # A more flexible field would erase or invent lesions.
_MAX_SMOOTHNESS = 1.6  # Of the refinement between two subjects


def initialize_with_model(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    config: RegistrationConfig,
    model: Model,
    timer: StageTimer,
    initial: Transform | None = None,
    fixed_encodings: EncodingCache | None = None,
) -> Initialization:
    """Encode both images, align them linearly and select their metric.

    A model with a reference replaces the pairwise linear stage: as in training, each image is aligned to the
    reference. That of `fixed` is then read from `fixed_encodings`, or added to it.

    Raises:
        OutOfDomainError: An image does not show the model's anatomy.
    """
    images = fixed, moving
    if config.transform != "deformable" and not model.domain:
        raise ArgumentError(
            f'`transform="{config.transform}"`: runs only the linear stage, but {model.name} only predicts a '
            "deformation. Omit one of the two."
        )
    if model.space.reference is None:
        initialization = initialize_without_model(*images, config, timer, initial)
        with timer("encode"):
            grid = model.space.build_grid_around(fixed, model.network.size_multiple)
            moving_grid = grid.apply_affine(initialization.alignment.linear.matrix)
            encodings = model.encode_image(fixed, grid), model.encode_image(moving, moving_grid)
        return replace(
            initialization,
            selection=_select_refinement_metric(initialization.alignment, config),
            initial_field=None,
            encodings=encodings,
            class_maps=model.build_class_maps(images, encodings),
        )
    with timer("encode"):
        cache = {} if fixed_encodings is None else fixed_encodings
        encodings = _encode_in_reference_space(images, config, model, initial, cache)
    return initialize_from_encodings(images, config, model, encodings, timer)


def initialize_from_encodings(
    images: _Images, config: RegistrationConfig, model: Model, encodings: _Encodings, timer: StageTimer
) -> Initialization:
    """Return the initialisation of the fixed and the moving image, whose `encodings` are on corresponding grids."""
    linear = Affine(encodings[1].grid.affine @ np.linalg.inv(encodings[0].grid.affine))
    class_maps = model.build_class_maps(images, encodings)
    if model.domain and class_maps:  # The segmentations have passed a check, so they can be trusted.
        return _initialize_from_segmentations(images, config, model, model.domain, encodings, class_maps, linear, timer)
    with timer("metric"):
        alignment = estimate_affine(*images, None, LNCC, compute_working_spacing(*images, config.preset), linear)
        selection = _select_refinement_metric(alignment, config)
    return Initialization(alignment, selection, encodings=encodings, class_maps=class_maps)


def _initialize_from_segmentations(
    images: _Images,
    config: RegistrationConfig,
    model: Model,
    domain: DomainCheck,
    encodings: _Encodings,
    class_maps: ClassMaps,
    linear: Affine,
    timer: StageTimer,
) -> Initialization:
    """Fit the linear transform to the segmentations, and let them decide how the intensities are compared."""
    transform_type = config.linear_transform_type
    with timer(transform_type or "metric"):
        if transform_type:
            linear = class_maps.fit_linear_transform(
                transform_type, linear, _LINEAR_SHRINK_FACTOR * model.space.grid.finest_spacing
            )
        is_same_subject = class_maps.compute_detail_correlation(linear) > domain.min_same_subject_correlation
        images, stripped_role = _strip_if_other_is_stripped(images, model, encodings)
    # Within one subject, the intensities are more exact than the segmentations, whose errors would deform the image.
    uses_intensities = is_same_subject or (config.explicit_metric and config.transform != "deformable")
    if uses_intensities and config.refine is None:
        initialization = initialize_without_model(*images, config, timer, linear)
        selection = _select_refinement_metric(initialization.alignment, config)
        if config.explicit_metric or selection.metric is LNCC:  # Across contrasts, a rigid transform has to compete.
            selection = replace(selection, smoothness=_SAME_SUBJECT_SMOOTHNESS)
            initialization = replace(initialization, selection=selection, initial_field=None)
        return replace(initialization, stripped_role=stripped_role)
    with timer("metric"):
        spacing = compute_working_spacing(*images, config.preset)
        alignment = remove_unequal_shading(AffineAlignment(*images, linear), spacing)
        selection = _select_refinement_metric(alignment, config)
    if not is_same_subject:
        selection = _adapt_to_weak_evidence(selection, images)
    encodings = encodings[0].drop_segmentation(), encodings[1].drop_segmentation()
    return Initialization(alignment, selection, None, encodings, class_maps, stripped_role)


def _select_refinement_metric(alignment: AffineAlignment, config: RegistrationConfig) -> MetricSelection:
    """Return the metric that refines a network's field."""
    if config.explicit_metric:
        return MetricSelection(config.explicit_metric, 1)
    spacing = compute_working_spacing(alignment.fixed, alignment.moving, config.preset)
    return MetricSelection(LNCC if is_monomodal(alignment, spacing) else MUTUAL_INFORMATION, 1)


def _adapt_to_weak_evidence(selection: MetricSelection, images: _Images) -> MetricSelection:
    """Smooth more for two contrasts or thick slices, whose detail is less reliable than the network's field."""
    anisotropy = max(image.grid.spacing.max() for image in images) / images[0].grid.finest_spacing
    smoothness = min(math.sqrt(anisotropy), _MAX_SMOOTHNESS) if selection.metric is LNCC else _MAX_SMOOTHNESS
    return replace(selection, smoothness=smoothness)


def _strip_if_other_is_stripped(
    images: _Images, model: Model, encodings: _Encodings
) -> tuple[_Images, Literal["fixed", "moving"] | None]:
    """Remove a scalp that has no counterpart, since the metric would push it away or match it to the brain."""
    fixed, moving = images
    foregrounds = [encoding.compute_foreground_probability(model.class_stride, fixed.backend) for encoding in encodings]
    match list(map(has_surrounding_tissue, images, foregrounds)):
        case [True, False]:
            return (strip_image(fixed, foregrounds[0]), moving), "fixed"
        case [False, True]:
            return (fixed, strip_image(moving, foregrounds[1])), "moving"
    return images, None


def _encode_in_reference_space(
    images: _Images, config: RegistrationConfig, model: Model, initial: Transform | None, fixed_encodings: EncodingCache
) -> _Encodings:
    fixed, moving = images
    space = model.space
    # Fine-tuning on the segmentations recovers what the decoder's finest level would add, at less cost.
    is_fine_tuned = config.refine is not False and model.domain and model.refinement and model.refinement.fine_tune
    skipped_level_count = 1 if is_fine_tuned else 0
    fixed_grid = fixed_encodings[model].grid if model in fixed_encodings else space.align_grid(fixed)
    if config.aligned or initial:
        moving_grid = fixed_grid.apply_affine(compute_initial_affine(fixed, moving, initial).matrix)
        if not config.aligned:
            moving_grid = space.align_grid(moving, moving_grid)
    else:
        moving_grid = space.align_grid(moving)

    def encode_image(image: ImagePyramid, grid: Grid) -> ImageEncoding:
        cached = fixed_encodings.get(model) if grid is fixed_grid else None
        return cached or model.encode_image(image, grid, skipped_level_count)

    # Between its convolutions, a network runs on one core. So on the CPU, the two images are encoded concurrently.
    map_images = map_in_threads if fixed.backend is cpu else map
    fixed_encoding, moving_encoding = map_images(
        lambda item: encode_image(*item), [(fixed, fixed_grid), (moving, moving_grid)]
    )
    fixed_encodings[model] = fixed_encoding
    model.check_domain(fixed, fixed_encoding)
    model.check_domain(moving, moving_encoding)
    return fixed_encoding, moving_encoding
