"""The split of the subjects into a training and a validation set."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from voxwarp.arguments import require_type
from voxwarp.errors import ArgumentError, InputError
from voxwarp.io.files import PathLike, require_existing_path, to_path
from voxwarp.io.subjects import Subject, resolve_image_name
from voxwarp.io.tables import read_text
from voxwarp.training.subjects import IndexPair, find_subjects

ValidationSpec = float | PathLike | Sequence[PathLike] | None  # A fraction, a list file, or names

_DEFAULT_VALIDATION_FRACTION = 0.1
_MAX_DEFAULT_VALIDATION_COUNT = 12
_MIN_SUBJECTS_FOR_DEFAULT_VALIDATION = 6
_LABELLED_VALIDATION_FRACTION = 0.25
_LIST_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".list", ".lst")


@dataclass(frozen=True)
class DatasetSplit:
    """The subjects of a run, and the indices of those for training and for validation."""

    subjects: list[Subject]
    training_indices: list[int]
    training_pairs: list[IndexPair] | None  # None allows any two of `training_indices`.
    validation_pairs: list[IndexPair]
    has_held_out_subjects: bool  # If False, `validation_pairs` are training pairs.

    def is_labelled(self, *indices: int) -> bool:
        """Return whether all the subjects at `indices` have a label map."""
        return _is_labelled(self.subjects, indices)

    def list_training_pairs(self) -> list[IndexPair]:
        """Return `training_pairs`, or each training subject with the next. Labelled pairs exclude the others."""
        indices = sorted(self.training_indices, key=lambda index: not self.is_labelled(index))
        pairs = self.training_pairs or list(itertools.pairwise(indices))
        return [pair for pair in pairs if self.is_labelled(*pair)] or pairs

    def list_files(self) -> list[Path]:
        """Return every subject's image, label map and masks."""
        return [path for subject in self.subjects for path in subject.get_sources("image").values()]


def split_dataset(
    images: Sequence[PathLike],
    labels: PathLike | None,
    atlas: Subject | None,
    table: PathLike | None,
    validation: ValidationSpec,
    seed: int,
) -> DatasetSplit:
    """Return the split of the subjects that the arguments of `train` name. `table` is its `pairs`."""
    subjects, pairs = find_subjects(images, labels, atlas, table)
    if len(subjects) < 2:
        raise InputError(
            f"{images[0] if images else '`images`'}: training needs at least two images. "
            "Give a directory of images, or several files."
        )
    groups = _group_connected_subjects(len(subjects), pairs if table and pairs else [])
    if atlas:  # It is in every pair, so it cannot be held out.
        groups.pop()
    held_out = _select_held_out_subjects(subjects, groups, validation, 2 if pairs is None else 1, seed)
    training_indices = [index for index in range(len(subjects)) if index not in held_out]
    if pairs is None:
        training_pairs = None
        validation_pairs = _build_cyclic_pairs(subjects, held_out, training_indices)
    else:
        training_pairs = [pair for pair in pairs if pair[1] not in held_out]
        validation_pairs = [pair for pair in pairs if pair[1] in held_out] or pairs
    if len(training_indices) < 2 or training_pairs == []:
        raise ArgumentError("`validation`: leaves no pair to train on. Hold out fewer images.")
    labelled_pairs = [pair for pair in validation_pairs if _is_labelled(subjects, pair)]
    return DatasetSplit(subjects, training_indices, training_pairs, labelled_pairs or validation_pairs, bool(held_out))


def _is_labelled(subjects: list[Subject], indices: Iterable[int]) -> bool:
    return all(subjects[index].labels for index in indices)


def _group_connected_subjects(subject_count: int, pairs: list[IndexPair]) -> list[list[int]]:
    """Return the connected components of the graph of `pairs`. Each stays on one side of the split."""
    edges = np.array(pairs, int).reshape(-1, 2).T
    graph = coo_array((np.ones(edges.shape[1]), tuple(edges)), (subject_count, subject_count))
    group_count, group_indices = connected_components(graph, directed=False)
    groups: list[list[int]] = [[] for _ in range(group_count)]
    for index, group_index in enumerate(group_indices):
        groups[group_index].append(index)
    return groups


def _build_cyclic_pairs(subjects: list[Subject], held_out: set[int], training_indices: list[int]) -> list[IndexPair]:
    """Return each held-out subject paired with the next, labelled ones first. Training subjects fill in if needed."""
    indices = sorted(held_out or training_indices, key=lambda index: subjects[index].labels is None)
    if len(indices) == 1:
        indices += training_indices[:1]
    return list(itertools.pairwise([*indices, indices[0]]))


def _select_held_out_subjects(
    subjects: list[Subject], groups: list[list[int]], validation: ValidationSpec, min_count: int, seed: int
) -> set[int]:
    """Return the indices of the subjects that `validation` selects, as a union of whole `groups`."""
    require_type("validation", validation, Real | os.PathLike | Iterable | None, "a fraction, or a list of images")
    if isinstance(validation, float | int | Real | None):
        target_count = _compute_validation_count(validation, sum(map(len, groups)), min_count)
        return _sample_groups(subjects, groups, target_count, min_count, seed)
    named_indices = _find_named_subjects(subjects, validation)
    if atlas_indices := named_indices.difference(*groups):
        raise InputError(
            f"`validation`: {subjects[min(atlas_indices)].image} is the atlas, which is in every pair. "
            "List only other images."
        )
    return {index for group in groups if named_indices.intersection(group) for index in group}


def _compute_validation_count(fraction: float | None, subject_count: int, min_count: int) -> int:
    if fraction is None:
        if subject_count < _MIN_SUBJECTS_FOR_DEFAULT_VALIDATION:
            return 0
        return min(max(round(_DEFAULT_VALIDATION_FRACTION * subject_count), min_count), _MAX_DEFAULT_VALIDATION_COUNT)
    if not 0 <= fraction < 1:
        raise ArgumentError(
            f"`validation`: {fraction} is not a fraction from 0 to below 1. Give one, or a list of images."
        )
    return max(round(fraction * subject_count), min_count) if fraction else 0


def _sample_groups(
    subjects: list[Subject], groups: list[list[int]], target_count: int, min_count: int, seed: int
) -> set[int]:
    """Return the union of random `groups`, with about `target_count` subjects."""
    shuffled = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
    labelled = [group for group in shuffled if _is_labelled(subjects, group)]
    # Labelled subjects give the most informative validation, but training needs most of them.
    preferred = []
    if len(labelled) >= 2 * min_count:
        preferred = labelled[: max(int(_LABELLED_VALIDATION_FRACTION * len(labelled)), min_count)]
    max_count = max(target_count, sum(map(len, groups)) // 2)
    indices: set[int] = set()
    for group in [*preferred, *sorted(shuffled, key=lambda group: _is_labelled(subjects, group))]:
        if len(indices) < target_count and len(indices) + len(group) <= max_count:
            indices.update(group)
    return indices


def _find_named_subjects(subjects: list[Subject], listing: PathLike | Sequence[PathLike]) -> set[int]:
    """Return the indices of the subjects that `listing` names."""
    names, base_directory = _read_names(listing)
    image_paths = [subject.image for subject in subjects]
    index_by_path = {path.resolve(): index for index, path in enumerate(image_paths)}
    indices = set()
    for name in filter(None, (name.strip(" \t\"',;") for name in names)):
        path = resolve_image_name(name, image_paths, base_directory)
        if path is None and name.startswith("#"):  # It is a comment, unless an image has this name.
            continue
        if path is None or path.resolve() not in index_by_path:
            raise InputError(
                f"`validation`: {name!r} is not among the images. List only their paths or names, one on each line."
            )
        indices.add(index_by_path[path.resolve()])
    if not indices and isinstance(listing, str | Path):
        raise InputError(f"`validation`: {str(listing)!r} names no image. List some, or give 0 to hold out none.")
    return indices


def _read_names(listing: PathLike | Sequence[PathLike]) -> tuple[list[str], Path]:
    """Return the names in a sequence, a comma-separated string or a list file, and their base directory."""
    if not isinstance(listing, str | Path):
        return list(map(str, listing)), Path()  # type: ignore[arg-type]
    if Path(listing).suffix.lower() in _LIST_FILE_SUFFIXES:
        return read_text(require_existing_path(listing)).splitlines(), to_path(listing).parent
    return str(listing).split(","), Path()
