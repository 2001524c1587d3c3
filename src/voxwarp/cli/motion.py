"""`voxwarp motion`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from voxwarp.cli.options import Overwrite, SeriesSelector, Threads
from voxwarp.cli.terminal import display_progress, print_field


def run_motion(
    data: Annotated[Path, Argument(metavar="SERIES", help="A 4-D image, such as fMRI, diffusion, PET or cine MRI.")],
    output: Annotated[Path, Option("--output", "-o", metavar="DIR", help="The output directory.")],
    reference: Annotated[
        str | None,
        Option(
            metavar="mean|N|IMAGE",
            help="What to align to: the mean of a few aligned volumes, volume N (from 0), or an image. "
            "Default: mean, and 0 for a deformable transform.",
        ),
    ] = None,
    mask: Annotated[
        Path | None, Option(metavar="IMAGE", help="Align only this region of the reference. Default: its foreground.")
    ] = None,
    transform: Annotated[
        Literal["rigid", "affine", "deformable"],
        Option(case_sensitive=False, help="The transform to estimate for each volume."),
    ] = "rigid",
    bvecs: Annotated[
        Path | None, Option(metavar="FILE", help="FSL's b-vectors, which are rotated with the volumes.")
    ] = None,
    series: SeriesSelector = None,
    threads: Threads = None,
    overwrite: Overwrite = False,
) -> None:
    """Correct the motion of a series."""
    import voxwarp
    from voxwarp.motion.directory import REPORT_FILE

    with display_progress() as progress:
        result = voxwarp.correct_motion(
            data,
            output,
            reference=_parse_reference(reference),
            mask=mask,
            transform=transform,
            bvecs=bvecs,
            series=series,
            threads=threads,
            overwrite=overwrite,
            progress=progress,
        )
    summary = result.summary
    mean_mm, max_mm = (summary[f"{name}_framewise_displacement"] for name in ("mean", "max"))
    print_field("Volumes", f"{summary['volume_count']}, of which {len(summary['outliers'])} are outliers")
    print_field("Motion", f"mean {mean_mm:.2f} mm, maximum {max_mm:.2f} mm (framewise displacement)")
    print_field(
        "SNR", f"{summary['temporal_snr_before']:.1f} -> {summary['temporal_snr_after']:.1f} (temporal, median)"
    )
    print_field("Result", output)
    print_field("Report", output / REPORT_FILE)


def _parse_reference(text: str | None) -> str | int | None:
    """Return an index for a whole number, "mean" in any letter case, and otherwise the path `text`."""
    if text is None:
        return None
    if text.strip().removeprefix("-").isdecimal():
        return int(text)
    return "mean" if text.lower() == "mean" else text
