"""The content of study.json. Each `name` is a stored key, which must never change."""

from pathlib import Path
from typing import Literal

import msgspec

FORMAT_VERSION = 1

StudyKind = Literal["batch", "template", "apply"]  # The command that wrote the study
PairVerdict = Literal["ok", "check", "failed", "pending", "left out"]  # Only `apply_to_study` gives "left out".


class StoredPair(msgspec.Struct, frozen=True, kw_only=True):
    """The stored form of a `PairRecord`, which describes the fields."""

    name: str = msgspec.field(name="name")
    inputs: dict[str, str] = msgspec.field(name="inputs")
    verdict: PairVerdict = msgspec.field(default="pending", name="verdict")
    reason: str = msgspec.field(default="", name="reason")
    output: str | None = msgspec.field(default=None, name="output")
    scores: dict[str, float] = msgspec.field(default_factory=dict, name="scores")
    seconds: float | None = msgspec.field(default=None, name="seconds")
    warnings: list[str] = msgspec.field(default_factory=list, name="warnings")
    fingerprint: str = msgspec.field(default="", name="fingerprint")
    model: str = msgspec.field(default="", name="model")

    def __post_init__(self) -> None:
        if Path(self.name).name != self.name or self.name.startswith("."):  # It becomes a file name in the study.
            raise ValueError(f"the pair name {self.name!r} is a path")
        if not {"fixed", "moving"} <= self.inputs.keys():
            raise ValueError(f"the pair {self.name!r} lacks a fixed or a moving image")


class StudyManifest(msgspec.Struct, frozen=True, kw_only=True):
    """The top-level object of study.json."""

    format_name: str = msgspec.field(name="format")
    format_version: int = msgspec.field(name="format_version")
    voxwarp_version: str = msgspec.field(name="voxwarp_version")
    kind: StudyKind = msgspec.field(name="kind")
    fingerprint: str = msgspec.field(name="fingerprint")
    pairs: list[StoredPair] = msgspec.field(name="rows")
