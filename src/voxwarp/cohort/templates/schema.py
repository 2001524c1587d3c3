"""The JSON headers of the archives of an unfinished template. Each `name` is a stored key, which must never change.

An archive's header is one flat object, with the keys of `TransformHeader` and those of one of the other headers.
"""

from typing import Any

import msgspec

from voxwarp.evaluation.quality_control import Verdict
from voxwarp.registration.schema import RunDetails

FORMAT_VERSION = 1

Matrix = list[list[float]]  # 4×4, in RAS mm


class VersionHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The key that is read first, because the other keys of a newer format may differ."""

    format_version: int = msgspec.field(default=1, name="format_version")  # voxwarp 0.1.0 did not store it.


class TransformHeader(VersionHeader, frozen=True, kw_only=True):
    """The description of the transform in an archive."""

    grid: dict[str, Any] = msgspec.field(name="grid")
    linear_matrix: Matrix = msgspec.field(name="linear")
    quantization_step: float | None = msgspec.field(default=None, name="step")  # In voxels. None if it has no field.


class RegistrationHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The outcome of one image's registration in one iteration."""

    verdict: Verdict = msgspec.field(name="verdict")
    reasons: list[str] = msgspec.field(name="reasons")
    run: RunDetails = msgspec.field(name="found")
    warnings: list[str] = msgspec.field(default_factory=list, name="warnings")  # voxwarp 0.1.0 did not store them.
    intensity_range: tuple[float, float] = msgspec.field(name="units")  # The intensities that are normalised to 0 and 1
    has_template_grid: bool = msgspec.field(name="same_grid")


class IterationHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The outcome of a finished iteration. The dictionaries are keyed by pair name."""

    background_intensity: float = msgspec.field(name="background")
    is_on_input_grid: bool = msgspec.field(name="on_scans_grid")
    errors: dict[str, str] = msgspec.field(name="errors")
    initial_affines: dict[str, Matrix] = msgspec.field(name="poses")  # For the next iteration
