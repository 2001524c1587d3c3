"""`voxwarp apply` and `voxwarp convert`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from voxwarp.cli.options import (
    Coordinates,
    Device,
    Force,
    Overwrite,
    Reference,
    Scheduler,
    SeriesSelector,
    Source,
    Threads,
    Transforms,
    Workers,
)
from voxwarp.cli.study import print_study
from voxwarp.cli.terminal import display_progress, show_resume_hint
from voxwarp.errors import InputError

Inverse = Annotated[bool, Option("--inverse", help="Use the inverse: from the fixed space to the moving space.")]


def run_apply(
    data: Annotated[Path, Argument(metavar="INPUT", help="An image, label map, 4-D series, point file or surface.")],
    transforms: Transforms,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUTPUT", help="The output file or, for a study, directory.")
    ],
    inverse: Inverse = False,
    reference: Reference = None,
    source: Source = None,
    spacing: Annotated[
        str | None, Option(metavar="MM|native", help="Output voxel size. Default: that of the output grid.")
    ] = None,
    interpolation: Annotated[
        Literal["auto", "linear", "cubic", "label", "nearest"],
        Option(
            case_sensitive=False, help="Interpolation method. Auto selects label for a label map, otherwise linear."
        ),
    ] = "auto",
    fill: Annotated[
        float | None, Option(metavar="VALUE", help="Value outside INPUT. Default: its background intensity.")
    ] = None,
    vectors: Annotated[
        bool | None,
        Option(
            "--vectors/--no-vectors",
            help="Rotate the volumes as vectors or tensors, or do not. Default: by the header, or by unit norm.",
        ),
    ] = None,
    vector_frame: Annotated[
        Literal["ras", "lps", "voxel", "fsl"] | None,
        Option(case_sensitive=False, help="Axes of the vectors or tensors. Default: the format's convention."),
    ] = None,
    series: SeriesSelector = None,
    coordinates: Coordinates = None,
    force: Force = False,
    scheduler: Scheduler = None,
    workers: Workers = None,
    device: Device = "auto",
    threads: Threads = None,
    overwrite: Overwrite = False,
) -> None:
    """Apply transforms to an image, a label map or points.

    INPUT is mapped from the moving space to the fixed space. With a study as TRANSFORM and --inverse, it is propagated
    to every image of the study.
    """
    import voxwarp
    from voxwarp.cohort.study import read_study_kind
    from voxwarp.io.files import to_path
    from voxwarp.runtime.threads import limit_threads

    options: dict[str, Any] = {
        "spacing": spacing and _parse_spacing(spacing),
        "interpolation": interpolation,
        "fill": fill,
        "vectors": vectors,
        "vector_frame": vector_frame,
        "coordinates": coordinates,
        "force": force,
        "device": device,
        "overwrite": overwrite,
    }
    if read_study_kind(to_path(transforms[0])) is not None:
        if not inverse or reference or source or series:
            raise InputError(
                f"{transforms[0]}: is a study, through which an atlas is propagated to the grid of each image. "
                "Give --inverse, and neither --reference nor --source nor --series."
            )
        with show_resume_hint(overwrite), display_progress() as progress:
            study = voxwarp.apply_to_study(
                data,
                transforms[0],
                output,
                onward=transforms[1:],
                scheduler=scheduler,
                workers=workers,
                threads=threads,
                progress=progress,
                **options,
            )
        print(f"Wrote {sum(bool(row.output) for row in study.rows)} files in {output}")
        print_study(study, output)
        return
    if scheduler or workers:
        raise InputError(f"{transforms[0]}: is not a study, so it needs no workers. Omit --scheduler and --workers.")
    with limit_threads(threads):
        voxwarp.apply(
            data,
            transforms,
            output,
            inverse=inverse,
            reference=reference,
            source=source,
            series=series,
            **options,
        )
    print(f"Wrote {output}")


def _parse_spacing(text: str) -> float | str:
    return float(text) if text.replace(".", "", 1).isdecimal() else text.lower()


def run_convert(
    transforms: Transforms,
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="OUTPUT", help="The output file. Its suffix selects a matrix or a field."),
    ],
    to: Annotated[
        Literal["itk", "fsl", "freesurfer", "elastix", "spm", "niftyreg", "learn2reg", "voxelmorph"],
        Option(case_sensitive=False, help="Format and coordinate convention of the output."),
    ] = "itk",
    inverse: Inverse = False,
    linear_only: Annotated[bool, Option("--linear-only", help="Write only the linear part.")] = False,
    reference: Reference = None,
    source: Source = None,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
    overwrite: Overwrite = False,
) -> None:
    """Compose transforms into one file in another tool's format."""
    import voxwarp
    from voxwarp.runtime.threads import limit_threads

    with limit_threads(threads):
        voxwarp.convert(
            transforms,
            output,
            to,
            inverse=inverse,
            linear_only=linear_only,
            reference=reference,
            source=source,
            force=force,
            device=device,
            overwrite=overwrite,
        )
    print(f"Wrote {output}")
