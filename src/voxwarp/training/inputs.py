"""The files that a training run reads: which combinations are valid, and which files go unused."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from voxwarp.errors import ArgumentError, warn
from voxwarp.io.discovery import canonicalize_path
from voxwarp.io.files import PathLike, require_existing_path, to_path
from voxwarp.io.images.dispatch import get_image_stem, is_path
from voxwarp.io.subjects import Subject
from voxwarp.training.config import TrainingConfig
from voxwarp.training.split import DatasetSplit, ValidationSpec, split_dataset

_MAX_LISTED_ITEMS = 5


@dataclass(frozen=True, kw_only=True)
class TrainingInputs:
    """The arguments of `train` that name files."""

    images: Sequence[PathLike]
    labels: PathLike | None
    atlas: PathLike | None
    atlas_labels: PathLike | None
    pairs: PathLike | None
    validation: ValidationSpec
    texture: PathLike | None
    start_from: PathLike | None

    def check_combination(self, config: TrainingConfig) -> None:
        """Raise `ArgumentError` if an input needs another, or contradicts `config`."""
        if self.atlas_labels and not self.atlas:
            raise ArgumentError("`atlas_labels`: given without an atlas. Add `atlas`.")
        has_custom_loss = config.metric != "auto" or not config.label_weight
        if config.synthesize and (self.labels or self.atlas or self.pairs or has_custom_loss):
            raise ArgumentError(
                "`synthesize=True`: pairs the label maps at random, and uses their Dice as the loss. "
                "Leave out `labels`, `atlas`, `pairs`, `metric` and `label_weight=0`."
            )
        if self.texture and not config.synthesize:
            raise ArgumentError("`texture`: applies only to synthetic images. Add `synthesize=True`.")

    def build_split(self, seed: int) -> DatasetSplit:
        """Return the subjects that these inputs name, split into training and validation."""
        atlas = None
        if self.atlas:
            atlas_image = require_existing_path(self.atlas)
            atlas = Subject(atlas_image, require_existing_path(self.atlas_labels) if self.atlas_labels else None)
        return split_dataset(self.images, self.labels, atlas, self.pairs, self.validation, seed)

    def list_auxiliary_files(self) -> list[Path]:
        """Return the input files that belong to no subject."""
        sources = (self.start_from, self.pairs, self.validation, self.texture)
        paths = [to_path(source) for source in sources if is_path(source)]  # type: ignore[arg-type]
        return list(filter(os.path.isfile, paths))

    def warn_of_unused_files(self, used_paths: Iterable[Path]) -> None:
        """Warn of the images and subdirectories in `images`, and the subdirectories of `labels`, that are not used.

        A label map directly in `labels` is either matched, rejected, or named after an image that the caller left out.
        """
        canonical_paths = set(map(canonicalize_path, used_paths))
        canonical_paths |= {parent for path in canonical_paths for parent in path.parents}
        entries = [entry for source in self.images for entry in _list_entries(to_path(source))]
        if self.labels:
            entries += filter(Path.is_dir, _list_entries(to_path(self.labels)))
        unused_paths = [entry for entry in dict.fromkeys(entries) if canonicalize_path(entry) not in canonical_paths]
        if unused_paths:
            warn(
                f"{abbreviate_list(unused_paths)}: not used in training. Subdirectories are not searched, label maps "
                "need `labels`, and `pairs` selects only the images in its rows."
            )


def abbreviate_list(items: Sequence[object]) -> str:
    """Return the first items, separated by commas, and the count of the rest."""
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return ", ".join(map(str, items[:_MAX_LISTED_ITEMS])) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def _list_entries(source: Path) -> list[Path]:
    """Return the visible images and subdirectories in `source`, or `source` itself if it is a file."""
    if not source.is_dir():
        return [source]
    visible_paths = (path for path in sorted(source.iterdir()) if not path.name.startswith("."))
    return [path for path in visible_paths if path.is_dir() or get_image_stem(path)]
