"""Scoring a model, its refinements and the baselines on the validation pairs."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from voxwarp.geometry.image import Image
from voxwarp.geometry.resample import resample
from voxwarp.geometry.transform import AffineAndField, Dense
from voxwarp.kernels import cpu
from voxwarp.models.input_space import ModelInputSpace
from voxwarp.models.model import Model
from voxwarp.models.refinement import RefinementConfig
from voxwarp.nn.modules import RegistrationLoss
from voxwarp.training.dataset import CachedDataset
from voxwarp.training.schema import ValidationMetrics
from voxwarp.training.selection import NETWORK_ONLY
from voxwarp.training.split import DatasetSplit
from voxwarp.training.subjects import IndexPair
from voxwarp.training.validation_case import ValidationCase

REGISTRATIONS_PER_COMPARISON = 3  # In `Validator.compare_with_baselines`

_MAX_TOTAL_VOXELS = 6e6  # In all fixed images together, so that validation stays a small part of a run
_MIN_PAIR_COUNT = 2
_MAX_PAIR_COUNT = 16
_MAX_COMPARISON_PAIR_COUNT = 9


@dataclass(frozen=True)
class ExampleRegistration:
    """The result of the network on one pair, for the report. All images are on the grid of `fixed`."""

    fixed: Image
    aligned: Image  # The moving image after the linear part of `transform`
    moved: Image
    transform: Dense


class Validator:
    """The first validation pairs of `split`, held in memory, and the methods that are scored on them.

    Attributes:
        last_duration_seconds: The duration of the last call of `score_network` or `score_baseline`.
    """

    def __init__(
        self,
        split: DatasetSplit,
        dataset: CachedDataset,
        space: ModelInputSpace,
        loss: RegistrationLoss,
        training_pairs: list[IndexPair],
    ) -> None:
        self.last_duration_seconds = 0.0
        self._loss = loss
        self._read_case = partial(ValidationCase.from_pair, split=split, dataset=dataset, space=space)
        self._cases: list[ValidationCase] = []
        for pair in split.validation_pairs[:_MAX_PAIR_COUNT]:
            voxel_count = sum(case.fixed.foreground_bounds.size for case in self._cases)
            if self.pair_count < _MIN_PAIR_COUNT or voxel_count < _MAX_TOTAL_VOXELS:
                self._cases.append(self._read_case(pair))
        # A few validation pairs can favour an untrained network by chance, so the comparison with no model adds
        # training pairs: a network that does not help on those does not help on others.
        voxels_per_pair = self._cases[0].fixed.foreground_bounds.size
        pair_limit = min(_MAX_COMPARISON_PAIR_COUNT, int(_MAX_TOTAL_VOXELS / voxels_per_pair))
        unused_pairs = [pair for pair in training_pairs if pair not in split.validation_pairs]
        self._extra_pairs = unused_pairs[: max(pair_limit - self.pair_count, 0)]

    @property
    def pair_count(self) -> int:
        """The number of validation pairs in use."""
        return len(self._cases)

    @property
    def comparison_pair_count(self) -> int:
        """The number of pairs in `compare_with_baselines`."""
        return self.pair_count + len(self._extra_pairs)

    def score_network(self, model: Model) -> ValidationMetrics:
        """Return the mean metrics of the network's field, without test-time augmentation or fold removal."""
        return self._score_method(lambda case: case.predict_field(model, augment=False))

    def score_baseline(self, aligned: bool) -> ValidationMetrics:
        """Return the mean metrics of `register` without a model, which has its own affine stage unless `aligned`."""
        return self._score_method(lambda case: case.register_without_model(aligned))

    def score_refinements(self, model: Model, refinements: dict[str, RefinementConfig]) -> dict[str, ValidationMetrics]:
        """Return the mean metrics of `register` with each of `refinements`, and with none under `NETWORK_ONLY`."""
        candidates: dict[str, RefinementConfig | None] = {NETWORK_ONLY: None, **refinements}
        metrics: dict[str, list[ValidationMetrics]] = {name: [] for name in candidates}
        for case in self._cases:
            initialization = case.initialize_registration(model)
            for name, refinement in candidates.items():
                transform = case.register_with_model(replace(model, refinement=refinement), initialization)
                metrics[name].append(case.compute_metrics(transform, self._loss))
        return {name: _average_metrics(pair_metrics) for name, pair_metrics in metrics.items()}

    def compare_with_baselines(
        self, model: Model, aligned: bool
    ) -> Iterator[tuple[ValidationMetrics, list[ValidationMetrics]]]:
        """For each comparison pair, yield the metrics with `model`, and those of the two methods without its network.

        These are `register` without a model, and the model's refinement from a zero field at its affine alignment.
        """
        refining_model = replace(model, refinement=model.refinement or RefinementConfig())
        for case in itertools.chain(self._cases, map(self._read_case, self._extra_pairs)):
            initialization = case.initialize_registration(model)
            transforms = (
                case.register_with_model(model, initialization),
                case.register_without_model(aligned),
                case.register_with_model(refining_model, initialization, use_network=False),
            )
            metrics, *baselines = (case.compute_metrics(transform, self._loss) for transform in transforms)
            yield metrics, baselines

    def compute_median_confidence(self, model: Model) -> float:
        """Return the median segmentation confidence of `model` over the validation images."""
        return float(np.median([encoding.confidence for case in self._cases for encoding in case.encode_images(model)]))

    def register_example(self, model: Model) -> ExampleRegistration:
        """Return the result of the network on the first pair."""
        case = self._cases[0]
        fixed, moving = (
            Image.from_array(cpu.to_device(image.finest_level.volume), image.grid)
            for image in (case.fixed, case.moving)
        )
        transform = case.predict_field(model, augment=True).on(fixed.grid, case.backend)
        aligned = resample(moving, transform.linear, fixed.grid)
        return ExampleRegistration(fixed, aligned, resample(moving, transform, fixed.grid), transform)

    def _score_method(self, register_case: Callable[[ValidationCase], AffineAndField]) -> ValidationMetrics:
        start_time = time.perf_counter()
        metrics = _average_metrics([case.compute_metrics(register_case(case), self._loss) for case in self._cases])
        self.last_duration_seconds = time.perf_counter() - start_time
        return metrics


def _average_metrics(pair_metrics: Sequence[ValidationMetrics]) -> ValidationMetrics:
    """Return the mean of each metric. That of Dice is over the pairs that have labels."""
    dice_values = [metrics.dice for metrics in pair_metrics if metrics.dice is not None]
    rows = [[metrics.similarity, metrics.loss, metrics.folded_percent, metrics.sd_log_j] for metrics in pair_metrics]
    return ValidationMetrics(float(np.mean(dice_values)) if dice_values else None, *np.mean(rows, 0).tolist())
