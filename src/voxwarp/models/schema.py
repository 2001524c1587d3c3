"""The JSON header of a model file. Each `name` is a stored key, which must never change."""

from typing import Annotated, Any

import msgspec

from voxwarp.models.refinement import RefinementConfig

FORMAT_VERSION = 1
# Real brains give at most 0.40 between subjects, and at least 0.62 within one, across contrasts and surgery.
SAME_SUBJECT_CORRELATION = 0.52
HEADER_KEY = "voxwarp"  # In the metadata of the safetensors file


class DomainCheck(msgspec.Struct, frozen=True):
    """The anatomy that a model was trained on.

    Attributes:
        anatomy_name: Its name in messages.
        min_confidence: An image whose segmentation is less confident is outside the domain.
        diameter_ranges_mm: The range of each diameter of the tissue's equivalent ellipsoid, shortest first. Automatic
            selection tries the model only on images within these ranges.
        min_same_subject_correlation: Above this `ClassMaps.compute_detail_correlation`, two images show one subject.
    """

    anatomy_name: str = msgspec.field(name="name")
    min_confidence: Annotated[float, msgspec.Meta(ge=0, le=1)] = msgspec.field(name="least_sureness")
    diameter_ranges_mm: tuple[tuple[float, float], ...] = msgspec.field(default=(), name="diameter_ranges_mm")
    min_same_subject_correlation: float = msgspec.field(
        default=SAME_SUBJECT_CORRELATION, name="min_same_subject_correlation"
    )


class ModelHeader(msgspec.Struct, frozen=True, kw_only=True):
    """Everything in a model file but its tensors. A checkpoint's header has these keys too."""

    format_version: int = msgspec.field(name="format_version")
    voxwarp_version: str = msgspec.field(name="voxwarp_version")
    network_name: str = msgspec.field(name="network")
    architecture: dict[str, Any] = msgspec.field(name="architecture")  # See `stored_names`.
    grid: dict[str, Any] = msgspec.field(name="grid")
    intensity_scale: float = msgspec.field(name="brightness")
    reference_affine: list[list[float]] | None = msgspec.field(name="reference_affine")
    refinement: RefinementConfig | None = msgspec.field(name="refinement")
    domain: DomainCheck | None = msgspec.field(default=None, name="organ")
    training: dict[str, Any] = msgspec.field(name="training")
    class_labels: tuple[int, ...] = msgspec.field(default=(), name="class_labels")
