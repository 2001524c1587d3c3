"""The steps of a motion correction: select the reference, correct the series in one pass, and summarise."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from voxwarp.errors import InputError, warn
from voxwarp.geometry.background import estimate_background
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import Image
from voxwarp.geometry.resample import resample
from voxwarp.io.images.dispatch import ImageLike, write_image
from voxwarp.io.images.series import Series
from voxwarp.io.transforms import itk
from voxwarp.kernels.backend import FloatArray
from voxwarp.motion import directory as layout
from voxwarp.motion.bvecs import rotate_bvecs, write_bvecs
from voxwarp.motion.confounds import (
    DISPLACEMENT_COLUMN,
    compute_confounds,
    extract_rotations,
    find_outliers,
    write_confounds,
)
from voxwarp.motion.directory import MotionKind, MotionSummary
from voxwarp.motion.estimator import IDENTITY, MotionEstimator
from voxwarp.motion.inputs import ReferenceChoice, compute_foreground_mask, read_mask
from voxwarp.motion.interpolation import load_kernels
from voxwarp.motion.linear import LinearEstimator, compute_centre_of_mass
from voxwarp.motion.records import FitRecords
from voxwarp.motion.reference import build_mean_reference, select_samples
from voxwarp.motion.result import MotionCorrection
from voxwarp.motion.statistics import TemporalStatistics
from voxwarp.motion.streaming import SeriesCorrector
from voxwarp.runtime.progress import AdvanceCallback, StageTimer
from voxwarp.runtime.threads import map_in_threads

_MAX_CACHED_VOXELS = 20_000_000  # A series up to this size is decompressed only once, although it is read twice.
_MAX_LISTED_VOLUMES = 10


@dataclass(frozen=True, kw_only=True)
class MotionJob:
    """The validated inputs of one motion correction, and where its files, times and warnings go."""

    series: Series
    reference_choice: ReferenceChoice
    mask_source: ImageLike | None
    transform: MotionKind
    bvecs: FloatArray | None
    directory: Path | None
    input_paths: dict[str, str | None]
    timer: StageTimer
    warnings: list[str]

    def run(self) -> MotionCorrection:
        """Return the result. If `directory` is set, its files hold the corrected series and the fields instead."""
        with self.timer("reference"):
            reference, volumes = self._select_reference()
            mask = self._select_mask(reference)
            corrector = self._create_corrector(reference, mask)
        # Closing stops the pass before a failed run's directory is removed.
        with self.timer("correct") as advance, closing(corrector.correct_volumes(volumes)) as corrected_volumes:
            corrected = self._store_volumes(self._report_progress(corrected_volumes, advance))
        with self.timer("report"):
            return self._summarize(corrector, corrected, reference, mask)

    def _select_reference(self) -> tuple[Image, Iterable[Image]]:
        """Return the reference, and the volumes of the series."""
        series = self.series
        if isinstance(self.reference_choice, Image):
            return self.reference_choice, series.read_volumes()
        if isinstance(self.reference_choice, int):
            volume = series.read_image(self.reference_choice)
            return replace(volume, name=f"{series.name}, volume {self.reference_choice}"), series.read_volumes()
        # Decompression is sequential and releases the GIL, so another thread loads kernels and modules meanwhile.
        tasks: list[Callable[[], Any]] = [self._read_samples, self._load_dependencies]
        (samples, volumes), _ = map_in_threads(operator.call, tasks)
        reference = build_mean_reference(
            samples, lambda anchor: self._create_estimator(anchor, self._select_mask(anchor))
        )
        return reference, volumes

    def _read_samples(self) -> tuple[list[Image], Iterable[Image]]:
        """Return the samples for the mean reference, and the volumes for the second pass."""
        series = self.series
        if series.grid.size * series.volume_count > _MAX_CACHED_VOXELS:
            return select_samples(series.read_volumes(), series.volume_count), series.read_volumes()
        volumes = list(series.read_volumes())
        return select_samples(volumes, series.volume_count), volumes

    def _load_dependencies(self) -> None:
        load_kernels()
        if self.directory:
            from voxwarp.motion.report import prepare_report

            prepare_report()

    def _select_mask(self, reference: Image) -> Image:
        if self.mask_source is None:
            return compute_foreground_mask(reference)
        return read_mask(self.mask_source, reference)

    def _create_estimator(self, reference: Image, mask: Image) -> MotionEstimator:
        if self.transform != "deformable":
            return LinearEstimator(reference, mask, self.series.grid, self.transform)
        from voxwarp.motion.deformable import DeformableEstimator  # It imports the registration pipeline.

        return DeformableEstimator(reference, None if self.mask_source is None else mask)

    def _create_corrector(self, reference: Image, mask: Image) -> SeriesCorrector:
        fill = estimate_background(reference)
        create_statistics = partial(TemporalStatistics, volume_count=self.series.volume_count, fill=fill)
        raw_reference, raw_mask = (_resample_on(image, self.series.grid) for image in (reference, mask))
        if not raw_mask.data.any():
            raise InputError(
                f"{reference.name}: the region to align lies outside the series {self.series.name}. "
                "Give a `reference` and a `mask` that the series covers."
            )
        return SeriesCorrector(
            estimator=self._create_estimator(reference, mask),
            reference_index=self.reference_choice if isinstance(self.reference_choice, int) else None,
            reference_grid=reference.grid,
            fill=fill,
            raw_statistics=create_statistics(raw_reference, raw_mask),
            corrected_statistics=create_statistics(reference, mask),
            records=FitRecords(mask, self.transform == "deformable", self.directory),
        )

    def _report_progress(self, volumes: Iterator[Image], advance: AdvanceCallback) -> Iterator[Image]:
        for count, volume in enumerate(volumes, 1):
            yield volume
            advance(count / self.series.volume_count)

    def _store_volumes(self, volumes: Iterator[Image]) -> Any:
        if self.directory is None:
            return self.series.to_nibabel(volumes)
        return self.series.write_volumes(volumes, self.directory / layout.CORRECTED_FILE)

    def _summarize(self, corrector: SeriesCorrector, corrected: Any, reference: Image, mask: Image) -> MotionCorrection:
        records = corrector.records
        matrices = np.array(records.matrices)
        centre = compute_centre_of_mass(mask)
        confounds = compute_confounds(matrices, centre, corrector.corrected_statistics.compute_dvars())
        confounds |= records.get_regularity_columns()
        bvecs = self.bvecs
        if bvecs is not None:
            bvecs = rotate_bvecs(bvecs, extract_rotations(matrices), self.series.grid, reference.grid)
        self._warn_of_failures(records.is_aligned)
        summary = MotionSummary(
            input_paths=self.input_paths,
            transform=self.transform,
            reference="image" if isinstance(self.reference_choice, Image) else self.reference_choice,
            volume_count=self.series.volume_count,
            rotation_centre=centre.tolist(),
            mean_displacement_mm=float(confounds[DISPLACEMENT_COLUMN][1:].mean()),
            max_displacement_mm=float(confounds[DISPLACEMENT_COLUMN][1:].max()),
            snr_before=corrector.raw_statistics.compute_median_snr(),
            snr_after=corrector.corrected_statistics.compute_median_snr(),
            outliers=find_outliers(confounds, records.is_aligned, self.transform != "deformable"),
            warnings=list(self.warnings),
            stage_seconds=dict(self.timer.seconds),
        )
        grids = reference.grid, self.series.grid
        result = MotionCorrection(
            records.transforms, *grids, corrected, reference, confounds, bvecs, msgspec.to_builtins(summary)
        )
        if self.directory:
            _write_files(self.directory, result, summary, corrector)
        return result

    def _warn_of_failures(self, is_aligned: list[bool]) -> None:
        if indices := [index for index, value in enumerate(is_aligned) if not value]:
            listed = ", ".join(map(str, indices[:_MAX_LISTED_VOLUMES])) + ", ..." * (len(indices) > _MAX_LISTED_VOLUMES)
            warn(
                f"{self.series.name}: {len(indices)} of {len(is_aligned)} volumes ({listed}) are blank or do not match "
                "the reference, so each keeps the transform of the volume before it. Exclude them from the analysis."
            )


def _write_files(directory: Path, result: MotionCorrection, summary: MotionSummary, corrector: SeriesCorrector) -> None:
    """Write the files that the pass over the series has not written."""
    from voxwarp.motion.report import render_report  # A result in memory needs neither Jinja nor Pillow.

    statistics = {"before": corrector.raw_statistics, "after": corrector.corrected_statistics}
    html = render_report(summary, result.confounds, result.reference, statistics)
    (directory / layout.REPORT_FILE).write_text(html, "utf-8", errors="replace")
    write_image(result.reference, directory / layout.REFERENCE_FILE)
    write_confounds(result.confounds, directory / layout.TABLE_FILE)
    if summary.transform != "deformable":
        affines = [transform.linear for transform in result.transforms]
        itk.write_affine_list(affines, directory / layout.TRANSFORMS_FILE)
    if result.bvecs is not None:
        write_bvecs(result.bvecs, directory / layout.BVECS_FILE)
    layout.write_summary(directory, summary, result.reference_grid, result.series_grid)


def _resample_on(image: Image, grid: Grid) -> Image:
    return image if image.grid.matches(grid) else resample(image, IDENTITY, grid, "nearest")
