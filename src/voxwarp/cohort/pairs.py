"""The result directories of a study. A worker stages each one, and the process that holds the lock commits it."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from voxwarp.cohort.directory import StudyLock
from voxwarp.cohort.executor import TaskExecutor
from voxwarp.cohort.fingerprints import is_v1_fingerprint
from voxwarp.cohort.jobs import PairJob
from voxwarp.cohort.manifest import collect_results
from voxwarp.cohort.report import render_thumbnail
from voxwarp.cohort.study import PAIRS_DIRECTORY, THUMBNAILS_DIRECTORY, PairRecord, Study
from voxwarp.cohort.worker import COMPUTE_LOCK, TaskResult
from voxwarp.errors import ExecutionError, record_warnings
from voxwarp.io.bundled import NO_MODEL
from voxwarp.io.files import write_atomically
from voxwarp.io.identity import compute_file_digest
from voxwarp.registration.inputs import InputPair
from voxwarp.registration.pipeline import register_inputs
from voxwarp.registration.result import Registration
from voxwarp.registration.result_directory import RESULT_FILE_NAMES, RESULT_FORMAT, load_summary
from voxwarp.registration.schema import StudyDetails, Summary
from voxwarp.runtime.progress import AdvanceCallback, StageTimer

if TYPE_CHECKING:
    from voxwarp.models.model import Model

ResultFunction = Callable[[PairJob, InputPair, "Model | None", StageTimer], Registration]

_STAGED_RESULT_DIRECTORY = "result"
_STAGED_THUMBNAIL_FILE = "thumbnail.jpg"
_THUMBNAIL_QUALITY = 80


def register_pair(job: PairJob, inputs: InputPair, model: "Model | None", timer: StageTimer) -> Registration:
    """Register a pair as `register` does."""
    return register_inputs(inputs, job.config, model, timer)


def get_pair_file_names(pair_name: str) -> dict[str, str]:
    """Map each file that a pair may have, from its path in the staging directory to its path in the study."""
    names = {
        f"{_STAGED_RESULT_DIRECTORY}/{name}": f"{PAIRS_DIRECTORY}/{pair_name}/{name}" for name in RESULT_FILE_NAMES
    }
    return names | {_STAGED_THUMBNAIL_FILE: f"{THUMBNAILS_DIRECTORY}/{pair_name}.jpg"}


def build_pending_row(job: PairJob) -> PairRecord:
    """Return the row of a job that has no result yet."""
    inputs = {role: str(path) for role, path in job.sources.items()}
    return PairRecord(name=job.name, inputs=inputs, fingerprint=job.fingerprint)


def build_finished_row(row: PairRecord, summary: Summary) -> PairRecord:
    """Return `row` with the verdict, scores, model and fingerprint in the `summary` that a study stored for it."""
    assert summary.study is not None
    scores = {
        "similarity_before": summary.similarity.before,
        "similarity": summary.similarity.after,
        **({"dice_before": summary.dice.before, "dice": summary.dice.after} if summary.dice else {}),
        "folded_percent": summary.folded_percent,
        "sd_log_j": summary.sd_log_j,
        "size_ratio": float(np.prod(summary.quality.scales)),
    }
    return replace(
        row,
        verdict=summary.verdict,
        reason=" ".join(summary.reasons),
        output=f"{PAIRS_DIRECTORY}/{row.name}",
        scores=scores,
        seconds=round(sum(summary.stage_seconds.values()), 2),
        warnings=summary.study.warnings,
        fingerprint=summary.study.fingerprint,
        model="" if is_v1_fingerprint(summary.study.fingerprint) else summary.run.model_name or NO_MODEL,
    )


def complete_pending_rows(
    study: Study,
    jobs: list[PairJob],
    compute_result: ResultFunction,
    lock: StudyLock,
    executor: TaskExecutor,
    advance: AdvanceCallback,
) -> Study:
    """Compute the result of each pending row on a worker, and move it into the study."""
    for name in (PAIRS_DIRECTORY, THUMBNAILS_DIRECTORY):
        (lock.directory / name).mkdir(exist_ok=True)
    tasks = {
        job.name: partial(_stage_result, job, compute_result, lock.staging_directory / job.name)
        for job, row in zip(jobs, study.rows, strict=True)
        if row.verdict == "pending"
    }
    return collect_results(study, executor.run(tasks), partial(_commit_result, lock), lock, advance)


def _stage_result(job: PairJob, compute_result: ResultFunction, staging_directory: Path) -> dict[str, str]:
    """Compute and write a pair's files on a worker. Return their digests, by their future paths in the study."""
    timer = StageTimer()
    with record_warnings() as warnings:
        with timer("read"):
            inputs, model = job.read_inputs()
        with COMPUTE_LOCK:
            result = compute_result(job, inputs, model, timer)
    warnings = list(dict.fromkeys([*warnings, *result.typed_summary.warnings]))
    details = StudyDetails(fingerprint=job.fingerprint, digests=job.digests, warnings=warnings)
    shutil.rmtree(staging_directory, ignore_errors=True)  # A worker may have died while writing it.
    result.replace_summary(study=details).save(staging_directory / _STAGED_RESULT_DIRECTORY)
    with write_atomically(staging_directory / _STAGED_THUMBNAIL_FILE) as temporary_path:
        render_thumbnail(inputs.fixed, result.moved).save(temporary_path, quality=_THUMBNAIL_QUALITY)
    paths = {name: staging_directory / staged_name for staged_name, name in get_pair_file_names(job.name).items()}
    return {name: compute_file_digest(path) for name, path in paths.items() if path.exists()}


def _commit_result(lock: StudyLock, row: PairRecord, task_result: TaskResult) -> PairRecord:
    """Move the files of `_stage_result` into the study, and return the finished row."""
    staging_directory = lock.staging_directory / row.name
    summary = load_summary(staging_directory / _STAGED_RESULT_DIRECTORY)
    if summary is None:
        raise ExecutionError(
            f"{lock.directory}: the files that a worker wrote are not visible here. Use a shared file system."
        )
    lock.journal.record_digests(task_result.value)
    thumbnail_name = get_pair_file_names(row.name)[_STAGED_THUMBNAIL_FILE]
    (staging_directory / _STAGED_THUMBNAIL_FILE).replace(lock.directory / thumbnail_name)
    RESULT_FORMAT.move_files(staging_directory / _STAGED_RESULT_DIRECTORY, lock.directory / PAIRS_DIRECTORY / row.name)
    shutil.rmtree(staging_directory)
    return build_finished_row(row, summary)
