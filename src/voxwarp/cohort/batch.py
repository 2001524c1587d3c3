"""`batch`: the registration of every pair of a study."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from voxwarp.arguments import require_run_options, to_pair
from voxwarp.cohort.directory import StudyLock, lock_study
from voxwarp.cohort.executor import ExecutorConfig, TaskExecutor
from voxwarp.cohort.fingerprints import (
    compute_model_digest,
    compute_registration_fingerprint,
    compute_v1_fingerprint,
    get_v1_options,
)
from voxwarp.cohort.jobs import PairJob, clear_shared_cache
from voxwarp.cohort.pairs import complete_pending_rows, register_pair
from voxwarp.cohort.paths import build_pair_name, find_study_images, to_path_list, to_worker_model_path, to_worker_path
from voxwarp.cohort.resume import assign_earlier_names, plan_rows, restore_v1_defaults
from voxwarp.cohort.study import PairRecord, Study
from voxwarp.errors import ArgumentError, InputError, collect_warnings
from voxwarp.io.bundled import AUTO_MODEL, list_model_files
from voxwarp.io.files import PathLike, to_path
from voxwarp.io.pair_table import read_pairs
from voxwarp.io.subjects import Subject, match_labels
from voxwarp.kernels import cpu
from voxwarp.kernels.devices import Device
from voxwarp.registration.config import BatchOptions, RegistrationConfig
from voxwarp.registration.pipeline import open_model
from voxwarp.registration.signatures import expand_options
from voxwarp.runtime.progress import ProgressCallback, StageTimer, ignore_event
from voxwarp.runtime.threads import limit_threads

logger = logging.getLogger(__name__)


@expand_options
def batch(
    fixed: PathLike | None = None,
    moving: PathLike | Sequence[PathLike] = (),
    output: PathLike | None = None,
    *,
    pairs: PathLike | None = None,
    pattern: str | None = None,
    labels: tuple[PathLike, PathLike] | None = None,
    fixed_mask: PathLike | None = None,
    fixed_exclude: PathLike | None = None,
    model: PathLike | None = AUTO_MODEL,
    device: Device = "auto",
    scheduler: Any = None,
    workers: int | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_event,
    **options: Unpack[BatchOptions],
) -> Study:
    """Register many images, each into a result directory below `output`. Repeating the call resumes the study.

    A pair that fails raises no exception: see `Study.failed`.

    Args:
        fixed: The image to which all moving images are registered.
        moving: Image files, or directories to search recursively.
        output: The directory of the study.
        pairs: Instead of `fixed` and `moving`, a table with the columns fixed and moving, and optionally their label
            maps and masks.
        pattern: A glob that selects images in the directories, such as `*_T1w.nii.gz`.
        labels: The fixed label map, and a directory of label maps that are named like their moving images. They are
            used only for evaluation.
        fixed_mask: The region of the fixed image to use.
        fixed_exclude: A region of the fixed image to ignore, such as a lesion.
        device: As in `register`. `cuda` distributes the workers over all GPUs.
        scheduler: A running Dask cluster, its address, or a client of it. By default, workers run on this machine.
        workers: The number of worker processes on this machine. By default, one per core if the memory allows.
        threads: The total number of threads of the workers on this machine.
        overwrite: Recompute every pair, replacing results of other inputs or options and modified files.
        progress: Called with the name of a stage and its completed fraction.
    """
    require_run_options(overwrite, progress)
    config = RegistrationConfig(model=to_worker_model_path(model), **options)
    executor_config = ExecutorConfig(scheduler, workers, threads, str(device))
    moving_paths = to_path_list(moving, "moving")
    if output is None:
        raise ArgumentError("output: is missing. Give the directory of the study.")
    fixed_labels, labels_directory = _parse_labels(labels)
    if (pairs is None) == (fixed is None) or (fixed is None) != (not moving_paths):
        raise ArgumentError("batch: requires either `fixed` and `moving`, or `pairs`. Give one of the two.")
    if pairs is not None and any(option is not None for option in (labels, pattern, fixed_mask, fixed_exclude)):
        raise ArgumentError("`pairs`: lists every file. Put label maps and masks in its columns, and omit `pattern`.")

    timer = StageTimer(progress)
    with timer("read"):
        if pairs is not None:
            jobs = _build_table_jobs(to_path(pairs, "pairs"), config, executor_config.device)
            open_model(config.model)
        else:
            fixed_sources = _to_worker_paths(
                fixed=fixed, fixed_labels=fixed_labels, fixed_mask=fixed_mask, fixed_exclude=fixed_exclude
            )
            subjects = match_labels(find_study_images(moving_paths, pattern, output), labels_directory)
            jobs = _build_subject_jobs(fixed_sources, subjects, config, executor_config.device)
            _validate_shared_inputs(jobs[0])
    image_paths = list({path for job in jobs for path in job.sources.values()})
    input_paths = [*image_paths, *_to_worker_paths(pairs=pairs).values(), *list_model_files(config.model)]
    with limit_threads(threads), lock_study(output, "batch", input_paths, overwrite) as lock:
        config = restore_v1_defaults(config, lock)
        migrate = partial(_migrate_fingerprint, lock)
        with timer("checksums"):
            jobs = _add_fingerprints(jobs, config, image_paths, lock)
            jobs = assign_earlier_names(jobs, lock.earlier_study.rows, migrate)
        study = Study(lock.directory, "batch", plan_rows(jobs, lock, migrate))
        lock.check_update(study)
        logger.info("Pairs: %d; already finished: %d", len(jobs), sum(row.verdict != "pending" for row in study.rows))
        with TaskExecutor(executor_config, image_paths, bool(config.model)) as executor, timer("pairs") as advance:
            return complete_pending_rows(study, jobs, register_pair, lock, executor, advance)


def _parse_labels(labels: object) -> tuple[PathLike | None, Path | None]:
    """Return the fixed label map and the directory of the moving label maps."""
    if labels is None:
        return None, None
    fixed_labels, directory = to_pair("labels", labels, "the fixed label map and the moving maps' directory")
    return fixed_labels, to_worker_path(directory, "labels")


def _to_worker_paths(**sources: object) -> dict[str, Path]:
    """Return the worker path of each source that is not None, by its name."""
    return {name: to_worker_path(source, name) for name, source in sources.items() if source is not None}


def _build_subject_jobs(
    fixed_sources: dict[str, Path], subjects: list[Subject], config: RegistrationConfig, device: str
) -> list[PairJob]:
    jobs = []
    for subject in subjects:
        sources = fixed_sources | _to_worker_paths(**subject.get_sources("moving"))
        jobs.append(PairJob(build_pair_name(subject.image), sources, config, device))
    return jobs


def _build_table_jobs(table_path: Path, config: RegistrationConfig, device: str) -> list[PairJob]:
    jobs: dict[str, PairJob] = {}
    for fixed, moving in read_pairs(table_path, keep_missing=True):
        sources = _to_worker_paths(**fixed.get_sources("fixed"), **moving.get_sources("moving"))
        job = PairJob(build_pair_name(sources["moving"], sources["fixed"]), sources, config, device)
        if jobs.setdefault(job.name, job) != job:
            raise InputError(
                f"{table_path}: lists the moving image {moving.image} with the fixed image {fixed.image} twice, "
                "with different label maps or masks. Keep one row."
            )
    return list(jobs.values())


def _validate_shared_inputs(job: PairJob) -> None:
    """Read the fixed image and the model, so that an error in them is raised once and before any worker starts."""
    with collect_warnings():  # Each pair repeats them.
        job.read_shared_inputs(cpu)
    clear_shared_cache()


def _add_fingerprints(
    jobs: list[PairJob], config: RegistrationConfig, image_paths: list[Path], lock: StudyLock
) -> list[PairJob]:
    """Return `jobs` with `config`, the digests of their files, and their fingerprints."""
    digests_by_path = dict(zip(image_paths, lock.digest_cache.get_digests(image_paths), strict=True))
    model_digest = compute_model_digest(config, lock.digest_cache)

    def add_fingerprint(job: PairJob) -> PairJob:
        digests = {role: digests_by_path[path] for role, path in job.sources.items()}
        fingerprint = compute_registration_fingerprint(digests, config, model_digest)
        return replace(job, config=config, digests=digests, fingerprint=fingerprint)

    return list(map(add_fingerprint, jobs))


def _migrate_fingerprint(lock: StudyLock, job: PairJob, earlier_row: PairRecord | None, stored_fingerprint: str) -> str:
    model = job.config.explicit_model

    def compute_v1() -> str:
        earlier_inputs = earlier_row.inputs if earlier_row else {}
        stored_paths = {role: earlier_inputs.get(role, str(path)) for role, path in job.sources.items()}
        locations = [(path, Path(stored_paths[role])) for role, path in job.sources.items()]
        locations += [(Path(model), Path(model))] if model else []
        return compute_v1_fingerprint(locations, [stored_paths, get_v1_options(job.config)])

    return lock.migration.migrate_fingerprint(stored_fingerprint, job.fingerprint, compute_v1, model)
