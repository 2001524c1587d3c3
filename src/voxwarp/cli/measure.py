"""`voxwarp jacobian` and `voxwarp evaluate`."""

from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from voxwarp.cli.options import Coordinates, Device, Force, Overwrite, Reference, Source, Threads, Transforms
from voxwarp.errors import InputError

if TYPE_CHECKING:
    from voxwarp.operations.measure import Scores


def run_jacobian(
    transforms: Transforms,
    output: Annotated[Path, Option("--output", "-o", metavar="OUTPUT", help="The output image.")],
    log: Annotated[bool, Option("--log", help="Write the natural logarithm of the determinant.")] = False,
    nonlinear_only: Annotated[
        bool, Option("--nonlinear-only", help="Exclude the volume change of the linear part.")
    ] = False,
    reference: Reference = None,
    device: Device = "auto",
    threads: Threads = None,
    overwrite: Overwrite = False,
) -> None:
    """Compute the Jacobian determinant on the fixed grid.

    A value above 1 means that the structure is larger in the moving image. A motion directory gives a series.
    """
    import voxwarp
    from voxwarp.runtime.threads import limit_threads

    with limit_threads(threads):
        voxwarp.jacobian(
            transforms,
            output,
            log=log,
            nonlinear_only=nonlinear_only,
            reference=reference,
            device=device,
            overwrite=overwrite,
        )
    print(f"Wrote {output}")


def run_evaluate(
    transforms: Annotated[
        list[str] | None,
        Argument(metavar="TRANSFORM...", help="As in apply. Omit it to evaluate data that is already aligned."),
    ] = None,
    labels: Annotated[
        tuple[Path, Path] | None,
        Option(
            metavar="FIXED_LABELS MOVING_LABELS", help="Label maps for Dice and 95th-percentile Hausdorff distance."
        ),
    ] = None,
    landmarks: Annotated[
        tuple[Path, Path] | None,
        Option(
            metavar="FIXED_POINTS MOVING_POINTS",
            help="Corresponding points, in the same order, for the landmark error.",
        ),
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Also write the scores to a .csv or .json file.")
    ] = None,
    reference: Reference = None,
    source: Source = None,
    coordinates: Coordinates = None,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
    overwrite: Overwrite = False,
) -> None:
    """Evaluate a transform from voxwarp or from another tool."""
    import voxwarp
    from voxwarp.io.outputs import claim_output_file
    from voxwarp.operations.measure import write_scores
    from voxwarp.operations.transform_spec import list_spec_files
    from voxwarp.runtime.threads import limit_threads

    if output and output.suffix.lower() not in (".csv", ".json"):
        raise InputError(f"{output}: has an unsupported suffix for scores. Use .csv or .json.")
    inputs = [*list_spec_files(transforms or []), *(labels or ()), *(landmarks or ()), reference, source]
    with claim_output_file(output, overwrite, inputs) if output else nullcontext(), limit_threads(threads):
        scores = voxwarp.evaluate(
            transforms or [],
            labels=labels,
            landmarks=landmarks,
            reference=reference,
            source=source,
            coordinates=coordinates,
            force=force,
            device=device,
        )
        if output:
            write_scores(scores, output)
    _print_scores(scores)


def _print_scores(scores: "Scores") -> None:
    from voxwarp.operations.measure import list_score_rows

    if "labels" in scores:
        print(f"{'label':>10}{'Dice':>8}{'HD95, mm':>10}")
        for label, label_scores in scores["labels"].items():
            distance = "" if label_scores["hd95_mm"] is None else f"{label_scores['hd95_mm']:.2f}"
            print(f"{label:>10}{label_scores['dice']:8.3f}{distance:>10}")
    for role, unmatched in scores.get("unmatched_labels", {}).items():
        if unmatched:
            print(f"Only in the {role} label map, and so not scored: {', '.join(map(str, unmatched))}")
    for name, item, value in list_score_rows(scores):
        if item == "all" and value is not None:
            print(f"{name:<24}{value:.4g}")
