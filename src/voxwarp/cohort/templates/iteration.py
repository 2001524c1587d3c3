"""One iteration of a template. Each registration is stored as it finishes, so a killed run loses only running tasks."""

import shutil
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from voxwarp.cohort.executor import TaskExecutor
from voxwarp.cohort.jobs import PairJob
from voxwarp.cohort.pairs import register_pair
from voxwarp.cohort.templates.archive import read_header, read_transform, write_archive
from voxwarp.cohort.templates.schema import IterationHeader, Matrix, RegistrationHeader, TransformHeader
from voxwarp.cohort.templates.shape_update import compose_shape_update, compute_template_update
from voxwarp.cohort.worker import COMPUTE_LOCK
from voxwarp.errors import InputError, warn
from voxwarp.geometry.image import Image
from voxwarp.geometry.transform import Affine, AffineAndField, Dense
from voxwarp.io.images.dispatch import read_image, write_image
from voxwarp.optimization.affine_initialization import AffineAlignment
from voxwarp.optimization.fold_correction import remove_folds
from voxwarp.registration.estimate import TransformEstimate
from voxwarp.registration.inputs import InputPair
from voxwarp.registration.pipeline import build_result
from voxwarp.registration.result import Registration
from voxwarp.runtime.progress import AdvanceCallback, StageTimer

if TYPE_CHECKING:
    from voxwarp.models.model import Model


@dataclass(frozen=True)
class TemplateIteration:
    """The directory of one iteration. Its file names must not change, so that the runs of earlier releases resume."""

    directory: Path

    @property
    def average_path(self) -> Path:
        """The average after the shape update, which is the fixed image of the next iteration."""
        return self.directory / "average.nii"

    @property
    def shape_update_path(self) -> Path:
        """The archive with the shape update and the `IterationHeader`. It is written last."""
        return self.directory / "way_back.npz"

    @property
    def registrations_directory(self) -> Path:
        """The directory with one archive per registered image."""
        return self.directory / "views"

    @property
    def is_finished(self) -> bool:
        """Whether the average and the shape update are stored."""
        return self.shape_update_path.exists()

    def get_registration_path(self, pair_name: str) -> Path:
        """Return the path of the archive with an image's transform, moved image and `RegistrationHeader`."""
        return self.registrations_directory / f"{pair_name}.npz"

    def read_header(self) -> IterationHeader:
        """Return the outcome of the finished iteration."""
        return read_header(self.shape_update_path, IterationHeader)

    def read_template(self) -> Image:
        """Return the average with its missing voxels filled. A grid of its own is cropped to the covered voxels."""
        image = read_image(self.average_path)
        header = self.read_header()
        array = image.array
        grid = image.grid
        if not header.is_on_input_grid:
            indices_by_axis = np.nonzero(np.isfinite(array[0]))
            start = [int(indices.min()) for indices in indices_by_axis]
            stop = [int(indices.max()) + 1 for indices in indices_by_axis]
            array = array[(slice(None), *map(slice, start, stop))]
            grid = replace(grid.crop_to_bounds(start[::-1], stop[::-1]), is_flat=grid.is_flat)
        return Image.from_array(np.nan_to_num(array, nan=header.background_intensity), grid)

    def register_images(
        self,
        jobs: list[PairJob],
        initial_affines: dict[str, Matrix],
        executor: TaskExecutor,
        staging_directory: Path,
        advance: AdvanceCallback,
    ) -> dict[str, str]:
        """Register the images that have no archive yet. Return the error message of each that fails, by pair name."""
        self.registrations_directory.mkdir(parents=True, exist_ok=True)
        staged_paths = {job.name: staging_directory / f"{job.name}.npz" for job in jobs}
        tasks = {
            job.name: partial(_stage_registration, job, initial_affines.get(job.name), staged_paths[job.name])
            for job in jobs
            if not self.get_registration_path(job.name).exists()
        }
        errors = {}
        for finished_count, (name, result) in enumerate(executor.run(tasks), 1):
            if result.error:
                errors[name] = result.error
            else:
                staged_paths[name].replace(self.get_registration_path(name))
            advance(finished_count / len(tasks))
        return errors

    def list_aligned_names(self, jobs: list[PairJob]) -> list[str]:
        """Return the names of the jobs that have a stored registration whose verdict is not `failed`."""
        paths = {job.name: self.get_registration_path(job.name) for job in jobs}
        return [
            name
            for name, path in paths.items()
            if path.exists() and read_header(path, RegistrationHeader).verdict != "failed"
        ]

    def update_template(self, jobs: list[PairJob], errors: dict[str, str]) -> None:
        """Store the average of the aligned images and the shape update, which finishes the iteration."""
        paths = {name: self.get_registration_path(name) for name in self.list_aligned_names(jobs)}
        if len(paths) < 2:
            cause = next(iter(errors.values()), "They may show different anatomy: check one pair with register.")
            raise InputError(f"`images`: fewer than two could be aligned, so there is no template. {cause}")
        update = compute_template_update(list(paths.values()))
        update_matrix = update.shape_update.linear.matrix
        initial_affines = {
            name: (np.array(read_header(path, TransformHeader).linear_matrix) @ update_matrix).tolist()
            for name, path in paths.items()
        }
        header = IterationHeader(
            background_intensity=update.background_intensity,
            is_on_input_grid=update.is_on_input_grid,
            errors=errors,
            initial_affines=initial_affines,
        )
        write_image(update.image, self.average_path, overwrite=True)
        write_archive(self.shape_update_path, update.shape_update, header)

    def remove_registrations(self) -> None:
        """Delete the images' archives. Once an iteration is finished, only those of the last one are needed."""
        shutil.rmtree(self.registrations_directory, ignore_errors=True)

    def build_final_result(
        self, job: PairJob, inputs: InputPair, _model: "Model | None", timer: StageTimer
    ) -> Registration:
        """Return an image's result on a worker: its transform in this iteration, composed with the shape update."""
        path = self.get_registration_path(job.name)
        header = read_header(path, RegistrationHeader)
        grid = inputs.fixed.image.grid
        backend = inputs.fixed.backend
        for message in header.warnings:
            warn(message)
        with timer("field"):
            transform = compose_shape_update(read_transform(path), read_transform(self.shape_update_path), grid)
            transform = replace(transform, field=backend.to_device(transform.field))
            remove_folds(transform, backend)
        alignment = AffineAlignment(*inputs.pyramids, transform.linear, header.run.masked_role)  # type: ignore[arg-type]
        estimate = TransformEstimate(
            transform.on(grid, backend), alignment, header.run.metric_name, header.run.model_name
        )
        result = build_result(inputs.append_warnings(header.warnings), estimate, job.config, timer)
        # The result keeps the verdict that decided whether the image is in the template.
        return result.replace_summary(verdict=header.verdict, reasons=header.reasons)


def _stage_registration(job: PairJob, initial_matrix: Matrix | None, archive_path: Path) -> None:
    """Register an image to the current template on a worker, and write what the iteration needs to `archive_path`."""
    inputs, model = job.read_inputs()
    initial_transform = None if initial_matrix is None or job.config.aligned else Affine(np.array(initial_matrix))
    with COMPUTE_LOCK:
        result = register_pair(job, replace(inputs, initial_transform=initial_transform), model, StageTimer())
    grid = result.fixed_grid
    _, moving = inputs.pyramids
    moved = moving.backend.to_host(moving.warp(result.transform, grid))
    if isinstance(result.transform, Dense):
        transform = result.transform.to_affine_and_field()
    else:
        transform = AffineAndField(grid, None, result.transform.linear)
    summary = result.typed_summary
    header = RegistrationHeader(
        verdict=summary.verdict,
        reasons=summary.reasons,
        run=summary.run,
        warnings=summary.warnings,
        intensity_range=moving.intensity_range,
        has_template_grid=result.moving_grid.reorient(grid.directions).matches(grid),
    )
    write_archive(archive_path, transform, header, moved)
