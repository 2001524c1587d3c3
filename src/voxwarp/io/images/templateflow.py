"""The templates of TemplateFlow, which a user names as `templateflow:NAME[:CONTRAST][:KEY-VALUE...][:head]`.

The client's cache has a placeholder for every file of the archive, so a specifier is resolved by listing one
directory. The client's own queries would index the whole cache first, in every process.
"""

import io
import json
import math
import shutil
import threading
from contextlib import redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from voxwarp.errors import InputError, ResourceError
from voxwarp.io.files import translate_parse_errors, write_atomically
from voxwarp.runtime.extras import require_package

PREFIX = "templateflow:"

_DEFAULT_CONTRAST = "T1w"
_HEAD_OPTION = "head"  # Omits the brain mask.
_UNMASKED_SUFFIXES = ("mask", "dseg", "probseg")
_BRAIN_MASK_ENTITIES = ({"desc": "brain"}, {"label": "brain"})
_GRID_KEYS = ("cohort", "res")  # The entities that an image shares with its brain mask

_download_lock = threading.Lock()


@dataclass(frozen=True)
class TemplateFiles:
    """The cached files that a specifier selects, and its unambiguous form, which results record."""

    specifier: str
    image_path: Path
    mask_path: Path | None


@dataclass(frozen=True)
class _ArchiveFile:
    """A file with a BIDS name: tpl-NAME[_KEY-VALUE...]_SUFFIX.nii.gz."""

    path: Path
    entities: dict[str, str]
    suffix: str

    @classmethod
    def from_path(cls, path: Path) -> "_ArchiveFile":
        *parts, suffix = path.name.partition(".")[0].split("_")
        return cls(path, _parse_entities(parts[1:]), suffix)

    @property
    def specifier_tail(self) -> str:
        return ":".join([self.suffix, *(f"{key}-{value}" for key, value in self.entities.items())])


def fetch_template_files(specifier: str) -> TemplateFiles:
    """Return the files of `specifier`, and download those that are not cached. Raise `InputError` if that fails."""
    name, *options = specifier[len(PREFIX) :].split(":")
    root = _open_cache(specifier)
    directory = _find_template_directory(root, name, specifier)
    name = directory.name.removeprefix("tpl-")
    files = [_ArchiveFile.from_path(path) for path in sorted(directory.rglob("tpl-*.nii*"))]
    image_options = [option for option in options if option != _HEAD_OPTION]
    image = _select_image(files, image_options, _read_spacings(directory), specifier)
    is_head = _HEAD_OPTION in options
    mask_path = None if is_head else _find_brain_mask(files, image)
    for path in filter(None, (image.path, mask_path)):
        _download_file(path, root, name, specifier)
    return TemplateFiles(f"{PREFIX}{name}:{image.specifier_tail}" + f":{_HEAD_OPTION}" * is_head, image.path, mask_path)


def _parse_entities(parts: list[str]) -> dict[str, str]:
    """Return the KEY-VALUE items of `parts`. The archive writes one resolution as both res-1 and res-01."""
    pairs = (part.split("-", 1) for part in parts if "-" in part)
    return {key: str(int(value)) if key == "res" and value.isdecimal() else value for key, value in pairs}


def _open_cache(specifier: str) -> Path:
    """Return the cache directory. The client fills a new one with placeholders from its package, offline."""
    require_package("templateflow", specifier)
    try:
        from templateflow import TemplateFlowClient

        cache = TemplateFlowClient().cache
        cache.ensure()
    except OSError as error:
        raise ResourceError(
            f"{specifier}: its cache cannot be used ({error}). Set TEMPLATEFLOW_HOME to a writable directory."
        ) from error
    return Path(cache.config.root)


def _find_template_directory(root: Path, name: str, specifier: str) -> Path:
    directories = {path.name.removeprefix("tpl-"): path for path in sorted(root.glob("tpl-*/"))}
    for known_name, directory in directories.items():
        if known_name.lower() == name.lower():
            return directory
    remedy = f"Use one of {', '.join(directories)}" if directories else "Set TEMPLATEFLOW_HOME to TemplateFlow's cache"
    raise InputError(f"{specifier}: {root} has no template named {name!r}. {remedy}.")


def _read_spacings(directory: Path) -> dict[str, float]:
    """Return the largest voxel spacing in mm by resolution, for those that the template's description lists."""
    path = directory / "template_description.json"
    if not _is_cached(path):
        return {}
    with translate_parse_errors(path, "a template description"):
        resolutions = json.loads(path.read_bytes()).get("res", {})
        return {key.lstrip("0"): max(value["zooms"]) for key, value in resolutions.items() if "zooms" in value}


def _select_image(
    files: list[_ArchiveFile], options: list[str], spacings_mm: dict[str, float], specifier: str
) -> _ArchiveFile:
    """Return the file that matches `options` with the fewest other entities, at the resolution nearest to 1 mm."""
    contrast = ":".join(option for option in options if "-" not in option) or _DEFAULT_CONTRAST
    with_contrast = [file for file in files if file.suffix.lower() == contrast.lower()]
    if not with_contrast:
        contrasts = ", ".join(sorted({file.suffix for file in files}))
        remedy = f"Use one of {contrasts}" if contrasts else "Choose a template that has volumes"
        raise InputError(f"{specifier}: this template has no image of the contrast {contrast!r}. {remedy}.")

    def rank_file(file: _ArchiveFile) -> tuple[int, float, str]:
        resolution = file.entities.get("res", "")
        distance = abs(math.log(spacings_mm.get(resolution, math.inf)))
        return len(file.entities.keys() - {"res"}), distance, resolution

    entities = _parse_entities(options)
    matches = [file for file in with_contrast if entities.items() <= file.entities.items()]
    best_rank = min(map(rank_file, matches), default=None)
    best_matches = [file for file in matches if rank_file(file) == best_rank]
    if len(best_matches) == 1:
        return best_matches[0]
    choices = ", ".join(file.specifier_tail for file in best_matches or with_contrast)
    raise InputError(
        f"{specifier}: matches {len(best_matches)} images. After the template's name, give one of {choices}."
    )


def _find_brain_mask(files: list[_ArchiveFile], image: _ArchiveFile) -> Path | None:
    if image.suffix in _UNMASKED_SUFFIXES:
        return None
    grid_entities = {key: value for key, value in image.entities.items() if key in _GRID_KEYS}
    expected = [grid_entities | entities for entities in _BRAIN_MASK_ENTITIES]
    return next((file.path for file in files if file.suffix == "mask" and file.entities in expected), None)


def _is_cached(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _download_file(path: Path, root: Path, name: str, specifier: str) -> None:
    """Replace the placeholder `path` atomically by its content, unless it is cached.

    The client writes in place, and takes any file that is not empty as complete. So it downloads into a temporary
    cache, which neither an interruption nor a concurrent reader can corrupt.
    """
    from templateflow import TemplateFlowClient

    with _download_lock:  # `redirect_stderr` is not thread-safe.
        if _is_cached(path):
            return
        if path.is_symlink():
            raise InputError(f"{specifier}: {path} is a link without content. Fetch it with datalad get.")
        with TemporaryDirectory() as temporary_root:
            placeholder = Path(temporary_root).resolve() / path.relative_to(root)
            placeholder.parent.mkdir(parents=True)
            placeholder.touch()
            try:
                with redirect_stderr(io.StringIO()):  # The client prints its own progress.
                    TemplateFlowClient(Path(temporary_root).resolve(), use_datalad=False).get(name, raise_empty=True)
            except (OSError, RuntimeError) as error:
                raise ResourceError(
                    f"{specifier}: {path.name} is not in {root}, and its download failed ({type(error).__name__}). "
                    "Run once with network access, or set TEMPLATEFLOW_HOME to a cache that has the file."
                ) from error
            with write_atomically(path) as temporary_path:
                shutil.copyfile(placeholder, temporary_path)
