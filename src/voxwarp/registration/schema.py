"""The schema of a result's summary.json. Each `name` is a stored key, which must never change.

The file is one JSON object with the keys of `ResultHeader` and those of `Summary`. A key that an earlier release did
not write has a default.
"""

from collections.abc import Mapping
from typing import Any

import msgspec

from voxwarp.evaluation.quality_control import QualityMetrics, Verdict
from voxwarp.io.bundled import AUTO_MODEL
from voxwarp.optimization.criterion import HypothesisScore
from voxwarp.registration.config import TransformKind

FORMAT_NAME = "voxwarp-result"
FORMAT_VERSION = 1


class StoredConfig(msgspec.Struct, frozen=True, kw_only=True):
    """The options in `Summary.options` that readers of a result act on."""

    transform: TransformKind = msgspec.field(name="transform")
    metric: str = msgspec.field(name="metric")
    model: str | None = msgspec.field(name="model")
    volume: int | str | None = msgspec.field(name="volume")
    spacing: float | None = msgspec.field(name="spacing")
    series: str | None = msgspec.field(default=None, name="series")  # Absent in 0.1.0

    @property
    def explicit_model(self) -> str | None:
        """See `RegistrationConfig.explicit_model`."""
        return None if self.model == AUTO_MODEL else self.model


class RunDetails(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The values that the pipeline determined while it ran."""

    metric_name: str = msgspec.field(name="metric_used")
    masked_role: str | None = msgspec.field(name="background_left_out")  # The image whose background was masked
    device: str = msgspec.field(name="device")
    fill_value: float | None = msgspec.field(default=None, name="fill_value")  # None in 0.1.0, which filled with 0
    model_name: str | None = msgspec.field(default=None, name="model_used")  # Absent in 0.1.0, and without a model
    init_prefix: str = msgspec.field(default="", name="init_prefix")
    stripped_role: str | None = msgspec.field(default=None, name="skull_removed_from")  # By the model's brain mask
    hypotheses: tuple[HypothesisScore, ...] = msgspec.field(default=(), name="hypotheses")  # Absent in 0.1.0


class SimilarityScores(msgspec.Struct, frozen=True, kw_only=True):
    """The mean LNCC over the fixed foreground, from 0 to 1."""

    measure: str = msgspec.field(default="local_cc", name="measure")
    before: float = msgspec.field(name="before")
    after: float = msgspec.field(name="after")


class DiceScores(msgspec.Struct, frozen=True, kw_only=True):
    """The mean Dice scores, the final score of each label, and by role the labels that only one map contains."""

    before: float = msgspec.field(name="before")
    after: float = msgspec.field(name="after")
    by_label: dict[str, float] = msgspec.field(name="labels")
    unmatched_labels: dict[str, list[int]] = msgspec.field(default_factory=dict, name="unmatched_labels")


class StudyDetails(msgspec.Struct, frozen=True, kw_only=True):
    """The record by which a study recognises a finished pair."""

    fingerprint: str = msgspec.field(name="fingerprint")
    digests: dict[str, str] = msgspec.field(default_factory=dict, name="digests")  # Of the input files, by role
    warnings: list[str] = msgspec.field(name="warnings")


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """The typed form of `Registration.summary`."""

    input_paths: dict[str, str | None] = msgspec.field(name="inputs")  # By role; None for an input in memory
    options: dict[str, Any] = msgspec.field(name="settings")  # From `RegistrationConfig.to_json`; see `config`.
    run: RunDetails = msgspec.field(name="found")
    stage_seconds: dict[str, float] = msgspec.field(name="seconds")
    warnings: list[str] = msgspec.field(default_factory=list, name="warnings")
    verdict: Verdict = msgspec.field(name="verdict")
    reasons: list[str] = msgspec.field(name="reasons")
    similarity: SimilarityScores = msgspec.field(name="similarity")
    folded_percent: float = msgspec.field(name="folded_percent")
    folded_strict_percent: float = msgspec.field(name="folded_strict_percent")
    sd_log_j: float = msgspec.field(name="sd_log_j")
    quality: QualityMetrics = msgspec.field(name="evidence")
    dice: DiceScores | None = msgspec.field(default=None, name="dice")
    study: StudyDetails | None = msgspec.field(default=None, name="study")

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Summary":
        """Return the summary in a JSON object, ignoring other keys, or raise `msgspec.ValidationError`."""
        summary = msgspec.convert(stored, cls)
        msgspec.convert(summary.options, StoredConfig)
        return summary

    def to_json(self) -> dict[str, Any]:
        """Return a new JSON object with the stored keys. It omits `dice` and `study` if they are None."""
        stored = msgspec.to_builtins(self, enc_hook=lambda numpy_scalar: numpy_scalar.item())
        return {key: value for key, value in stored.items() if value is not None}

    @property
    def config(self) -> StoredConfig:
        """The typed form of `options`."""
        return msgspec.convert(self.options, StoredConfig)


class StoredGrids(msgspec.Struct, frozen=True, kw_only=True):
    """The grids of both images, from `Grid.to_json`."""

    fixed: dict[str, Any] = msgspec.field(name="fixed")
    moving: dict[str, Any] = msgspec.field(name="moving")


class FormatHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The keys that every format version has."""

    format_name: str = msgspec.field(name="format")
    format_version: int = msgspec.field(name="format_version")


class ResultHeader(FormatHeader, frozen=True, kw_only=True):
    """The keys that describe the result directory, which `Registration.summary` omits."""

    voxwarp_version: str = msgspec.field(name="voxwarp_version")
    grids: StoredGrids = msgspec.field(name="grids")
    linear_matrix: list[list[float]] = msgspec.field(name="linear")  # (4, 4), fixed to moving in RAS mm
    file_names: list[str] = msgspec.field(name="files")


HEADER_KEYS = frozenset(field.encode_name for field in msgspec.structs.fields(ResultHeader))
