"""Resampling of users' data: the choice of interpolation and fill value, and the preservation of labels."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

import numpy as np

from voxwarp.arguments import format_value, require_choice
from voxwarp.errors import ArgumentError, InputError
from voxwarp.geometry.background import estimate_background
from voxwarp.geometry.base import Transform
from voxwarp.geometry.content import Content, classify_content
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import Image, Picture
from voxwarp.geometry.resample import Interpolation, InterpolationChoice, resample
from voxwarp.geometry.small_labels import restore_small_labels, warn_about_lost_labels
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend

# In a series, the volume whose content has the highest priority decides the plan.
_CONTENT_PRIORITIES: dict[Content, int] = {"constant": 0, "labels": 1, "ambiguous": 2, "intensities": 3}


@dataclass(frozen=True)
class ResamplingPlan:
    """The interpolation and the fill value for an image, or for every volume of a series."""

    interpolation: Interpolation
    fill: float | None  # None stands for the border colour of a raster image.
    is_label_map: bool

    def apply(self, image: Image, transform: Transform, grid: Grid, backend: Backend = cpu) -> Image:
        """Return `image(transform(x))` on `grid`. A label that the result lacks is named in an `InputWarning`."""
        moved = resample(image, transform, grid, self.interpolation, backend, self.fill)
        if self.interpolation == "label":
            restore_small_labels(image, moved, transform)
        if self.is_label_map:
            warn_about_lost_labels(image, moved)
        return moved


def require_resampling_options(interpolation: object, fill: object) -> None:
    """Raise `ArgumentError` unless `interpolation` is a known choice, and `fill` is None or fits in float32."""
    require_choice("interpolation", interpolation, InterpolationChoice)
    if fill is not None and (not isinstance(fill, Real) or abs(float(fill)) > float(np.finfo(np.float32).max)):
        raise ArgumentError(f"`fill`: {format_value(fill)} is not a float32 value. Give a number, or nan.")


def plan_resampling(
    volumes: Iterable[Image], interpolation: InterpolationChoice = "auto", fill: float | None = None
) -> ResamplingPlan:
    """Resolve `interpolation="auto"` and `fill=None` for one image, or for all the `volumes` of a series.

    Raises:
        InputError: If `interpolation` is `auto`, and the content could be either labels or intensities.
    """
    require_resampling_options(interpolation, fill)
    image, content = _find_representative_volume(volumes, interpolation)
    if interpolation == "auto":
        if content == "ambiguous":
            raise InputError(
                f"{image.name}: could hold either labels or intensities. "
                'Pass `interpolation="label"` or `interpolation="linear"`.'
            )
        interpolation = "linear" if content == "intensities" else "label"
    is_label_map = interpolation == "label" or (interpolation == "nearest" and content == "labels")
    fill_value = _select_default_fill(image, is_label_map) if fill is None else float(fill)
    return ResamplingPlan(interpolation, fill_value, is_label_map)


def _select_default_fill(image: Image, is_label_map: bool) -> float | None:
    if isinstance(image, Picture) and not is_label_map:
        return None
    background = estimate_background(image)
    if background > 0 and (is_label_map or classify_content(image) == "labels"):
        return 0.0  # A positive label on the border is a structure, not the background.
    return float(round(background)) if is_label_map else background


def _find_representative_volume(volumes: Iterable[Image], interpolation: InterpolationChoice) -> tuple[Image, Content]:
    """Return the volume that decides the plan, and its content. A series holds labels only if all its volumes do."""
    representative: tuple[Image, Content] | None = None
    for image in volumes:
        if interpolation in ("auto", "nearest"):
            content = classify_content(image)
        elif _is_constant(image):
            content = "constant"
        else:
            return image, "labels" if interpolation == "label" else "intensities"
        if representative is None or _CONTENT_PRIORITIES[content] > _CONTENT_PRIORITIES[representative[1]]:
            representative = image, content
        if content == "intensities":
            break
    assert representative is not None
    return representative


def _is_constant(image: Image) -> bool:
    """Return whether the finite voxels have one value. For most images, the central plane already shows otherwise."""
    array = image.array[0]
    parts = (array[len(array) // 2], array)
    return not any(np.fmin.reduce(part, axis=None) < np.fmax.reduce(part, axis=None) for part in parts)
