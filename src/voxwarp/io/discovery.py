"""Recursive search for images below a directory, as in a BIDS dataset."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from voxwarp.errors import InputError
from voxwarp.io.files import PathLike, require_existing_path, to_path
from voxwarp.io.images import dicom
from voxwarp.io.images.dispatch import get_image_stem
from voxwarp.io.subjects import exclude_label_maps

logger = logging.getLogger(__name__)

_MAX_LOGGED_PATHS = 3

OutputLister = Callable[[Path], Collection[Path]]  # Returns the entries of a directory that voxwarp wrote.


def search_images(sources: Iterable[PathLike], pattern: str | None, list_outputs: OutputLister) -> list[Path]:
    """Return the files among `sources`, and the images below its directories. A DICOM directory is one image.

    One line is logged for each reason for which paths were skipped.

    Args:
        pattern: A glob that is matched with the end of each path below a directory, in any letter case.
        list_outputs: Selects the entries to skip, besides hidden ones, `derivatives` and label maps.
    """
    images = []
    skipped: dict[str, list[Path]] = defaultdict(list)
    for source in map(to_path, sources):
        require_existing_path(dicom.split_series_selector(source)[0])
        if not source.is_dir():
            images.append(source)
            continue
        paths = list(_TreeSearch(list_outputs, skipped).iterate_images(source))
        if pattern:
            skipped[f"no match for {pattern}"] += [path for path in paths if not _matches_pattern(path, pattern)]
            paths = [path for path in paths if _matches_pattern(path, pattern)]
        if not paths:
            _log_skipped_paths(skipped)
            if pattern:
                raise InputError(
                    f"{source}: holds no image that matches {pattern}. Give a pattern such as '*_T1w.nii.gz'."
                )
            raise InputError(f"{source}: holds no images. Give the directory that contains them.")
        images += paths
    _log_skipped_paths(skipped)
    return list(dict.fromkeys(map(canonicalize_path, images)))


def canonicalize_path(path: Path) -> Path:
    """Return the absolute form of `path`, with its directories resolved.

    A symbolic link to a file keeps its name, because git-annex names the target after its hash.
    """
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def _matches_pattern(path: Path, pattern: str) -> bool:
    return PurePosixPath(path.as_posix().casefold()).match(pattern.casefold())


def _log_skipped_paths(skipped: dict[str, list[Path]]) -> None:
    for reason, paths in skipped.items():
        if paths:
            listing = ", ".join(map(str, paths[:_MAX_LOGGED_PATHS])) + ", ..." * (len(paths) > _MAX_LOGGED_PATHS)
            logger.info("Skipped %d (%s): %s", len(paths), reason, listing)


@dataclass(frozen=True)
class _TreeSearch:
    """A depth-first search that follows symbolic links, and visits each directory once."""

    list_outputs: OutputLister
    skipped: dict[str, list[Path]]  # By reason
    visited: set[Path] = field(default_factory=set)

    def iterate_images(self, directory: Path) -> Iterator[Path]:
        self.visited.add(directory.resolve())
        entries = self._list_entries(directory)
        image_files = [path for path in entries if get_image_stem(path) and not path.is_dir()]
        non_dicom_files = [path for path in image_files if path.suffix.lower() not in dicom.SUFFIXES]
        other_entries = (path for path in entries if not get_image_stem(path))
        if len(non_dicom_files) < len(image_files) or any(map(dicom.has_signature, other_entries)):
            yield directory
        images = exclude_label_maps(non_dicom_files)
        self.skipped["label maps named after an image"] += sorted(set(non_dicom_files) - set(images))
        yield from images
        for subdirectory in filter(Path.is_dir, entries):
            if subdirectory.resolve() in self.visited:
                self.skipped["already searched under another path"].append(subdirectory)
            else:
                yield from self.iterate_images(subdirectory)

    def _list_entries(self, directory: Path) -> list[Path]:
        """Return the entries of `directory` to search, and record the images and directories among the others."""
        outputs = self.list_outputs(directory)
        entries = []
        for path in sorted(directory.iterdir()):
            skip_reason = _get_skip_reason(path, outputs)
            if skip_reason is None:
                entries.append(path)
            elif get_image_stem(path) or path.is_dir():
                self.skipped[skip_reason].append(path)
        return entries


def _get_skip_reason(path: Path, outputs: Collection[Path]) -> str | None:
    if path in outputs or path.name.startswith(".voxwarp"):
        return "outputs of voxwarp"
    if path.name.startswith("."):
        return "hidden"
    return "derivatives" if path.name.casefold() == "derivatives" else None
