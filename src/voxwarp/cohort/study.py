"""A study: its rows, the names of its files, and reading and writing its manifest."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from voxwarp import __version__
from voxwarp.cohort.schema import FORMAT_VERSION, PairVerdict, StoredPair, StudyKind, StudyManifest
from voxwarp.errors import InputError
from voxwarp.io.files import PathLike, require_existing_path, to_path, translate_parse_errors, write_atomically
from voxwarp.io.limits import require_known_format
from voxwarp.io.output_directory import read_manifest
from voxwarp.registration.result_directory import RESULT_FORMAT, STUDY_FILE, STUDY_FORMAT

PAIRS_DIRECTORY = "pairs"
THUMBNAILS_DIRECTORY = "thumbnails"
HIDDEN_DIRECTORY = ".voxwarp"
TABLE_FILE = "results.csv"
PAGE_FILE = "index.html"
TEMPLATE_FILE = "template.nii.gz"
VOLUMES_FILE = "volumes.csv"

_BATCH_OUTPUT_NAMES = (PAIRS_DIRECTORY, THUMBNAILS_DIRECTORY, TABLE_FILE, PAGE_FILE)
OUTPUT_NAMES: dict[StudyKind, tuple[str, ...]] = {
    "batch": _BATCH_OUTPUT_NAMES,
    "template": (*_BATCH_OUTPUT_NAMES, TEMPLATE_FILE),
    "apply": (VOLUMES_FILE,),
}
_PROPAGATED_FILE_PATTERN = re.compile(r".*_[0-9a-f]{10}(_\d+)?\..*")  # A pair name followed by a suffix


@dataclass(frozen=True, kw_only=True)
class PairRecord:
    """One row of a study: a pair of images and its outcome.

    Attributes:
        name: The unique name of the pair, from which its file names are derived.
        inputs: The path of each input by its role, such as `moving` or `fixed_mask`.
        verdict: The result's verdict, or `pending`. `apply_to_study` gives `left out` if the registration had failed.
        reason: The explanation of the verdict, or the error message.
        output: The path of the result relative to `Study.folder`, or None if the pair has no result.
        scores: The quality metrics. After `apply_to_study`, the volume of each label in mm³.
        seconds: The run time of the registration.
        warnings: The warnings about the pair's inputs.
        fingerprint: A hash of the inputs and options, by which a later run identifies the result.
        model: The name or path of the model that the registration used, or "none". It is empty if the pair has no
            result, after `apply_to_study`, and for a result of voxwarp 0.1.0.
    """

    name: str
    inputs: dict[str, str]
    verdict: PairVerdict = "pending"
    reason: str = ""
    output: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    seconds: float | None = None
    warnings: list[str] = field(default_factory=list)
    fingerprint: str = ""
    model: str = ""


@dataclass(frozen=True, repr=False)
class Study:
    """The outcome of `batch`, `template` or `apply_to_study`.

    Attributes:
        folder: The directory of the study.
        kind: The command that wrote it: `batch`, `template` or `apply`.
        rows: One record per pair.
        fingerprint: A hash of the inputs and options that all rows have in common.
    """

    folder: Path
    kind: StudyKind
    rows: list[PairRecord]
    fingerprint: str = ""

    @property
    def failed(self) -> list[PairRecord]:
        """The rows whose verdict is `failed`."""
        return [row for row in self.rows if row.verdict == "failed"]

    @property
    def is_finished(self) -> bool:
        """Whether no row is pending."""
        return all(row.verdict != "pending" for row in self.rows)

    @property
    def template(self) -> Path | None:
        """The path of the template image, or None if `template` did not write this study."""
        return self.folder / TEMPLATE_FILE if self.kind == "template" else None

    @property
    def files(self) -> list[str]:
        """The names of the study's top-level files and directories that exist."""
        return [name for name in OUTPUT_NAMES[self.kind] if (self.folder / name).exists()]

    def save(self) -> None:
        """Write the manifest, study.json, atomically."""
        manifest = StudyManifest(
            format_name=STUDY_FORMAT,
            format_version=FORMAT_VERSION,
            voxwarp_version=__version__,
            kind=self.kind,
            fingerprint=self.fingerprint,
            pairs=[StoredPair(**vars(row)) for row in self.rows],
        )
        with write_atomically(self.folder / STUDY_FILE) as temporary_path:
            # Unlike `msgspec.json`, `json` preserves NaN scores and paths that are not valid UTF-8.
            temporary_path.write_text(json.dumps(msgspec.to_builtins(manifest)) + "\n")

    def __repr__(self) -> str:
        return f"Study({str(self.folder)!r}, {len(self.rows)} rows, {len(self.failed)} failed)"


def load_study(folder: PathLike) -> Study:
    """Read the study that `batch`, `template` or `apply_to_study` wrote to the directory `folder`."""
    directory = require_existing_path(to_path(folder, "study"))
    path = directory / STUDY_FILE
    if not path.is_file():
        raise InputError(
            f"{directory}: is not a study, as it has no {STUDY_FILE}. Give the directory that batch wrote."
        )
    with translate_parse_errors(path, "a study manifest"):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or content.get("format") != STUDY_FORMAT:
            raise InputError(f"{path}: was not written by voxwarp. Choose another directory.")
        require_known_format(directory, content["format_version"], FORMAT_VERSION)  # A newer schema may differ.
        manifest = msgspec.convert(content, StudyManifest)
    rows = [PairRecord(**msgspec.structs.asdict(pair)) for pair in manifest.pairs]
    return Study(directory, manifest.kind, rows, manifest.fingerprint)


def read_study_kind(directory: Path) -> StudyKind | None:
    """Return the command that wrote the study in `directory`, or None if it has no voxwarp manifest."""
    content = read_manifest(directory / STUDY_FILE, STUDY_FORMAT)
    return content["kind"] if content and content.get("kind") in list(OUTPUT_NAMES) else None


def list_outputs(directory: Path) -> set[Path]:
    """Return the entries of `directory` that belong to a result or a study, and so are not input images."""
    paths = {directory / name for name in RESULT_FORMAT.list_files(directory)}
    if kind := read_study_kind(directory):
        paths |= {directory / name for name in OUTPUT_NAMES[kind]}
    if kind == "apply":
        paths |= {path for path in directory.iterdir() if _PROPAGATED_FILE_PATTERN.fullmatch(path.name)}
    return paths
