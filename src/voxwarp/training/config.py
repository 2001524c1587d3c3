"""The options of a training run, and the loss that they select."""

import math
from numbers import Integral, Real
from typing import Literal

import msgspec
import numpy as np

from voxwarp.arguments import format_value, require_choice, require_flags
from voxwarp.errors import ArgumentError
from voxwarp.geometry.grid import Grid
from voxwarp.nn.modules import PAPER_WEIGHTS, RegistrationLoss

NetworkName = Literal["pyramid", "voxelmorph"]
TrainingMetric = Literal["auto", "cc", "mse"]

DEFAULT_MINUTES = 10.0

_SEED_LIMIT = 2**64  # The limit of `torch.manual_seed`
# The default λ and γ, by network and metric
_LOSS_WEIGHTS = {"voxelmorph": PAPER_WEIGHTS, "pyramid": {"cc": (1.0, 8.0), "mse": (0.04, 0.32)}}
_SYNTHETIC_LOSS_WEIGHTS = (1.0, 4.0)
# LNCC gives no gradient towards an edge outside its window, so MSE is added. Labels give one, so they need less.
_MSE_WEIGHT_WITHOUT_LABELS = 15
_MSE_WEIGHT_WITH_LABELS = 5


class TrainingConfig(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The options of `train` that are not files. Model files store them, and fingerprints are computed from them.

    The stored keys and their order must never change. A new field needs a default: it is then omitted from the
    fingerprint of a run that does not set it, so earlier checkpoints still resume.
    """

    network_name: NetworkName = msgspec.field(name="network")
    metric: TrainingMetric = msgspec.field(name="metric")
    smoothness: float = msgspec.field(name="smoothness")
    label_weight: float = msgspec.field(name="label_weight")
    minutes: float | None = msgspec.field(name="minutes")
    step_count: int | None = msgspec.field(name="steps")
    batch_size: int = msgspec.field(name="batch")  # Pairs in a step, over all processes
    aligned: bool = msgspec.field(name="aligned")
    spacing: float | None = msgspec.field(name="spacing")  # mm
    seed: int = msgspec.field(name="seed")
    synthesize: bool = msgspec.field(name="synthesize")
    has_texture: bool = msgspec.field(name="textured")

    def __post_init__(self) -> None:
        require_choice("network", self.network_name, NetworkName)
        require_choice("metric", self.metric, TrainingMetric)
        require_flags(aligned=self.aligned, synthesize=self.synthesize)
        for name, value in msgspec.structs.asdict(self).items():
            if isinstance(value, np.generic):  # JSON has no NumPy scalars.
                msgspec.structs.force_setattr(self, name, value.item())
        if (self.minutes is None) == (self.step_count is None):
            raise ArgumentError("`minutes` and `steps`: both set the length of the run. Give one of them.")
        if self.minutes is not None:
            _check_number("minutes", self.minutes)
        if self.step_count is not None:
            _check_number("steps", self.step_count, integer=True)
        _check_number("batch", self.batch_size, integer=True)
        if self.spacing is not None:
            _check_number("spacing", self.spacing)
        _check_number("smoothness", self.smoothness, allow_zero=True)
        _check_number("label_weight", self.label_weight, allow_zero=True)
        _check_number("seed", self.seed, integer=True, allow_zero=True)
        if self.seed >= _SEED_LIMIT:
            raise ArgumentError(f"`seed`: {self.seed} is out of range. Give an integer below {_SEED_LIMIT}.")

    def build_loss(self, grid: Grid, is_monomodal: bool, has_labels: bool, label_count: int) -> RegistrationLoss:
        """Return the training loss for images on `grid`, whose label indices are below `label_count`."""
        metric = "cc" if self.metric == "auto" else self.metric
        weights = _SYNTHETIC_LOSS_WEIGHTS if self.synthesize else _LOSS_WEIGHTS[self.network_name][metric]
        smoothness, label_weight = weights
        mse_weight = 0
        if self.metric == "auto" and self.network_name == "pyramid" and is_monomodal:
            mse_weight = _MSE_WEIGHT_WITH_LABELS if has_labels else _MSE_WEIGHT_WITHOUT_LABELS
        spacing = tuple(grid.spacing[grid.spatial_axis_mask][::-1].round(6).tolist())
        return RegistrationLoss(
            metric, smoothness * self.smoothness, label_weight * self.label_weight, spacing, mse_weight, label_count
        )


def _check_number(keyword: str, value: float, *, integer: bool = False, allow_zero: bool = False) -> None:
    """Raise `ArgumentError` unless `value` is a finite, positive number."""
    if isinstance(value, bool) or not isinstance(value, Integral if integer else Real):
        raise ArgumentError(f"`{keyword}`: got {format_value(value)}. Give {'an integer' if integer else 'a number'}.")
    if not (0 < float(value) < math.inf or (allow_zero and value == 0)):
        bound = "of 0 or more" if allow_zero else "above 0"
        raise ArgumentError(f"`{keyword}`: {value} is out of range. Give a number {bound}.")
