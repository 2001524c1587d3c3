"""`voxwarp batch` and `voxwarp template`."""

import itertools
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from voxwarp.cli.options import (
    FIXED_IMAGE_HELP,
    Device,
    FixedExclude,
    FixedMask,
    Scheduler,
    Threads,
    Workers,
)
from voxwarp.cli.registration_flags import ATLAS_OPTIONS, PAIR_OPTIONS, add_registration_flags
from voxwarp.cli.terminal import (
    EXIT_FAILED_REGISTRATION,
    display_progress,
    print_field,
    print_message,
    show_resume_hint,
)

if TYPE_CHECKING:
    from voxwarp.cohort.study import Study

_MAX_LISTED_IMAGES = 20
_IMAGES_HELP = "Image files, or directories to search recursively."

StudyDirectory = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The study directory.")]
Pattern = Annotated[
    str | None, Option(metavar="GLOB", help="File name pattern for searched directories, such as '*_T1w.nii.gz'.")
]
Recompute = Annotated[
    bool, Option("--overwrite", help="Recompute every pair, replacing existing results and modified files.")
]


@add_registration_flags(PAIR_OPTIONS)
def run_batch(
    output: StudyDirectory,
    fixed: Annotated[Path | None, Argument(metavar="FIXED", help=FIXED_IMAGE_HELP)] = None,
    moving: Annotated[list[Path] | None, Argument(metavar="MOVING...", help=_IMAGES_HELP)] = None,
    pairs: Annotated[
        Path | None,
        Option(metavar="TABLE.csv", help="A table with the columns fixed and moving, instead of FIXED and MOVING."),
    ] = None,
    pattern: Pattern = None,
    labels: Annotated[
        tuple[Path, Path] | None,
        Option(
            metavar="FIXED_LABELS DIR",
            help="Label maps for Dice scores only. Each map in DIR has the name of its moving image.",
        ),
    ] = None,
    fixed_mask: FixedMask = None,
    fixed_exclude: FixedExclude = None,
    *,
    scheduler: Scheduler = None,
    workers: Workers = None,
    device: Device = "auto",
    threads: Threads = None,
    overwrite: Recompute = False,
    **options: Any,
) -> None:
    """Register every image of a study. Repeat the command to resume it."""
    import voxwarp

    with show_resume_hint(overwrite), display_progress() as progress:
        study = voxwarp.batch(
            fixed,
            moving or [],
            output,
            pairs=pairs,
            pattern=pattern,
            labels=labels,
            fixed_mask=fixed_mask,
            fixed_exclude=fixed_exclude,
            scheduler=scheduler,
            workers=workers,
            device=device,
            threads=threads,
            overwrite=overwrite,
            progress=progress,
            **options,
        )
    print_study(study, output)


@add_registration_flags(ATLAS_OPTIONS)
def run_template(
    images: Annotated[list[Path], Argument(metavar="IMAGES...", help=_IMAGES_HELP)],
    output: StudyDirectory,
    pattern: Pattern = None,
    rounds: Annotated[
        int, Option(min=1, metavar="N", help="Number of deformable iterations after the affine iteration.")
    ] = 3,
    *,
    scheduler: Scheduler = None,
    workers: Workers = None,
    device: Device = "auto",
    threads: Threads = None,
    overwrite: Recompute = False,
    **options: Any,
) -> None:
    """Build an unbiased population template. Repeat the command to resume it."""
    import voxwarp

    with show_resume_hint(overwrite), display_progress() as progress:
        study = voxwarp.template(
            images,
            output,
            pattern=pattern,
            rounds=rounds,
            scheduler=scheduler,
            workers=workers,
            device=device,
            threads=threads,
            overwrite=overwrite,
            progress=progress,
            **options,
        )
    print_study(study, output)


def print_study(study: "Study", directory: Path) -> None:
    """Print the verdict counts, the files and the failures of `study`. Exit with a non-zero status if a pair failed."""
    from voxwarp.cohort.study import PAGE_FILE, TABLE_FILE, TEMPLATE_FILE, VOLUMES_FILE
    from voxwarp.registration.result_directory import STUDY_FILE

    counts: Counter[str] = Counter(row.verdict for row in study.rows)
    verdicts = ("ok", "check", "failed", "left out")
    print_field("Verdicts", ", ".join(f"{counts[verdict]} {verdict}" for verdict in verdicts if counts[verdict]))
    if model_counts := Counter(row.model for row in study.rows if row.model):
        print_field("Model", ", ".join(f"{model} for {count}" for model, count in model_counts.most_common()))
    file_names = {"Template": TEMPLATE_FILE, "Table": TABLE_FILE, "Report": PAGE_FILE, "Volumes": VOLUMES_FILE}
    for label, file_name in file_names.items():
        if file_name in study.files:
            print_field(label, directory / file_name)
    details_path = directory / (TABLE_FILE if TABLE_FILE in study.files else STUDY_FILE)
    if warning_count := sum(bool(row.warnings) for row in study.rows):
        print_field("Warnings", f"in {warning_count} of {len(study.rows)}; see {details_path}")
    print_reasons("left out", [(row.inputs["moving"], row.reason) for row in study.rows if row.verdict == "left out"])
    print_reasons("failed", [(row.inputs["moving"], row.reason) for row in study.failed])
    if study.failed:
        outcome = "The template excludes them" if study.template else "The others are finished"
        print_message(
            f"error: {directory}: {len(study.failed)} of {len(study.rows)} failed. {outcome}; see {details_path}."
        )
        raise Exit(EXIT_FAILED_REGISTRATION)


def print_reasons(verdict: str, reasons: Collection[tuple[object, str]]) -> None:
    """Print the first of `reasons`, each of which is an image's path and why it has `verdict`."""
    for path, reason in itertools.islice(reasons, _MAX_LISTED_IMAGES):
        print_message(f"{verdict}: {reason}" if reason.startswith(str(path)) else f"{verdict}: {path}: {reason}")
    if len(reasons) > _MAX_LISTED_IMAGES:
        print_message(f"{verdict}: {len(reasons) - _MAX_LISTED_IMAGES} more")
