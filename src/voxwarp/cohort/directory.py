"""Exclusive access to a study's directory for one run, under the rule of `voxwarp.io.outputs`."""

import logging
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from voxwarp.cohort.fingerprints import FingerprintMigration
from voxwarp.cohort.report import list_overview_files, write_overview_file
from voxwarp.cohort.schema import StudyKind
from voxwarp.cohort.study import (
    HIDDEN_DIRECTORY,
    OUTPUT_NAMES,
    PAGE_FILE,
    TABLE_FILE,
    TEMPLATE_FILE,
    VOLUMES_FILE,
    Study,
    load_study,
)
from voxwarp.errors import InputError, warn
from voxwarp.io.files import PathLike, require_writable, to_path
from voxwarp.io.identity import DigestCache, compute_file_digest
from voxwarp.io.outputs import OutputJournal, OutputState, check_replaceable, lock_output
from voxwarp.registration.result_directory import STUDY_FILE

logger = logging.getLogger(__name__)

DIGEST_CACHE_FILE = f"{HIDDEN_DIRECTORY}/digests.json"
_JOURNAL_FILE = f"{HIDDEN_DIRECTORY}/outputs.jsonl"
_FINGERPRINT_MIGRATION_FILE = f"{HIDDEN_DIRECTORY}/fingerprints.json"
_STAGING_PARENT_DIRECTORY = f"{HIDDEN_DIRECTORY}/drafts"
_MAX_WRITE_SECONDS = 60  # The longest time between writing two files of one update


def is_unchanged_since(path: Path, manifest_path: Path) -> bool:
    """Return whether `path` is no newer than the manifest that was written with it.

    This is the only evidence for the files of voxwarp 0.1.0, which recorded no digests.
    """
    return path.stat().st_mtime <= manifest_path.stat().st_mtime + _MAX_WRITE_SECONDS


class StudyLock:
    """A locked study directory. `lock_study` creates it."""

    def __init__(self, earlier_study: Study, staging_directory: Path, overwrite: bool) -> None:
        self.directory = earlier_study.folder
        self.earlier_study = earlier_study  # The manifest as the previous run left it
        # Workers write only here, so the remote workers of a killed run cannot corrupt the study.
        self.staging_directory = staging_directory
        self.overwrite = overwrite
        self.digest_cache = DigestCache(self.directory / DIGEST_CACHE_FILE)
        fingerprints = [earlier_study.fingerprint, *(row.fingerprint for row in earlier_study.rows)]
        self.migration = FingerprintMigration(self.directory / _FINGERPRINT_MIGRATION_FILE, fingerprints, overwrite)
        self.journal = OutputJournal(self.directory, self.directory / _JOURNAL_FILE)
        self._overview_names = [
            name for name in (TABLE_FILE, PAGE_FILE, VOLUMES_FILE) if name in OUTPUT_NAMES[earlier_study.kind]
        ]
        self._published_study = earlier_study
        if earlier_study.rows and not (self.directory / _JOURNAL_FILE).exists():
            self._record_existing_files()

    def _record_existing_files(self) -> None:
        """Start the journal of a study that has none. A file that cannot be verified counts as modified."""
        digests = {}
        for name in [
            *list_overview_files(self.earlier_study),
            *([TEMPLATE_FILE] if self.earlier_study.template else []),
        ]:
            path = self.directory / name
            if not path.is_file():
                continue
            if name in (TABLE_FILE, VOLUMES_FILE):  # These are functions of the manifest.
                write_overview_file(self.earlier_study, self.staging_directory / name)
                is_unchanged = (self.staging_directory / name).read_bytes() == path.read_bytes()
            else:
                is_unchanged = is_unchanged_since(path, self.directory / STUDY_FILE)
            digests[name] = compute_file_digest(path) if is_unchanged else ""
        self.journal.record_digests(digests)

    def check_update(self, study: Study) -> None:
        """Raise `InputError` if publishing `study` would replace a modified overview file, or another study.

        Finished rows of the earlier run that `study` no longer has are logged.
        """
        if study.is_finished and study == self.earlier_study:
            return
        names = {row.name for row in study.rows}
        finished_rows = [
            row for row in self.earlier_study.rows if row.output and (self.directory / row.output).exists()
        ]
        unlisted_rows = [row for row in finished_rows if row.name not in names]
        if finished_rows and unlisted_rows == finished_rows and not self.overwrite:
            raise InputError(
                f"{self.directory}: holds {len(finished_rows)} finished results, all of other inputs or options. "
                "Choose another output, or pass `overwrite=True`."
            )
        for name in self._overview_names:
            check_replaceable(self.directory / name, self.journal.get_state(name), self.overwrite)
        if unlisted_rows:
            logger.info(
                "No longer listed: %d finished results, such as %s. Their files are kept.",
                len(unlisted_rows),
                unlisted_rows[0].output,
            )

    def publish(self, study: Study) -> None:
        """Bring the overview files and the manifest up to date with `study`. Up-to-date files are not written."""
        self.migration.save()
        is_outdated = study != self._published_study
        expected_names = list_overview_files(study)
        for name in self._overview_names:
            path = self.directory / name
            if not is_outdated and os.path.lexists(path):
                continue
            try:
                check_replaceable(path, self.journal.get_state(name), self.overwrite)
            except InputError:
                warn(f"{path}: was changed during the run, so it is not updated. Move it, and repeat the command.")
                continue
            if name in expected_names:
                with self.journal.write_file(name) as temporary_path:
                    write_overview_file(study, temporary_path)
            else:
                path.unlink(missing_ok=True)
        if is_outdated:
            study.save()  # Last, so that a current manifest implies current overview files.
            self._published_study = study


@contextmanager
def lock_study(output: PathLike, kind: StudyKind, inputs: Iterable[Path], overwrite: bool) -> Iterator[StudyLock]:
    """Lock the study directory `output`, creating it if needed. Foreign files and `inputs` are never replaced."""
    directory = to_path(output, "output").resolve()
    require_writable(directory)
    output_paths = {directory / name for name in (*OUTPUT_NAMES[kind], STUDY_FILE, HIDDEN_DIRECTORY)}
    for path in inputs:
        if any(not output_paths.isdisjoint([alias, *alias.parents]) for alias in (path, Path(os.path.realpath(path)))):
            raise InputError(f"{path}: is an input, and this run would overwrite it. Choose another output.")
    directory.mkdir(parents=True, exist_ok=True)
    staging_parent = directory / _STAGING_PARENT_DIRECTORY
    staging_directory = staging_parent / uuid.uuid4().hex[:12]
    with lock_output(directory):
        if not (directory / STUDY_FILE).exists():
            for path in filter(os.path.lexists, sorted(output_paths - {directory / HIDDEN_DIRECTORY})):
                check_replaceable(path, OutputState.FOREIGN, overwrite)
            Study(directory, kind, []).save()
        earlier_study = load_study(directory)
        if earlier_study.kind != kind:
            raise InputError(f"{output}: was written by voxwarp {earlier_study.kind}. Choose another output.")
        shutil.rmtree(staging_parent, ignore_errors=True)
        try:
            staging_directory.mkdir(parents=True)
            yield StudyLock(earlier_study, staging_directory, overwrite)
        finally:
            shutil.rmtree(staging_parent, ignore_errors=True)
