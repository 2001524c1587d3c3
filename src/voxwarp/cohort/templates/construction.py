"""The construction of a template: an affine iteration from an initial image, then the deformable iterations."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from voxwarp.cohort.executor import TaskExecutor
from voxwarp.cohort.jobs import PairJob
from voxwarp.cohort.templates.iteration import TemplateIteration
from voxwarp.errors import InputError, collect_warnings
from voxwarp.geometry.alignment import compute_mean_extent
from voxwarp.io.images.dispatch import read_image
from voxwarp.preprocessing.pyramid import preprocess_image
from voxwarp.registration.config import RegistrationConfig
from voxwarp.runtime.progress import AdvanceCallback, StageTimer
from voxwarp.runtime.threads import map_in_threads

_MAX_INITIAL_IMAGES = 3
_MIN_SAMPLE_SIZE = 7  # The number of images from which the typical size is estimated


def run_iterations(
    jobs: list[PairJob],
    round_count: int,
    directory: Path,
    staging_directory: Path,
    executor: TaskExecutor,
    timer: StageTimer,
) -> TemplateIteration:
    """Run the iterations that are not finished in `directory`, and return the last one."""
    iteration = TemplateIteration(directory / "0")
    if not iteration.is_finished:
        with timer("affine") as advance:
            _run_affine_iteration(iteration, jobs, staging_directory, executor, advance)
    for index in range(1, round_count + 1):
        previous = iteration
        previous.remove_registrations()
        iteration = TemplateIteration(directory / str(index))
        if iteration.is_finished:
            continue
        with timer(f"round {index}") as advance:
            preset = jobs[0].config.preset if index == round_count else "fast"
            iteration_jobs = _replace_fixed_image(jobs, previous.average_path, preset=preset)
            initial_affines = previous.read_header().initial_affines
            errors = iteration.register_images(iteration_jobs, initial_affines, executor, staging_directory, advance)
            iteration.update_template(jobs, errors)
    return iteration


def _run_affine_iteration(
    iteration: TemplateIteration,
    jobs: list[PairJob],
    staging_directory: Path,
    executor: TaskExecutor,
    advance: AdvanceCallback,
) -> None:
    """Align all images to one of typical size. If at least half fail, that image is the outlier, so try another."""
    initial_paths = rank_initial_images([job.sources["moving"] for job in jobs], jobs[0].config)
    for index, initial_path in enumerate(initial_paths[:_MAX_INITIAL_IMAGES]):
        attempt = TemplateIteration(iteration.directory.with_name(f"seed-{index}"))
        affine_jobs = _replace_fixed_image(
            jobs, initial_path, transform="affine", aligned=False, preset="fast", model=None
        )
        errors = attempt.register_images(affine_jobs, {}, executor, staging_directory, advance)
        if 2 * len(attempt.list_aligned_names(jobs)) > len(jobs) - len(errors):
            break
    attempt.update_template(jobs, errors)
    attempt.directory.rename(iteration.directory)


def _replace_fixed_image(jobs: list[PairJob], fixed_path: Path, **config_changes: Any) -> list[PairJob]:
    config = replace(jobs[0].config, **config_changes)
    return [replace(job, sources=job.sources | {"fixed": fixed_path}, config=config) for job in jobs]


def rank_initial_images(image_paths: list[Path], config: RegistrationConfig) -> list[Path]:
    """Return a sample of the readable images, ordered by how close their foreground size is to the median."""
    errors: list[InputError] = []

    def measure_extent(path: Path) -> float:
        try:
            image = read_image(path, volume=config.volume, spacing=config.spacing, series=config.series)
            return compute_mean_extent(preprocess_image(image).foreground_bounds)
        except InputError as error:
            errors.append(error)
            return np.nan

    stride = max(len(image_paths) // _MIN_SAMPLE_SIZE, 1)
    for offset in range(stride):  # A further sample is read only if no image of the previous one is readable.
        sample = image_paths[offset::stride]
        with collect_warnings():  # Each image's row reports them.
            extents = np.array(map_in_threads(measure_extent, sample))
        readable_indices = np.flatnonzero(np.isfinite(extents))
        if len(readable_indices):
            deviations = np.abs(np.log(extents[readable_indices] / np.median(extents[readable_indices])))
            return [sample[index] for index in readable_indices[np.argsort(deviations, kind="stable")]]
    raise errors[0]
