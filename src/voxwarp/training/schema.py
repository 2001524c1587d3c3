"""The JSON that training stores. Each `name` is a stored key, which must never change."""

from typing import Any

import msgspec

from voxwarp.training.config import TrainingConfig

CHECKPOINT_VERSION = 1  # It also covers the image cache beside the checkpoint.
SUMMARY_VERSION = 1


class ValidationMetrics(msgspec.Struct, frozen=True):
    """The scores of a registration, or their means over several pairs. The keys also name the log's columns."""

    dice: float | None = msgspec.field(name="dice")  # None without labels
    similarity: float = msgspec.field(name="similarity")  # Mean LNCC
    loss: float = msgspec.field(name="loss")  # The unsupervised loss (eq. 4)
    folded_percent: float = msgspec.field(name="folded_percent")
    sd_log_j: float = msgspec.field(name="sd_log_j")

    @property
    def selection_metric(self) -> float:
        """Dice or, without labels, the negative loss. Similarity alone would reward an irregular field."""
        return -self.loss if self.dice is None else self.dice


class ValidationRecord(msgspec.Struct, frozen=True):
    """The result of one validation during training."""

    step: int = msgspec.field(name="step")
    elapsed_seconds: float = msgspec.field(name="seconds")
    training_loss: float | None = msgspec.field(name="training_loss")  # The mean since the previous record
    metrics: ValidationMetrics = msgspec.field(name="scores")


class RunState(msgspec.Struct, kw_only=True):
    """The properties of a run's dataset, and the run's progress."""

    label_values: list[int] = msgspec.field(name="labels")  # Sorted, without the background
    is_monomodal: bool = msgspec.field(default=False, name="alike")
    step: int = msgspec.field(default=0, name="step")
    elapsed_seconds: float = msgspec.field(default=0.0, name="seconds")  # Summed over all calls of this run
    progress_fraction: float = msgspec.field(default=0.0, name="done")
    recent_losses: list[float] = msgspec.field(default_factory=list, name="losses")  # Since the last validation
    reserved_seconds: float = msgspec.field(default=0.0, name="closing_seconds")  # For the work after the last step


class CheckpointHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The keys that the header of a checkpoint has in addition to those of `ModelHeader`."""

    version: int = msgspec.field(default=1, name="checkpoint_version")  # voxwarp 0.1 did not store it.
    run: RunState = msgspec.field(name="run")
    records: list[ValidationRecord] = msgspec.field(name="records")
    baseline: ValidationMetrics | None = msgspec.field(name="baseline")


class CachedItemHeader(msgspec.Struct, frozen=True, kw_only=True):
    """The JSON file beside the voxels of an image in the cache."""

    grid: dict[str, Any] = msgspec.field(name="grid")
    present_labels: list[int] = msgspec.field(name="present")
    affine: list[list[float]] = msgspec.field(name="pose")


class TrainingSummary(msgspec.Struct, frozen=True, kw_only=True):
    """The `training` record of a model file, and so of `Model.training`. voxwarp 0.1 lacks the keys with defaults."""

    version: int = msgspec.field(default=1, name="format_version")
    config: TrainingConfig = msgspec.field(name="settings")
    image_count: int = msgspec.field(name="scans")  # Without the held-out images
    step: int = msgspec.field(name="step")  # The step whose weights the model has
    is_finished: bool = msgspec.field(default=True, name="finished")
    metrics: ValidationMetrics = msgspec.field(name="validation")
    baseline: ValidationMetrics | None = msgspec.field(default=None, name="baseline")  # Without a model
    beats_baseline: bool = msgspec.field(default=True, name="beats_baseline")
