"""`correct_motion`: validate the inputs, and run the job in a staging directory."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from voxwarp.arguments import require_choice, require_run_options
from voxwarp.errors import record_warnings
from voxwarp.io.files import PathLike, to_path
from voxwarp.io.images import nifti
from voxwarp.io.images.conversion import SeriesSelector
from voxwarp.io.images.dispatch import ImageLike, has_header, is_path
from voxwarp.motion import directory as layout
from voxwarp.motion.bvecs import read_bvecs
from voxwarp.motion.directory import MOTION_FORMAT, MotionKind
from voxwarp.motion.inputs import (
    open_scalar_series,
    read_reference,
)
from voxwarp.motion.job import MotionJob
from voxwarp.motion.result import MotionCorrection
from voxwarp.runtime.progress import ProgressCallback, StageTimer, ignore_event
from voxwarp.runtime.threads import limit_threads


def correct_motion(
    data: ImageLike,
    output: PathLike | None = None,
    *,
    reference: "Literal['mean'] | int | ImageLike | None" = None,
    mask: ImageLike | None = None,
    transform: MotionKind = "rigid",
    bvecs: "PathLike | ArrayLike | None" = None,
    affine: ArrayLike | None = None,
    series: SeriesSelector = None,
    threads: int | None = None,
    overwrite: bool = False,
    progress: ProgressCallback = ignore_event,
) -> MotionCorrection:
    """Align every volume of a series to one reference, and resample it by cubic B-spline.

    Args:
        data: The series: a file, a DICOM directory, a nibabel image, or an (X, Y, Z, time) array or tensor.
        output: The directory to write, with a report. Memory then does not grow with the length of the series. With
            None, the result is only in memory.
        reference: "mean" for the mean of a few aligned volumes, the index of a volume, or an image, whose grid the
            corrected series gets. None is "mean", and volume 0 for a deformable transform.
        mask: The region of the reference to align and to measure. None is its foreground.
        transform: The transform to estimate for each volume.
        bvecs: FSL's b-vectors, as a file or an array, to rotate with the volumes.
        affine: The 4×4 matrix from the voxel indices of an array to RAS mm. None is the identity.
        series: The series to read from a DICOM directory that holds several: its number, description or UID.
        threads: The number of threads. None uses every available core. The result does not depend on it.
        overwrite: Replace an earlier result in `output`. No other file is ever replaced.
        progress: A function that is called with the name of a stage and its completed fraction, from 0 to 1.

    Raises:
        InputError: An input or an argument cannot be used. The message names it, the cause and the remedy.
    """
    require_choice("transform", transform, MotionKind)
    require_run_options(overwrite, progress)
    if reference is None:
        reference = 0 if transform == "deformable" else "mean"
    directory = None if output is None else to_path(output, "output")
    sources = {"series": data, "mask": mask, "bvecs": bvecs}
    if not isinstance(reference, int | np.integer) and not (isinstance(reference, str) and reference == "mean"):
        sources["reference"] = reference
    input_paths = {role: _get_source_path(source) for role, source in sources.items() if source is not None}
    staging = MOTION_FORMAT.replace_result(directory, overwrite, input_paths.values()) if directory else nullcontext()
    timer = StageTimer(progress)
    with limit_threads(threads), staging as staging_directory, record_warnings() as warnings:
        with timer("read"):
            opened = open_scalar_series(data, affine, series)
            job = MotionJob(
                series=opened,
                reference_choice=read_reference(reference, opened),
                mask_source=mask,
                transform=transform,
                bvecs=None if bvecs is None else read_bvecs(bvecs, opened.volume_count),
                directory=staging_directory,
                input_paths=input_paths,
                timer=timer,
                warnings=warnings,
            )
        result = job.run()
    if directory:
        result = replace(result, corrected=nifti.open_file(directory / layout.CORRECTED_FILE))
        if transform == "deformable":
            result = replace(result, transforms=layout.load_motion_transforms(directory).transforms)
    return result if has_header(data) else replace(result, corrected=np.asarray(result.corrected.dataobj))


def _get_source_path(source: object) -> str | None:
    return str(to_path(source).absolute()) if is_path(source) else None  # type: ignore[arg-type]
