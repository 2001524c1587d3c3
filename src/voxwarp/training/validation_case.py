"""One validation pair: its registration by the code that `register` runs, and the metrics of a result."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from voxwarp.evaluation.overlap import compute_dice
from voxwarp.evaluation.regularity import compute_regularity
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import LabelMap
from voxwarp.geometry.transform import Affine, AffineAndField
from voxwarp.kernels.backend import Backend
from voxwarp.models.encoding import ImageEncoding
from voxwarp.models.input_space import ModelInputSpace
from voxwarp.models.model import Model
from voxwarp.nn.conversion import to_batch
from voxwarp.nn.functional import local_cc, warp
from voxwarp.nn.modules import RegistrationLoss
from voxwarp.preprocessing.pyramid import FOREGROUND_THRESHOLD, ImagePyramid
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.estimate import estimate_transform
from voxwarp.registration.initialization import Initialization
from voxwarp.registration.model_initialization import initialize_from_encodings
from voxwarp.registration.plan import build_plan, run_plan
from voxwarp.registration.stages import FeatureExtraction, FieldPrediction
from voxwarp.runtime.progress import StageTimer
from voxwarp.training.dataset import CachedDataset, read_pyramid, read_subject_labels
from voxwarp.training.schema import ValidationMetrics
from voxwarp.training.split import DatasetSplit
from voxwarp.training.subjects import IndexPair


@dataclass(frozen=True)
class ValidationCase:
    """A pair at its native resolution, which may be finer than that of the cache."""

    fixed: ImagePyramid
    moving: ImagePyramid
    labels: tuple[LabelMap, LabelMap] | None  # None unless the two maps have a label in common
    grid: Grid  # The network's grid, in the space of the fixed image
    affine: Affine  # From the fixed to the moving image, through their alignments to the model's reference
    space: ModelInputSpace

    @classmethod
    def from_pair(cls, pair: IndexPair, split: DatasetSplit, dataset: CachedDataset, space: ModelInputSpace) -> Self:
        """Read the two subjects of `pair`, with the affine alignments that `dataset` has for them."""
        fixed_subject, moving_subject = (split.subjects[index] for index in pair)
        fixed_item, moving_item = (dataset[index] for index in pair)
        labels = None
        if set(fixed_item.present_labels) & set(moving_item.present_labels):
            labels = (read_subject_labels(fixed_subject), read_subject_labels(moving_subject))
        return cls(
            fixed=read_pyramid(fixed_subject, space.grid, dataset.backend),
            moving=read_pyramid(moving_subject, space.grid, dataset.backend),
            labels=labels,
            grid=space.grid.apply_affine(fixed_item.affine),
            affine=Affine(moving_item.affine @ np.linalg.inv(fixed_item.affine)),
            space=space,
        )

    @property
    def backend(self) -> Backend:
        """The backend that holds the images."""
        return self.fixed.backend

    @property
    def _moving_grid(self) -> Grid:
        return self.grid.apply_affine(self.affine.matrix)

    def encode_images(self, model: Model) -> tuple[ImageEncoding, ImageEncoding]:
        """Return the encodings of the fixed and the moving image."""
        return model.encode_image(self.fixed, self.grid), model.encode_image(self.moving, self._moving_grid)

    def predict_field(self, model: Model, augment: bool) -> AffineAndField:
        """Return the transform that the network predicts. `augment` permits test-time augmentation."""
        return model.predict_field(*self.encode_images(model), self.backend, augment=augment)

    def initialize_registration(self, model: Model) -> Initialization:
        """Return the initialisation for `register_with_model`. It does not depend on the model's refinement."""
        return initialize_from_encodings(
            (self.fixed, self.moving), RegistrationConfig(), model, self.encode_images(model), StageTimer()
        )

    def register_with_model(
        self, model: Model, initialization: Initialization, use_network: bool = True
    ) -> AffineAndField:
        """Return the result of `register`'s plan for `model`, or of that plan without the stages of the network."""
        plan = build_plan(RegistrationConfig(), initialization.selection, model if initialization.encodings else None)
        if not use_network:
            plan = [stage for stage in plan if not isinstance(stage, FieldPrediction | FeatureExtraction)]
        return run_plan(plan, initialization, self.fixed.grid, StageTimer()).transform

    def register_without_model(self, aligned: bool) -> AffineAndField:
        """Return `register`'s result as a field relative to `affine`, so that its loss is comparable to a network's."""
        config = RegistrationConfig(aligned=aligned, model=None)
        transform = estimate_transform(self.fixed, self.moving, self.fixed.grid, config, None, StageTimer()).transform
        dense = replace(transform.on(self.fixed.grid, self.backend), linear=self.affine)
        return dense.to_affine_and_field(self.backend)

    def compute_metrics(self, transform: AffineAndField, loss: RegistrationLoss) -> ValidationMetrics:
        """Return the metrics of `transform`. Dice and regularity are measured where `register` measures them."""
        similarity, loss_value = self._compute_similarity_and_loss(transform, loss)
        level = self.fixed.finest_level
        resampled = AffineAndField(level.grid, transform.resample_field(level.grid, self.backend), transform.linear)
        regularity = compute_regularity(resampled, level.volume[0] > FOREGROUND_THRESHOLD, self.backend)
        dice = self._compute_mean_dice(transform)
        return ValidationMetrics(dice, similarity, loss_value, regularity.folded_percent, regularity.sd_log_j)

    @torch.no_grad()
    def _compute_similarity_and_loss(self, transform: AffineAndField, loss: RegistrationLoss) -> tuple[float, float]:
        """Return the mean LNCC in the foreground and the unsupervised loss, both on the network's grid."""
        fixed, moving = (
            to_batch([self.space.resample_input(self.space.select_level(image), grid, None, self.backend)])
            for image, grid in ((self.fixed, self.grid), (self.moving, self._moving_grid))
        )
        field = to_batch([transform.resample_field(self.grid, self.backend)[-self.grid.ndim :]])
        foreground = fixed > FOREGROUND_THRESHOLD * self.space.intensity_scale
        return -float(local_cc(fixed, warp(moving, field), foreground)), float(loss(fixed, moving, field))

    def _compute_mean_dice(self, transform: AffineAndField) -> float | None:
        if self.labels is None:
            return None
        fixed, moving = self.labels
        (dice_by_label,) = compute_dice(fixed, moving, [transform.on(fixed.grid, self.backend)], self.backend)
        return float(np.mean(list(dice_by_label.values())))
