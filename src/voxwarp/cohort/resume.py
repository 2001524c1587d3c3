"""The matching of a run's pairs with the results of earlier runs, and the decision which are kept or replaced."""

import itertools
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import PurePath

from voxwarp.cohort.directory import StudyLock, is_unchanged_since
from voxwarp.cohort.fingerprints import have_same_inputs, is_v1_fingerprint
from voxwarp.cohort.jobs import PairJob
from voxwarp.cohort.pairs import build_finished_row, build_pending_row, get_pair_file_names
from voxwarp.cohort.study import PAIRS_DIRECTORY, PairRecord
from voxwarp.errors import InputError
from voxwarp.io.bundled import AUTO_MODEL
from voxwarp.io.outputs import OutputState, check_replaceable
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.result_directory import RESULT_FORMAT, SUMMARY_FILE, load_summary

logger = logging.getLogger(__name__)

# Given a job, its earlier row if any, and a stored fingerprint, it returns that fingerprint in the current format.
FingerprintMigrator = Callable[[PairJob, PairRecord | None, str], str]


def restore_v1_defaults(config: RegistrationConfig, lock: StudyLock) -> RegistrationConfig:
    """Return `config` without a model if it has `auto` and voxwarp 0.1.0, whose default was none, started the study."""
    if config.model != AUTO_MODEL or not lock.migration.continues_v1_study:
        return config
    logger.info(
        "%s: was started by voxwarp 0.1.0, so `model` defaults to none. Pass `overwrite=True` to recompute with auto.",
        lock.directory,
    )
    return replace(config, model=None)


def assign_earlier_names(
    jobs: Sequence[PairJob], earlier_rows: Sequence[PairRecord], migrate: FingerprintMigrator
) -> list[PairJob]:
    """Give each job the name of the earlier row that it continues, so that a moved project resumes.

    A job continues the row with its paths or its name. Failing that, it continues a row with the same content among
    the remaining rows whose moving image's path has the longest suffix in common with its own.
    """
    unmatched_rows = {row.name: row for row in earlier_rows}
    names_by_paths = {(row.inputs.get("fixed"), row.inputs.get("moving")): row.name for row in earlier_rows}
    earlier_names: dict[str, str] = {}

    def record_match(job: PairJob, name: str | None) -> None:
        if job.name not in earlier_names and name in unmatched_rows:
            earlier_names[job.name] = unmatched_rows.pop(name).name

    for job in jobs:
        record_match(job, names_by_paths.get((str(job.sources["fixed"]), str(job.sources["moving"]))))
    for job in jobs:
        record_match(job, job.name)
    rows_by_suffix: dict[tuple[str, ...], list[PairRecord]] = defaultdict(list)
    for row in unmatched_rows.values():
        for suffix in _list_path_suffixes(PurePath(row.inputs["moving"])):
            rows_by_suffix[suffix].append(row)
    for job in (job for job in jobs if job.name not in earlier_names):
        candidates = next(filter(None, map(rows_by_suffix.get, _list_path_suffixes(job.sources["moving"]))), [])
        for row in candidates:
            if job.name not in earlier_names and have_same_inputs(migrate(job, row, row.fingerprint), job.fingerprint):
                record_match(job, row.name)
    used_names = set(earlier_names.values())

    def get_name(job: PairJob) -> str:
        """Return the job's earlier name, or an unused one: another job may continue the row that had its path."""
        alternatives = itertools.chain([job.name], (f"{job.name}_{index}" for index in itertools.count(2)))
        return earlier_names.get(job.name) or next(name for name in alternatives if name not in used_names)

    return [replace(job, name=get_name(job)) for job in jobs]


def _list_path_suffixes(path: PurePath) -> list[tuple[str, ...]]:
    """Return the trailing components of `path`, from all of them to the last one."""
    return [path.parts[index:] for index in range(len(path.parts))]


def plan_rows(jobs: Sequence[PairJob], lock: StudyLock, migrate: FingerprintMigrator) -> list[PairRecord]:
    """Return each job's row: finished if its stored result is complete and of the same inputs, otherwise pending.

    Raises:
        InputError: If a pending row would replace what `lock.overwrite` does not allow, or if its result would be
            mixed with those of another algorithm.
    """
    earlier_rows = {row.name: row for row in lock.earlier_study.rows}
    rows = []
    outdated_fingerprints = {}  # By pair name
    has_other_algorithm = False
    for job in jobs:
        row = build_pending_row(job)
        earlier_row = earlier_rows.get(job.name)
        directory = lock.directory / PAIRS_DIRECTORY / job.name
        summary = None if lock.overwrite else load_summary(directory)
        stored_fingerprint = summary.study.fingerprint if summary and summary.study else ""
        if summary and not _is_superseded(job, earlier_row, stored_fingerprint):
            migrated_fingerprint = migrate(job, earlier_row, stored_fingerprint)
            if not have_same_inputs(migrated_fingerprint, job.fingerprint):
                outdated_fingerprints[job.name] = migrated_fingerprint
                continue
            if all((directory / name).is_file() for name in RESULT_FORMAT.list_files(directory)):
                row = build_finished_row(row, summary)
                has_other_algorithm |= migrated_fingerprint != job.fingerprint
        if row.verdict == "pending":
            _check_pair_files(job.name, stored_fingerprint, lock)
        rows.append(row)
    if outdated_fingerprints:
        name, fingerprint = next(iter(outdated_fingerprints.items()))
        remark = " (voxwarp 0.1.0 compared modification times)" if is_v1_fingerprint(fingerprint) else ""
        raise InputError(
            f"{lock.directory}: holds {len(outdated_fingerprints)} of {len(jobs)} results for other inputs or "
            f"options{remark}, such as {PAIRS_DIRECTORY}/{name}. "
            "Choose another output, move those results away, or pass `overwrite=True` to recompute all."
        )
    if has_other_algorithm:
        check_other_algorithm(lock, has_pending_work=any(row.verdict == "pending" for row in rows))
    return rows


def _is_superseded(job: PairJob, earlier_row: PairRecord | None, stored_fingerprint: str) -> bool:
    """Return whether an interrupted run with `overwrite` has already decided to replace the stored result."""
    if earlier_row is None or earlier_row.output is not None:
        return False
    return earlier_row.fingerprint == job.fingerprint and stored_fingerprint != job.fingerprint


def check_other_algorithm(lock: StudyLock, has_pending_work: bool) -> None:
    """Warn that the stored results are of another algorithm, or raise `InputError` if this run would add to them."""
    cause = f"{lock.directory}: its results were computed with another version of the algorithm or the bundled model"
    if has_pending_work:
        raise InputError(f"{cause}, so new ones cannot be added. Choose another output, or pass `overwrite=True`.")
    logger.warning("%s. They are kept; pass `overwrite=True` to recompute them.", cause)


def _check_pair_files(pair_name: str, stored_fingerprint: str, lock: StudyLock) -> None:
    """Raise `InputError` unless every existing file of the pair may be replaced."""
    directory = lock.directory / PAIRS_DIRECTORY / pair_name
    result_paths = {directory / name for name in RESULT_FORMAT.list_files(directory)}
    for name in get_pair_file_names(pair_name).values():
        path = lock.directory / name
        if not os.path.lexists(path) or (lock.overwrite and path in result_paths):
            continue
        state = lock.journal.get_state(name)
        if state is OutputState.FOREIGN and path in result_paths:
            is_unchanged = is_v1_fingerprint(stored_fingerprint) and is_unchanged_since(path, directory / SUMMARY_FILE)
            state = OutputState.UNCHANGED if is_unchanged else OutputState.MODIFIED
        elif state is OutputState.FOREIGN and path.parent != directory:  # A thumbnail of voxwarp 0.1.0
            state = OutputState.UNCHANGED
        check_replaceable(path, state, lock.overwrite)
