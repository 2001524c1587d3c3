"""`voxwarp register`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from voxwarp.cli.options import FIXED_IMAGE_HELP, Device, FixedExclude, FixedMask, Overwrite, Threads
from voxwarp.cli.registration_flags import PAIR_OPTIONS, add_registration_flags
from voxwarp.cli.terminal import EXIT_FAILED_REGISTRATION, display_progress, print_field, print_message

if TYPE_CHECKING:
    from voxwarp.registration.result import Registration
    from voxwarp.registration.schema import Summary


@add_registration_flags(PAIR_OPTIONS)
def run_register(
    fixed: Annotated[Path, Argument(metavar="FIXED", help=FIXED_IMAGE_HELP)],
    moving: Annotated[Path, Argument(metavar="MOVING", help="The image to register to FIXED.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The result directory.")],
    *,
    labels: Annotated[
        tuple[Path, Path] | None,
        Option(
            metavar="FIXED_LABELS MOVING_LABELS", help="Label maps for Dice scores, never used in the optimisation."
        ),
    ] = None,
    fixed_mask: FixedMask = None,
    moving_mask: Annotated[
        Path | None, Option(metavar="IMAGE", help="Evaluate the metric only in this region of MOVING.")
    ] = None,
    fixed_exclude: FixedExclude = None,
    moving_exclude: Annotated[
        Path | None, Option(metavar="IMAGE", help="Exclude this region of MOVING from the metric.")
    ] = None,
    init: Annotated[
        Path | None,
        Option(metavar="TRANSFORM", help="Initial transform: a result directory or a file, with prefixes as in apply."),
    ] = None,
    device: Device = "auto",
    threads: Threads = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Register MOVING to FIXED."""
    import voxwarp
    from voxwarp.io.bundled import list_model_files
    from voxwarp.io.transforms.readers import parse_transform_spec
    from voxwarp.registration.result_directory import RESULT_FORMAT
    from voxwarp.runtime.progress import StageTimer
    from voxwarp.runtime.threads import limit_threads

    inputs = [fixed, moving, fixed_mask, moving_mask, fixed_exclude, moving_exclude, *(labels or ())]
    inputs += list_model_files(options["model"])
    if init:
        inputs.append(parse_transform_spec(init).path.absolute())  # Absolute, since it never names a bundled resource
    with RESULT_FORMAT.claim_directory(output, overwrite, inputs), display_progress() as progress:
        result = voxwarp.register(
            fixed,
            moving,
            labels=labels,
            fixed_mask=fixed_mask,
            moving_mask=moving_mask,
            fixed_exclude=fixed_exclude,
            moving_exclude=moving_exclude,
            init=init,
            device=device,
            threads=threads,
            progress=progress,
            **options,
        )
        with limit_threads(threads), StageTimer(progress)("write"):
            result.save(output, overwrite)
    print_result(result, output)
    if result.verdict == "failed":
        print_message(
            f"error: {output}: the registration failed. Its files are kept; see report.html, and try --init or masks."
        )
        raise Exit(EXIT_FAILED_REGISTRATION)


def print_result(result: "Registration", directory: Path) -> None:
    """Print the verdict and the scores of `result`, and how to use its files in `directory`."""
    from voxwarp.registration.result_directory import MOVING_FOR_ITK_FILE, REPORT_FILE

    _print_summary(result.typed_summary)
    print_field("Result", directory)
    print_field("Report", directory / REPORT_FILE)
    if command := result.ants_command(directory):
        print(f"For ANTs, the warp is the whole transform, so do not add linear_only.mat:\n  {command}")
    else:
        print_message("note: this slice is not axial, so ITK and ANTs cannot use its warp. Use voxwarp apply.")
    if (directory / MOVING_FOR_ITK_FILE).exists():
        print_message(f"note: ITK cannot use the moving image as it is stored. Use the copy {MOVING_FOR_ITK_FILE}.")


def _print_summary(summary: "Summary") -> None:
    from voxwarp.io.images.templates import is_template_name
    from voxwarp.similarity.lncc import LNCC

    print_field("Verdict", summary.verdict)
    for reason in summary.reasons:
        print_field("", reason)
    for name in filter(is_template_name, summary.input_paths.values()):
        print_field("Template", name)
    print_field("Model", summary.run.model_name or "none")
    if summary.config.metric == "auto" and summary.run.metric_name != LNCC.name:
        print_field("Metric", summary.run.metric_name)
    if role := summary.run.masked_role:
        print_field("Background", f"masked in the {role} image, because the other image has tissue there")
    if role := summary.run.stripped_role:
        print_field("Skull", f"ignored in the {role} image, because the other image is skull-stripped")
    print_field("Similarity", f"{summary.similarity.before:.3f} -> {summary.similarity.after:.3f} (LNCC)")
    if dice := summary.dice:
        unmatched_count = sum(map(len, dice.unmatched_labels.values()))
        remark = f"; {unmatched_count} occur in one map only" if unmatched_count else ""
        print_field("Dice", f"{dice.before:.3f} -> {dice.after:.3f} (mean of {len(dice.by_label)} labels{remark})")
    print_field("Folded", f"{summary.folded_percent:.3g}% of the foreground; SD log J {summary.sd_log_j:.3f}")
