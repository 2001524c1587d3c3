"""`template`: the construction of an unbiased average of many images."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from voxwarp.arguments import require_run_options
from voxwarp.cohort.directory import StudyLock, lock_study
from voxwarp.cohort.executor import ExecutorConfig, TaskExecutor
from voxwarp.cohort.fingerprints import (
    compute_model_digest,
    compute_registration_fingerprint,
    compute_v1_fingerprint,
    get_v1_options,
    have_same_inputs,
)
from voxwarp.cohort.jobs import PairJob
from voxwarp.cohort.pairs import complete_pending_rows
from voxwarp.cohort.paths import build_pair_name, find_study_images, to_path_list, to_worker_model_path
from voxwarp.cohort.resume import check_other_algorithm, plan_rows, restore_v1_defaults
from voxwarp.cohort.study import HIDDEN_DIRECTORY, TEMPLATE_FILE, PairRecord, Study
from voxwarp.cohort.templates.construction import run_iterations
from voxwarp.cohort.templates.iteration import TemplateIteration
from voxwarp.errors import InputError
from voxwarp.io.bundled import AUTO_MODEL, list_model_files
from voxwarp.io.files import PathLike
from voxwarp.io.images.dispatch import write_image
from voxwarp.io.outputs import check_replaceable
from voxwarp.kernels.devices import Device
from voxwarp.registration.config import AtlasOptions, RegistrationConfig
from voxwarp.registration.pipeline import open_model
from voxwarp.registration.signatures import expand_options
from voxwarp.runtime.progress import ProgressCallback, StageTimer, ignore_event
from voxwarp.runtime.threads import limit_threads, require_count

logger = logging.getLogger(__name__)

_ITERATIONS_DIRECTORY = f"{HIDDEN_DIRECTORY}/rounds"


@expand_options
def template(
    images: PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    pattern: str | None = None,
    rounds: int = 3,
    model: PathLike | None = AUTO_MODEL,
    device: Device = "auto",
    scheduler: Any = None,
    workers: int | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_event,
    **options: Unpack[AtlasOptions],
) -> Study:
    """Build an unbiased template, `Study.template`, and a result for each image with the template as the fixed image.

    Images that fail are excluded from the template: see `Study.failed`. Repeating the call resumes it. The parameters
    that are not listed here are those of `batch`.

    Args:
        images: At least two image files, or directories to search recursively.
        output: The directory of the study.
        rounds: The number of deformable iterations, which follow one affine iteration. All but the last use the fast
            preset.
    """
    require_run_options(overwrite, progress)
    config = RegistrationConfig(model=to_worker_model_path(model), **options)
    executor_config = ExecutorConfig(scheduler, workers, threads, str(device))
    require_count("rounds", rounds)
    image_paths = sorted(find_study_images(to_path_list(images, "images"), pattern, output))
    if len(image_paths) < 2:
        raise InputError(
            f"`images`: a template requires at least two images, got {len(image_paths)}. "
            "Give a directory of images, or several files."
        )
    open_model(config.model)
    input_paths = [*image_paths, *list_model_files(config.model)]
    with limit_threads(threads), lock_study(output, "template", input_paths, overwrite) as lock:
        config = restore_v1_defaults(config, lock)
        jobs, stored_fingerprint = _plan_jobs(image_paths, config, int(rounds), executor_config.device, lock)
        study, is_finished = _plan_study(jobs, stored_fingerprint, lock)
        lock.check_update(study)
        if is_finished:
            lock.publish(study)
            logger.info("The template is already finished.")
            return study
        check_replaceable(lock.directory / TEMPLATE_FILE, lock.journal.get_state(TEMPLATE_FILE), overwrite)
        if overwrite or stored_fingerprint != study.fingerprint:
            _discard_iterations(lock)
        lock.publish(study)
        logger.info("Images: %d", len(jobs))
        with TaskExecutor(executor_config, image_paths, bool(config.model)) as executor:
            return _build_template(study, jobs, rounds, lock, executor, StageTimer(progress))


def _plan_jobs(
    image_paths: list[Path], config: RegistrationConfig, round_count: int, device: str, lock: StudyLock
) -> tuple[list[PairJob], str]:
    """Return a job for each image, and the fingerprint of the earlier run in the current format."""
    digests = lock.digest_cache.get_digests(image_paths)
    model_digest = compute_model_digest(config, lock.digest_cache)
    fingerprint = compute_registration_fingerprint([digests, round_count], config, model_digest)
    earlier_study = lock.earlier_study

    def compute_v1() -> str:
        input_paths = [*image_paths, Path(config.explicit_model)] if config.explicit_model else image_paths
        earlier_paths = [Path(row.inputs["moving"]) for row in earlier_study.rows][: len(image_paths)]
        locations = zip(input_paths, [*earlier_paths, *input_paths[len(earlier_paths) :]], strict=True)
        return compute_v1_fingerprint(locations, [get_v1_options(config), round_count])

    stored_fingerprint = lock.migration.migrate_fingerprint(
        earlier_study.fingerprint, fingerprint, compute_v1, config.explicit_model
    )
    if have_same_inputs(stored_fingerprint, fingerprint):  # The pairs of a moved project keep their names.
        names = [row.name for row in earlier_study.rows]
    else:
        names = list(map(build_pair_name, image_paths))
    template_path = lock.directory / TEMPLATE_FILE
    jobs = [
        PairJob(name, {"fixed": template_path, "moving": path}, config, device, {"moving": digest}, fingerprint)
        for name, path, digest in zip(names, image_paths, digests, strict=True)
    ]
    return jobs, stored_fingerprint


def _plan_study(jobs: list[PairJob], stored_fingerprint: str, lock: StudyLock) -> tuple[Study, bool]:
    """Return the study of `jobs`, and whether an earlier run has finished it.

    Raises:
        InputError: If the directory holds results that this run may neither continue nor replace.
    """
    fingerprint = jobs[0].fingerprint
    is_resumed = have_same_inputs(stored_fingerprint, fingerprint) and not lock.overwrite
    if not is_resumed and not lock.overwrite and _has_results(lock):
        raise InputError(
            f"{lock.directory}: holds a template of other images or options. "
            "Choose another output, or pass `overwrite=True`."
        )
    study = Study(lock.directory, "template", plan_rows(jobs, lock, partial(_migrate_fingerprint, lock)), fingerprint)
    if not is_resumed:
        return study, False
    finished_study = _get_finished_study(study, lock)
    if stored_fingerprint != fingerprint and (_has_results(lock) or any(row.output for row in study.rows)):
        check_other_algorithm(lock, has_pending_work=finished_study is None)
    return finished_study or study, finished_study is not None


def _migrate_fingerprint(
    lock: StudyLock, job: PairJob, _earlier_row: PairRecord | None, stored_fingerprint: str
) -> str:
    """Return a pair's fingerprint, ignoring its algorithm, which `_plan_study` compares for the whole template."""
    migrated_fingerprint = lock.migration.get_equivalent(stored_fingerprint)
    return job.fingerprint if have_same_inputs(migrated_fingerprint, job.fingerprint) else migrated_fingerprint


def _has_results(lock: StudyLock) -> bool:
    """Return whether the directory holds a template or a finished iteration."""
    iterations = map(TemplateIteration, (lock.directory / _ITERATIONS_DIRECTORY).glob("*"))
    return (lock.directory / TEMPLATE_FILE).exists() or any(iteration.is_finished for iteration in iterations)


def _get_finished_study(planned_study: Study, lock: StudyLock) -> Study | None:
    """Return the earlier study with the current paths if it is finished and has all its files, and otherwise None."""
    earlier_study = lock.earlier_study
    has_iterations = (lock.directory / _ITERATIONS_DIRECTORY).exists()
    if not earlier_study.is_finished or has_iterations or not (lock.directory / TEMPLATE_FILE).exists():
        return None
    row_pairs = list(zip(earlier_study.rows, planned_study.rows, strict=True))
    if any(earlier_row.output and not row.output for earlier_row, row in row_pairs):
        return None
    return replace(earlier_study, rows=[replace(earlier_row, inputs=row.inputs) for earlier_row, row in row_pairs])


def _discard_iterations(lock: StudyLock) -> None:
    """Remove the stored iterations atomically, because the next run would resume from any that remained."""
    directory = lock.directory / _ITERATIONS_DIRECTORY
    if directory.exists():
        shutil.rmtree(directory.rename(lock.staging_directory / directory.name))


def _build_template(
    study: Study, jobs: list[PairJob], round_count: int, lock: StudyLock, executor: TaskExecutor, timer: StageTimer
) -> Study:
    """Run the remaining iterations, and write the template and the result of each image."""
    directory = lock.directory / _ITERATIONS_DIRECTORY
    iteration = run_iterations(jobs, round_count, directory, lock.staging_directory, executor, timer)
    with lock.journal.write_file(TEMPLATE_FILE) as temporary_path:
        write_image(iteration.read_template(), temporary_path)
    errors = iteration.read_header().errors
    rows = [
        replace(row, verdict="failed", reason=errors[row.name]) if row.name in errors else row for row in study.rows
    ]
    study = replace(study, rows=rows)
    with timer("results") as advance:
        study = complete_pending_rows(study, jobs, iteration.build_final_result, lock, executor, advance)
    if all(row.output or row.name in errors for row in study.rows):  # Otherwise the next run retries the other rows.
        _discard_iterations(lock)
    return study
