"""Subjects: the images in a directory, and the label maps that belong to them by their file names."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from voxwarp.errors import InputError
from voxwarp.io.files import PathLike, path_exists, require_existing_path, to_path
from voxwarp.io.images.dicom import split_series_selector
from voxwarp.io.images.dispatch import get_image_stem

ANNOTATION_NAMES = ("labels", "mask", "exclude")  # The optional fields of `Subject`

_LABEL_SUFFIX = re.compile(r"[-_.](gt|d?seg|segmentation|labels?|mask)$")
_CHANNEL_SUFFIX = re.compile(r"_0000$")  # As in nnU-Net's datasets

_NameIndex = dict[str, list[Path]]  # Images by normalised name


@dataclass(frozen=True)
class Subject:
    """The path of an image, and those of its optional label map, mask and exclusion mask."""

    image: Path
    labels: Path | None = None
    mask: Path | None = None
    exclude: Path | None = None

    def get_sources(self, role: str) -> dict[str, Path]:
        """Return the paths that are set, by input name: `role` ("fixed" or "moving"), `role`_labels, and so on."""
        annotations = {f"{role}_{name}": getattr(self, name) for name in ANNOTATION_NAMES}
        return {role: self.image} | {name: path for name, path in annotations.items() if path}


def find_images(sources: Iterable[PathLike]) -> list[Path]:
    """Return the absolute paths of the files among `sources` and of the images directly in its directories.

    Label maps that are named after one of the images are omitted.
    """
    return exclude_label_maps(_expand_directories(sources))


def exclude_label_maps(paths: list[Path]) -> list[Path]:
    """Return `paths` without the label maps and masks that are named after another of them."""
    name_index = _build_name_index(paths)
    return [path for path in paths if not (_has_label_suffix(path) and _find_matching_images(path, name_index))]


def match_labels(images: Sequence[Path], label_directory: PathLike | None) -> list[Subject]:
    """Return a subject for each of `images`, with the label map in `label_directory` that is named after it, if any.

    Raises:
        InputError: If a label map matches no image or several, or if no image has a label map.
    """
    if label_directory is None:
        return [Subject(image) for image in images]
    name_index = _build_name_index(images)
    # `images` may be a subset of a directory. The label maps of its other images are skipped, and not rejected.
    siblings = [path for directory in {image.parent for image in images} for path in _list_images(directory)]
    sibling_index = _build_name_index(siblings)
    sibling_images = {path for path in siblings if not _has_label_suffix(path)}
    label_maps: dict[Path, Path] = {}  # By image
    for label_map in _expand_directories([label_directory]):
        matches = _find_matching_images(label_map, name_index)
        if label_map in sibling_images or (not matches and _find_matching_images(label_map, sibling_index)):
            continue
        if not matches:
            raise InputError(
                f"{label_map}: matches no image. "
                "Give it the name of its image, with or without _gt, _seg or _label, or move it elsewhere."
            )
        image = matches[0]
        if len(matches) > 1 or image in label_maps:
            conflicting_path = matches[1] if len(matches) > 1 else label_maps[image]
            raise InputError(
                f"{label_map}: cannot be matched, since {image} and {conflicting_path} share its name. Rename one."
            )
        label_maps[image] = label_map
    if not label_maps:
        raise InputError(f"{label_directory}: has labels for none of the images. Check the path and the file names.")
    return [Subject(image, label_maps.get(image)) for image in images]


def find_listed_file(entry: str, images: Sequence[Path], directory: Path) -> Path | None:
    """Return the file that `entry` names, by a path relative to `directory` or by the name of one of `images`."""
    path = directory / to_path(entry.replace("\\", "/"))
    if path_exists(split_series_selector(path)[0]):
        return path.absolute()
    matches = [image for image in images if entry.casefold() in (image.name.casefold(), _normalize_name(image))]
    if len(matches) > 1:
        raise InputError(f"{entry}: could be {matches[0]} or {matches[1]}. Give its path.")
    return matches[0] if matches else None


def resolve_image_name(entry: str, images: Sequence[Path], directory: Path) -> Path | None:
    """Return the result of `find_listed_file` or, failing that, the file at `entry` from the working directory."""
    return find_listed_file(entry, images, directory) or find_listed_file(entry, (), Path())


def _list_images(directory: Path) -> list[Path]:
    return sorted(
        path
        for path in directory.iterdir()
        if get_image_stem(path) and not path.name.startswith(".") and not path.is_dir()
    )


def _expand_directories(sources: Iterable[PathLike]) -> list[Path]:
    """Return the distinct absolute paths of `sources`, with each directory replaced by the images directly in it."""
    paths = []
    for source in map(require_existing_path, sources):
        source_paths = _list_images(source) if source.is_dir() else [source]
        if not source_paths:
            raise InputError(f"{source}: holds no images. Give the directory that directly contains the files.")
        paths += source_paths
    return list(dict.fromkeys(path.absolute() for path in paths))


def _normalize_name(path: Path) -> str:
    return (get_image_stem(path) or path.name).casefold()


def _has_label_suffix(path: Path) -> bool:
    return bool(_LABEL_SUFFIX.search(_normalize_name(path)))


def _build_name_index(images: Iterable[Path]) -> _NameIndex:
    name_index: _NameIndex = {}
    for image in images:
        full_name = _normalize_name(image)
        for name in {full_name, _CHANNEL_SUFFIX.sub("", full_name)}:
            name_index.setdefault(name, []).append(image)
    return name_index


def _find_matching_images(label_map: Path, name_index: _NameIndex) -> list[Path]:
    """Return the images that `label_map` is named after. A name with fewer suffixes removed takes precedence."""
    full_name = _normalize_name(label_map)
    names = [full_name, _LABEL_SUFFIX.sub("", full_name)]
    names += [_CHANNEL_SUFFIX.sub("", name) for name in names]
    for name in names:
        if matches := [image for image in name_index.get(name, []) if image != label_map]:
            return matches
    return []
