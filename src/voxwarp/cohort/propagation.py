"""`apply_to_study`: the propagation of an atlas from a study's fixed space to each of its moving images."""

import logging
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from voxwarp.arguments import require_choice, require_flags, require_run_options, to_positive_float
from voxwarp.cohort.directory import DIGEST_CACHE_FILE, StudyLock, lock_study
from voxwarp.cohort.executor import ExecutorConfig, TaskExecutor
from voxwarp.cohort.fingerprints import compute_derived_fingerprint, compute_v1_fingerprint, have_same_inputs
from voxwarp.cohort.manifest import collect_results
from voxwarp.cohort.paths import to_worker_path
from voxwarp.cohort.staleness import list_changed_images
from voxwarp.cohort.study import PAIRS_DIRECTORY, PairRecord, Study, load_study
from voxwarp.cohort.worker import TaskResult, select_worker_device
from voxwarp.errors import InputError
from voxwarp.geometry.image import Image
from voxwarp.geometry.labels import count_label_voxels
from voxwarp.geometry.reorientation import VectorFrame
from voxwarp.geometry.resample import InterpolationChoice
from voxwarp.geometry.resampling_plan import ResamplingPlan, require_resampling_options
from voxwarp.io import points
from voxwarp.io.files import PathLike, require_existing_path, require_not_input
from voxwarp.io.identity import compute_file_digest, compute_fingerprint
from voxwarp.io.images.series import open_series_or_image
from voxwarp.io.outputs import OutputState, check_replaceable
from voxwarp.io.transforms.readers import parse_transform_spec
from voxwarp.kernels.devices import Device
from voxwarp.operations.apply import apply, inspect_input
from voxwarp.operations.components import resolve_vector_options
from voxwarp.operations.label_volumes import compute_label_volumes
from voxwarp.operations.transform_spec import TransformSpecs, canonicalize_specs, list_spec_files
from voxwarp.registration.result_directory import SUMMARY_FILE
from voxwarp.runtime.progress import ProgressCallback, StageTimer, ignore_event
from voxwarp.runtime.threads import limit_threads

logger = logging.getLogger(__name__)

_IMAGE_SUFFIX = ".nii.gz"
_POINT_SUFFIXES = (".mrk.json", *points.SUFFIXES)


@dataclass(frozen=True)
class _Propagation:
    """What the outputs of all pairs have in common."""

    atlas_path: Path
    results_directory: Path  # It has one result directory per pair.
    onward_specs: list[str]
    suffix: str  # Of the output files
    options: dict[str, Any]  # Keywords of `apply`. The fingerprints of voxwarp 0.1.0 depend on their order.
    label_values: list[int]  # Empty unless the atlas is a label map
    device: str

    def list_input_paths(self) -> list[Path]:
        return [self.atlas_path, *list_spec_files(self.onward_specs)]

    def get_output_name(self, pair_name: str) -> str:
        return f"{pair_name}{self.suffix}"


def apply_to_study(
    atlas: PathLike,
    study: PathLike | Study,
    output: PathLike,
    *,
    onward: TransformSpecs = (),
    spacing: float | Literal["native"] | None = None,
    interpolation: InterpolationChoice = "auto",
    fill: float | None = None,
    vectors: bool | None = None,
    vector_frame: VectorFrame | None = None,
    coordinates: points.CoordinateSystem | None = None,
    force: bool = False,
    device: Device = "auto",
    scheduler: Any = None,
    workers: int | None = None,
    threads: int | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_event,
) -> Study:
    """Propagate `atlas` from a study's fixed space to each moving image whose registration did not fail.

    For a label map, each row's `scores` and volumes.csv hold the volume of each label in mm³. Repeating the call
    resumes it. The parameters that are not listed here are those of `apply` and `batch`.

    Args:
        atlas: A label map, an image, or a file of points or of a surface.
        study: A finished study of `batch` or `template`, or its directory.
        output: The directory for the propagated files.
        onward: The files of the transforms from the study's fixed space to the atlas's space, if those differ.
        force: Use the stored transforms even if moving images have changed since they were registered.
        overwrite: Recompute every output, replacing those of other inputs or options and modified files.
    """
    require_run_options(overwrite, progress)
    require_flags(force=force)
    require_resampling_options(interpolation, fill)
    vectors = resolve_vector_options(vectors, vector_frame)
    if coordinates is not None:
        require_choice("coordinates", coordinates, points.CoordinateSystem)
    if spacing is not None and not (isinstance(spacing, str) and spacing == "native"):
        spacing = to_positive_float("spacing", spacing, "the voxel size in mm, or native")
    executor_config = ExecutorConfig(scheduler, workers, threads, str(device))
    source_study = _load_finished_study(study)
    atlas_path = to_worker_path(atlas, "atlas")
    onward_specs = canonicalize_specs(onward)

    suffix = next((suffix for suffix in _POINT_SUFFIXES if atlas_path.name.lower().endswith(suffix)), _IMAGE_SUFFIX)
    label_values: list[int] = []
    if suffix == _IMAGE_SUFFIX:
        interpolation, label_values = _inspect_atlas_image(atlas_path, interpolation, fill, vectors, vector_frame)
    else:
        require_existing_path(atlas_path)
    options: dict[str, Any] = {
        "spacing": spacing,
        "interpolation": interpolation,
        "coordinates": coordinates,
        "force": force,
    }
    # By default these are absent, as in the fingerprints of voxwarp 0.1.0.
    newer_options = {"fill": None if fill is None else float(fill), "vectors": vectors, "vector_frame": vector_frame}
    options |= {name: value for name, value in newer_options.items() if value is not None}
    propagation = _Propagation(
        atlas_path=atlas_path,
        results_directory=source_study.folder.resolve() / PAIRS_DIRECTORY,
        onward_specs=onward_specs,
        suffix=suffix,
        options=options,
        label_values=label_values,
        device=executor_config.device,
    )
    with limit_threads(threads), lock_study(output, "apply", propagation.list_input_paths(), overwrite) as lock:
        lock.digest_cache.load_entries(source_study.folder / DIGEST_CACHE_FILE)
        if not force:
            _require_unchanged_images(source_study, lock)
        planned_study = _plan_study(source_study, propagation, lock)
        _check_output_suffix(propagation, lock)
        lock.check_update(planned_study)
        tasks = {}
        for row in planned_study.rows:
            if row.verdict == "left out":
                (lock.directory / propagation.get_output_name(row.name)).unlink(missing_ok=True)
            elif row.verdict == "pending":
                tasks[row.name] = partial(_propagate_atlas, propagation, row.name, lock.staging_directory)
        source_rows = {row.name: row for row in source_study.rows}
        commit_output = partial(_commit_output, propagation, source_rows, lock)
        image_paths = [Path(row.inputs["moving"]) for row in source_study.rows]
        with TaskExecutor(executor_config, image_paths) as executor, StageTimer(progress)("resample") as advance:
            return collect_results(planned_study, executor.run(tasks), commit_output, lock, advance)


def _load_finished_study(study: PathLike | Study) -> Study:
    study = load_study(study.folder if isinstance(study, Study) else study)
    if study.kind == "apply" or not study.is_finished or not study.rows:
        raise InputError(f"{study.folder}: is not a finished study. Repeat the command that wrote it until it ends.")
    return study


def _inspect_atlas_image(
    path: Path,
    interpolation: InterpolationChoice,
    fill: float | None,
    vectors: bool | None,
    vector_frame: VectorFrame | None,
) -> tuple[InterpolationChoice, list[int]]:
    """Return the interpolation for all pairs, and the label values if the atlas is a single label map."""
    atlas = open_series_or_image(path)
    resampling = inspect_input(atlas, interpolation, fill, vectors, vector_frame)
    if not isinstance(resampling, ResamplingPlan):
        return interpolation, []
    logger.info("Interpolation is %s. `interpolation` overrides that.", resampling.interpolation)
    if resampling.is_label_map and isinstance(atlas, Image):
        return resampling.interpolation, list(count_label_voxels(atlas))
    return resampling.interpolation, []


def _require_unchanged_images(study: Study, lock: StudyLock) -> None:
    if changed_paths := list_changed_images(study, lock.digest_cache):
        raise InputError(
            f"{changed_paths[0]}: has changed since {study.folder} registered it ({len(changed_paths)} of "
            f"{len(study.rows)} images have). Repeat the study's command, or pass `force=True` to use the old results."
        )


def _plan_study(source_study: Study, propagation: _Propagation, lock: StudyLock) -> Study:
    """Return a row for each pair of `source_study`: finished if its output is current, else pending or left out."""
    input_paths = propagation.list_input_paths()
    shared_fingerprint = _compute_shared_fingerprint(propagation, input_paths, lock)
    shared_v1_fingerprint = _compute_shared_v1_fingerprint(propagation, input_paths)
    earlier_rows = {row.name: row for row in lock.earlier_study.rows}
    summary_paths = [propagation.results_directory / row.name / SUMMARY_FILE for row in source_study.rows]
    summary_digests = lock.digest_cache.get_digests(summary_paths)
    rows = []
    for source_row, summary_path, summary_digest in zip(source_study.rows, summary_paths, summary_digests, strict=True):
        fingerprint = compute_derived_fingerprint([shared_fingerprint, summary_digest])
        row = PairRecord(name=source_row.name, inputs=source_row.inputs, fingerprint=fingerprint)
        if source_row.verdict == "failed":
            row = replace(row, verdict="left out", reason=source_row.reason)
        output_name = propagation.get_output_name(row.name)
        if os.path.lexists(lock.directory / output_name):
            earlier_row = earlier_rows.get(row.name)
            stored_fingerprint = lock.migration.migrate_fingerprint(
                earlier_row.fingerprint if earlier_row else "",
                fingerprint,
                partial(compute_v1_fingerprint, [(summary_path, summary_path)], shared_v1_fingerprint),
            )
            is_current = row.verdict == "pending" and have_same_inputs(stored_fingerprint, fingerprint)
            if is_current and earlier_row and earlier_row.output and not lock.overwrite:
                row = replace(earlier_row, inputs=row.inputs)
            else:
                _check_existing_output(output_name, earlier_row, is_current, input_paths, lock)
        rows.append(row)
    is_unchanged = rows == lock.earlier_study.rows
    return Study(lock.directory, "apply", rows, lock.earlier_study.fingerprint if is_unchanged else shared_fingerprint)


def _compute_shared_fingerprint(propagation: _Propagation, input_paths: list[Path], lock: StudyLock) -> str:
    atlas_path, *transform_paths = input_paths
    digests = lock.digest_cache.get_digests([atlas_path, *filter(Path.is_file, transform_paths)])
    prefixes = [parse_transform_spec(spec).prefix for spec in propagation.onward_specs]
    options = {name: value for name, value in propagation.options.items() if value is not None and name != "force"}
    return compute_fingerprint([digests, prefixes, propagation.suffix, options])


def _compute_shared_v1_fingerprint(propagation: _Propagation, input_paths: list[Path]) -> str:
    paths = [str(propagation.atlas_path), str(propagation.results_directory)]
    options_fingerprint = compute_v1_fingerprint([], [*paths, propagation.onward_specs, propagation.options])
    return compute_v1_fingerprint([(path, path) for path in input_paths], options_fingerprint)


def _check_existing_output(
    name: str, earlier_row: PairRecord | None, is_current: bool, input_paths: list[Path], lock: StudyLock
) -> None:
    """Raise `InputError` unless the existing output file `name` may be replaced or deleted."""
    path = lock.directory / name
    if path.exists():
        require_not_input(path, input_paths)
    state = lock.journal.get_state(name)
    is_unrecorded_output = (
        state is OutputState.FOREIGN and earlier_row and (earlier_row.output or earlier_row.verdict == "pending")
    )
    if is_unrecorded_output or (state is OutputState.UNCHANGED and not is_current):
        state = OutputState.OUTDATED
    check_replaceable(path, state, lock.overwrite)


def _check_output_suffix(propagation: _Propagation, lock: StudyLock) -> None:
    """Reject a run whose outputs have another suffix than the existing ones, which would drop out of the manifest."""
    for row in lock.earlier_study.rows:
        if row.output and row.output != propagation.get_output_name(row.name):
            path = lock.directory / row.output
            if path.exists():
                check_replaceable(path, OutputState.OUTDATED, lock.overwrite)


def _propagate_atlas(
    propagation: _Propagation, pair_name: str, staging_directory: Path
) -> tuple[str, dict[str, float]]:
    """Write one pair's output on a worker. Return its digest, and the volume of each label in mm³."""
    path = staging_directory / propagation.get_output_name(pair_name)
    specs: TransformSpecs = [propagation.results_directory / pair_name, *propagation.onward_specs]
    device = select_worker_device(propagation.device)
    moved = apply(
        propagation.atlas_path, specs, path, inverse=True, device=device, overwrite=True, **propagation.options
    )
    if not propagation.label_values:
        return compute_file_digest(path), {}
    volumes = compute_label_volumes(moved, propagation.label_values)
    return compute_file_digest(path), {str(label): volume for label, volume in volumes.items()}


def _commit_output(
    propagation: _Propagation, source_rows: dict[str, PairRecord], lock: StudyLock, row: PairRecord, result: TaskResult
) -> PairRecord:
    """Move the output of `_propagate_atlas` into the study, and return its finished row."""
    name = propagation.get_output_name(row.name)
    digest, volumes = result.value
    lock.journal.record_digests({name: digest})
    (lock.staging_directory / name).replace(lock.directory / name)
    return replace(row, verdict=source_rows[row.name].verdict, output=name, scores=volumes, warnings=result.warnings)
