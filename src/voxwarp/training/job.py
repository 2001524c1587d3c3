"""The description of a training run, which is constant and equal in all of its processes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from voxwarp.io.v1_fingerprints import compute_v1_input_fingerprint
from voxwarp.models.model import Model
from voxwarp.training.config import TrainingConfig
from voxwarp.training.inputs import TrainingInputs
from voxwarp.training.split import DatasetSplit
from voxwarp.training.synthesis.base_images import add_base_images
from voxwarp.training.workspace import RunIdentity, Workspace


@dataclass(frozen=True)
class TrainingJob:
    """The inputs, options and output paths of a run.

    Attributes:
        start_model: The model in `inputs.start_from`.
        input_split: The split of the user's files.
        split: The split that is trained on. With `config.synthesize`, its images are derived from the label maps of
            `input_split`, and otherwise the two are equal.
    """

    inputs: TrainingInputs
    config: TrainingConfig
    workspace: Workspace
    start_model: Model | None
    input_split: DatasetSplit
    split: DatasetSplit

    @classmethod
    def from_inputs(
        cls, inputs: TrainingInputs, config: TrainingConfig, workspace: Workspace, start_model: Model | None
    ) -> Self:
        """Return the job for `inputs`, whose files are found and split, but not read."""
        inputs.check_combination(config)
        input_split = inputs.build_split(config.seed)
        split = add_base_images(input_split, workspace.base_image_directory) if config.synthesize else input_split
        return cls(inputs, config, workspace, start_model, input_split, split)

    @property
    def input_paths(self) -> list[Path]:
        """All of the user's files that the run reads."""
        return [*self.input_split.list_files(), *self.inputs.list_auxiliary_files()]

    def compute_identity(self) -> RunIdentity:
        """Return what a checkpoint must match to be resumed. Any change to its values invalidates users' runs."""
        split = self.input_split
        description = [
            msgspec.to_builtins(self.config),
            split.training_indices,
            split.training_pairs,
            split.validation_pairs,
        ]
        roles = [list(subject.get_sources("scan")) for subject in split.subjects]
        return RunIdentity(
            sources=[*split.list_files(), *filter(None, [self.inputs.start_from, self.inputs.texture])],
            description=[description, roles],
            version_1_fingerprint=compute_v1_input_fingerprint(
                (path.resolve() for path in self.input_paths), description
            ),
        )
