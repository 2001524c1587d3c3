"""Finding the subjects of a training run, and the pairs to which an atlas or a table restricts them."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from voxwarp.errors import ArgumentError, InputError
from voxwarp.io.files import PathLike, require_existing_path
from voxwarp.io.pair_table import read_pairs
from voxwarp.io.subjects import Subject, find_images, match_labels

IndexPair = tuple[int, int]  # The indices of the fixed and the moving subject


def find_subjects(
    images: Sequence[PathLike], labels: PathLike | None, atlas: Subject | None, table: PathLike | None
) -> tuple[list[Subject], list[IndexPair] | None]:
    """Return the subjects and their pairs, or None if any two may be paired. An atlas is the last subject."""
    if atlas and table:
        raise ArgumentError("`atlas` and `pairs`: both select the pairs to train on. Give one of them.")
    image_paths = find_images(images)
    if table:
        return _read_table_subjects(table, image_paths, labels)
    subjects = match_labels(image_paths, labels)
    if atlas is None:
        return subjects, None
    return _pair_with_atlas(subjects, atlas, bool(labels))


def _read_table_subjects(
    table: PathLike, image_paths: list[Path], labels: PathLike | None
) -> tuple[list[Subject], list[IndexPair]]:
    """Return one subject for each image in `table`. The table's files take precedence over those in `labels`."""
    rows = read_pairs(table, image_paths)
    listed_paths = {subject.image.resolve(): subject.image for row in rows for subject in row}
    matched = {subject.image.resolve(): subject for subject in match_labels(list(listed_paths.values()), labels)}
    table_files: dict[Path, dict[str, Path]] = {path: {} for path in matched}
    for subject in (subject for row in rows for subject in row):
        files = table_files[subject.image.resolve()]
        for role, path in asdict(subject).items():
            if path and files.setdefault(role, path).resolve() != path.resolve():
                raise InputError(
                    f"{table}: gives both {files[role]} and {path} as the {role} of {subject.image}. "
                    "Training takes one for each image: keep one."
                )
    subjects = [replace(subject, **table_files[path]) for path, subject in matched.items()]
    indices = {path: index for index, path in enumerate(matched)}
    return subjects, [(indices[fixed.image.resolve()], indices[moving.image.resolve()]) for fixed, moving in rows]


def _pair_with_atlas(
    subjects: list[Subject], atlas: Subject, has_labels: bool
) -> tuple[list[Subject], list[IndexPair]]:
    """Return the pairs of `atlas` with each other subject. If it is among `subjects`, it may take their labels."""
    duplicates = [subject for subject in subjects if subject.image.samefile(require_existing_path(atlas.image))]
    others = [subject for subject in subjects if subject not in duplicates]
    atlas = Subject(atlas.image, atlas.labels or (duplicates[0].labels if duplicates else None))
    if has_labels and atlas.labels is None:
        raise InputError(f"{atlas.image}: has no labels to compare with those of the images. Add `atlas_labels`.")
    return [*others, atlas], [(len(others), index) for index in range(len(others))]
