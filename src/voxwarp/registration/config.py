"""The options of a registration, declared once for every function that registers images.

`RegistrationConfig` holds the default, the description and the validation of each option. A public function selects its
subset with `**options: Unpack[...]`, which `signatures.expand_options` adds to its signature and docstring.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypedDict

import numpy as np

from voxwarp.arguments import require_choice, require_flags, require_type, to_positive_float
from voxwarp.errors import ArgumentError
from voxwarp.io.bundled import AUTO_MODEL
from voxwarp.io.images.conversion import (
    SeriesSelector,
    VolumeSelector,
    to_pixel_spacing,
    to_series_selector,
    to_volume_selector,
)
from voxwarp.optimization.affine import LinearTransformType
from voxwarp.optimization.regularizer import GAUSSIAN_REGULARIZER, Regularizer
from voxwarp.optimization.schedule import Preset
from voxwarp.registration.restriction import normalize_restriction
from voxwarp.similarity.metric import SimilarityMetric
from voxwarp.similarity.registry import METRICS

MetricChoice = Literal["auto", "cc", "mse", "mi", "mind"]
TransformKind = Literal["rigid", "affine", "deformable"]

_MAX_SMOOTHNESS = 100


@dataclass(frozen=True, kw_only=True)
class RegistrationConfig:
    """The validated options of one registration. `model` holds the name of the model, not the model."""

    transform: Annotated[
        TransformKind, "The transform to estimate. `deformable` is an affine stage followed by a deformable stage."
    ] = "deformable"
    aligned: Annotated[bool, "Skip the linear stage, because the images are already aligned."] = False
    preset: Annotated[Preset, "The trade-off between run time and accuracy."] = "default"
    metric: Annotated[
        MetricChoice | SimilarityMetric,
        "The similarity metric: local normalised cross-correlation (`cc`), mean squared error (`mse`), mutual "
        "information (`mi`) or MIND-SSC (`mind`). `auto` selects `cc`, `mi` or a sum of both and `mind` for each "
        "pair. `register` and `register_tensors` also accept an instance of a `SimilarityMetric` subclass.",
    ] = "auto"
    regularizer: Annotated[
        Regularizer, "An instance of a `Regularizer` subclass, which replaces Gaussian smoothing."
    ] = GAUSSIAN_REGULARIZER
    same_subject: Annotated[
        bool,
        "Use the intra-subject mode, which measures change: a rigid linear stage, then a symmetric and more strongly "
        "regularised deformation.",
    ] = False
    smoothness: Annotated[
        float, f"The regularisation strength as a multiple of the default, above 0 and at most {_MAX_SMOOTHNESS}."
    ] = 1.0
    model: Annotated[
        str | None,
        'The network that predicts the deformation: "brain" for the bundled model, a model file, or VoxelMorph\'s .h5 '
        'weights. "auto" uses the bundled model if both images are MR images of a whole human brain, and otherwise '
        'none. None or "none" uses no model.',
    ] = AUTO_MODEL
    refine: Annotated[
        bool | None, "Whether to optimise the predicted field on each pair. None uses the setting stored in the model."
    ] = None
    restrict: Annotated[
        str | None,
        "The voxel axes to which the deformation is confined, as for EPI distortion: one or two of i, j and k, or "
        '"sidecar" for the `PhaseEncodingDirection` of a BIDS sidecar. They are the moving image\'s axes, or the fixed '
        'image\'s with the prefix "fixed:". The linear stage is then rigid, and no model is used.',
    ] = None
    volume: Annotated[
        VolumeSelector, 'The volume of a 4-D image to use: a zero-based index, or "mean" for the temporal mean.'
    ] = None
    spacing: Annotated[
        float | None, "The pixel size in mm of raster images and arrays. None means a TIFF file's own, or else 1 mm."
    ] = None
    series: Annotated[
        SeriesSelector, "The series to read from a DICOM directory that holds several: its number, description or UID."
    ] = None

    def __post_init__(self) -> None:
        self._validate_values()
        for name, value in list(vars(self).items()):
            if isinstance(value, np.generic):  # The summary is JSON, which cannot hold NumPy scalars.
                object.__setattr__(self, name, value.item())
        if self.refine is not None:
            object.__setattr__(self, "refine", bool(self.refine))  # The plan tests `refine is False`.
        if self.restrict is not None:
            object.__setattr__(self, "restrict", normalize_restriction(self.restrict))
        self._validate_combination()

    def _validate_values(self) -> None:
        require_choice("transform", self.transform, TransformKind)
        require_choice("preset", self.preset, Preset)
        if not isinstance(self.metric, SimilarityMetric):
            require_choice("metric", self.metric, MetricChoice)
        require_type("regularizer", self.regularizer, Regularizer, "an instance of a subclass of Regularizer")
        require_flags(aligned=self.aligned, same_subject=self.same_subject)
        if self.refine is not None:
            require_flags(refine=self.refine)
        smoothness_range = f"a multiple of the default, above 0 and up to {_MAX_SMOOTHNESS}"
        if to_positive_float("smoothness", self.smoothness, smoothness_range) > _MAX_SMOOTHNESS:
            raise ArgumentError(f"smoothness: {self.smoothness} is out of range. Give {smoothness_range}.")
        to_pixel_spacing(self.spacing)
        to_volume_selector(self.volume)
        to_series_selector(self.series)

    def _validate_combination(self) -> None:
        if self.transform != "deformable" and (self.aligned or self.refine is False):
            conflict = "`aligned=True` skips that stage" if self.aligned else "`refine=False` applies to a deformation"
            raise ArgumentError(
                f'`transform="{self.transform}"`: runs only the linear stage, but {conflict}. Omit one of the two.'
            )
        if self.refine is False and not self.explicit_model:
            raise ArgumentError("`refine=False`: applies to the field that a model predicts. Add `model`.")
        if self.restrict and (self.transform != "deformable" or self.explicit_model or self.same_subject):
            raise ArgumentError(
                "`restrict`: confines the deformation of a registration without `model` and `same_subject`. "
                "Omit those, and `transform`."
            )
        if self.same_subject and self.explicit_model:
            raise ArgumentError(
                "`same_subject=True`: requires a symmetric registration, and a model is not symmetric. Omit `model`."
            )

    def to_json(self) -> dict[str, Any]:
        """Return the options as results store them: a custom metric or regulariser by its name."""
        stored = dict(vars(self), series=to_series_selector(self.series))
        if isinstance(self.metric, SimilarityMetric):
            stored["metric"] = self.metric.name
        if stored.pop("regularizer") != GAUSSIAN_REGULARIZER:
            stored["regularizer"] = self.regularizer.name
        return stored

    @property
    def explicit_model(self) -> str | None:
        """The name or the path of the model that the caller has chosen, or None for `auto` and for no model."""
        return None if self.model == AUTO_MODEL else self.model

    @property
    def explicit_metric(self) -> SimilarityMetric | None:
        """The metric that the caller has chosen, or None for `auto`."""
        return self.metric if isinstance(self.metric, SimilarityMetric) else METRICS.get(self.metric)

    @property
    def linear_transform_type(self) -> LinearTransformType | None:
        """The transform that the linear stage fits, or None if the stage is skipped."""
        if self.aligned:
            return None
        is_rigid = self.transform == "rigid" or self.restrict or (self.same_subject and self.transform == "deformable")
        return "rigid" if is_rigid else "affine"


class _CommonOptions(TypedDict, total=False):
    aligned: bool
    preset: Preset
    smoothness: float


class _StageOptions(TypedDict, total=False):
    transform: TransformKind
    refine: bool | None


class _ReadOptions(TypedDict, total=False):
    volume: VolumeSelector
    spacing: float | None
    series: SeriesSelector


class TensorOptions(_CommonOptions, _StageOptions, total=False):
    """The options of `register_tensors`."""

    metric: MetricChoice | SimilarityMetric
    regularizer: Regularizer


class RegisterOptions(TensorOptions, _ReadOptions, total=False):
    """The options of `register`: all of them."""

    same_subject: bool
    restrict: str | None


class AtlasOptions(_CommonOptions, _ReadOptions, total=False):
    """The options of `template` and `segment`, which always estimate an inter-subject deformation."""

    metric: MetricChoice


class BatchOptions(AtlasOptions, _StageOptions, total=False):
    """The options of `batch`."""

    same_subject: bool
    restrict: str | None
