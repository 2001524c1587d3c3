"""Segmentation by a model's network alone, and the brain mask of its labels."""

from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from voxwarp.errors import InputError, OutOfDomainError
from voxwarp.geometry.image import LabelMap
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import BoundaryMode, build_gaussian_kernel
from voxwarp.kernels.cpu.components import fill_holes, select_largest_component
from voxwarp.preprocessing.pyramid import ImagePyramid
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.model_selection import iterate_automatic_models

if TYPE_CHECKING:
    from voxwarp.models.encoding import ImageEncoding
    from voxwarp.models.model import Model

_SULCUS_SIGMA_MM = 1.5  # The mask closes gaps that are narrower than about 1.3 times this.


def encode_for_segmentation(
    image: ImagePyramid, model: "Model | None", config: RegistrationConfig
) -> "tuple[Model, ImageEncoding]":
    """Return `model`, or for None the bundled model that recognises `image`, with its encoding of `image`."""
    if model:
        _require_class_labels(model)
    for candidate in [model] if model else iterate_automatic_models(image, image, config, None):
        with suppress(OutOfDomainError):
            return candidate, _encode_image(candidate, image)
    raise OutOfDomainError(
        f"{image.name}: does not look like a 3-D MR image of a whole human brain, which the model needs. "
        "Give labelled images of this anatomy as `atlases`, or check the spacing and orientation in its header."
    )


def _require_class_labels(model: "Model") -> None:
    if not model.network.has_segmentation_head:
        raise InputError(
            f"{model.name}: has no segmentation head, which only a pyramid network that is trained with labels has. "
            "Use another model, or give `atlases`."
        )
    if not model.class_labels:
        raise InputError(
            f"{model.name}: does not store the label values of its classes, because its last training had no labels, "
            "kept the initial weights, or was by voxwarp 0.1.0. Fine-tune it with labels, or give `atlases`."
        )


def _encode_image(model: "Model", image: ImagePyramid) -> "ImageEncoding":
    if image.grid.ndim != model.space.grid.ndim:
        raise InputError(
            f"{image.name}: is {image.grid.ndim}-D, but {model.name} is a {model.space.grid.ndim}-D model. "
            "Use another model, or give `atlases`."
        )
    if model.space.reference is None:
        return model.encode_image(image, model.space.build_grid_around(image, model.network.size_multiple))
    encoding = model.align_and_encode(image, len(model.network.settings["widths"]))  # No field is predicted.
    model.check_domain(image, encoding)
    return encoding


def remove_islands(labels: LabelMap) -> LabelMap:
    """Return `labels` without the voxels outside the largest connected component of their foreground."""
    return LabelMap.from_array(labels.array * select_largest_component(labels.array[0] != 0), labels.grid, labels.name)


def compute_brain_mask(labels: LabelMap) -> LabelMap:
    """Return the foreground of `labels` with narrow sulci closed, as one connected component without holes."""
    foreground = labels.array != 0
    smoothed = cpu.empty(foreground.shape)
    kernel = build_gaussian_kernel(labels.grid.mm_to_voxels(_SULCUS_SIGMA_MM))
    cpu.convolve(cpu.to_device(foreground), kernel, BoundaryMode.EDGE, smoothed)
    mask = fill_holes(select_largest_component((foreground | (smoothed > 0.5))[0]))
    return LabelMap.from_array(mask[None].astype(np.uint8), labels.grid, "brain mask")
