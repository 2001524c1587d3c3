"""The input paths of a study, and the pair names that are derived from them."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from voxwarp.arguments import require_type
from voxwarp.cohort.study import list_outputs
from voxwarp.errors import ArgumentError, InputError
from voxwarp.io.bundled import get_bundled_name, list_model_files
from voxwarp.io.discovery import canonicalize_path, search_images
from voxwarp.io.files import PathLike, to_path
from voxwarp.io.images.dispatch import get_image_stem, is_path
from voxwarp.io.images.templates import get_template_keyword, is_template
from voxwarp.registration.pipeline import get_model_name

# These do not help to identify an image.
_GENERIC_DIRECTORY_NAMES = frozenset(
    {"anat", "data", "func", "images", "imagestr", "mri", "nifti", "nii", "raw", "rawdata", "scans"}
)
_MAX_LABEL_BYTES = 60
_DIGEST_LENGTH = 10


def to_worker_path(source: object, parameter_name: str) -> Path:
    """Return a path that identifies the same file in every worker: an absolute path, or a bundled resource's name."""
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"{parameter_name}: got {type(source).__name__}, but workers read their inputs from files. "
            "Save it, and give its path."
        )
    return Path(get_template_keyword(source)) if is_template(source) else canonicalize_path(to_path(source))


def to_worker_model_path(model: object) -> str | None:
    """Return `model` as every worker can resolve it: None, "auto", a bundled model's name, or an absolute path."""
    if model is None or (isinstance(model, str | os.PathLike) and not list_model_files(model)):
        return get_bundled_name(model) or get_model_name(model)
    return str(to_worker_path(model, "model"))


def to_path_list(sources: PathLike | Sequence[PathLike], parameter_name: str) -> list[Path]:
    """Return the worker paths of a single path, or of a sequence or iterator of paths."""
    if isinstance(sources, Sequence | Iterator) and not is_path(sources):
        return [to_worker_path(source, parameter_name) for source in sources]
    return [to_worker_path(sources, parameter_name)]


def find_study_images(sources: list[Path], pattern: str | None, output: PathLike) -> list[Path]:
    """Return the images of `sources`, without the study directory `output` and voxwarp's other outputs."""
    require_type("pattern", pattern, str | None, "a glob such as '*_T1w.nii.gz'")
    output_directory = to_path(output, "output").resolve()
    if output_directory in sources:
        raise InputError(f"{output}: is an input directory, and cannot be the output too. Give a new directory.")

    def list_skipped_paths(directory: Path) -> set[Path]:
        is_parent = directory.resolve() == output_directory.parent
        return list_outputs(directory) | ({directory / output_directory.name} if is_parent else set())

    return search_images(sources, pattern, list_skipped_paths)


def build_pair_name(*image_paths: Path) -> str:
    """Return a readable name that is safe in file names and URLs, and depends only on `image_paths`."""
    digest = hashlib.sha256(b"\0".join(map(os.fsencode, image_paths))).hexdigest()[:_DIGEST_LENGTH]
    return f"{'_to_'.join(map(_build_image_label, image_paths))}_{digest}"


def _build_image_label(path: Path) -> str:
    """Return the stem of `path`, preceded by the names of its two parent directories if they add information."""
    stem = get_image_stem(path) or path.name
    directory_names = [
        name for name in path.parts[-3:-1] if name.casefold() not in _GENERIC_DIRECTORY_NAMES and name not in stem
    ]
    label = re.sub(r"[^\w-]+", "_", "_".join([*directory_names, stem]))
    return label.encode()[-_MAX_LABEL_BYTES:].decode(errors="ignore").strip("_-") or "scan"
