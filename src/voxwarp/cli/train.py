"""`voxwarp train`."""

import os
import time
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from voxwarp.cli.options import Device, Overwrite, Threads
from voxwarp.cli.registration_flags import Aligned, Smoothness
from voxwarp.cli.terminal import display_progress, print_field, show_resume_hint


def run_train(
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL.safetensors", help="The output model.")],
    images: Annotated[
        list[Path] | None, Argument(metavar="IMAGES", help="Training images: files or directories.")
    ] = None,
    synthesize: Annotated[
        Path | None,
        Option(
            metavar="LABEL_MAPS",
            help="Train on images of random contrast, synthesised from the label maps in this directory.",
        ),
    ] = None,
    texture: Annotated[
        Path | None,
        Option(metavar="IMAGE", help="A real image, or mni152, that provides the texture of synthetic images."),
    ] = None,
    labels: Annotated[
        Path | None, Option(metavar="DIR", help="Label maps with the names of their images. Some may be missing.")
    ] = None,
    atlas: Annotated[
        Path | None, Option(metavar="IMAGE", help="Train on image-to-atlas pairs, instead of random pairs.")
    ] = None,
    atlas_labels: Annotated[Path | None, Option(metavar="FILE", help="The atlas's label map.")] = None,
    pairs: Annotated[
        Path | None, Option(metavar="TABLE.csv", help="A table of training pairs, with the columns fixed and moving.")
    ] = None,
    network: Annotated[
        Literal["pyramid", "voxelmorph"] | None,
        Option(case_sensitive=False, help="Architecture. Default: pyramid. Voxelmorph is the published U-Net."),
    ] = None,
    metric: Annotated[
        Literal["auto", "cc", "mse"],
        Option(
            case_sensitive=False,
            help="Similarity loss. Auto is cc, plus mse for the pyramid network if the intensities are comparable.",
        ),
    ] = "auto",
    smoothness: Smoothness = 1.0,
    label_weight: Annotated[
        float, Option(metavar="X", help="Weight of the Dice loss, as a multiple of the default.")
    ] = 1.0,
    minutes: Annotated[float | None, Option(metavar="N", help="Time budget of the whole command. Default: 10.")] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="Number of steps, instead of --minutes, for a reproducible run.")
    ] = None,
    batch: Annotated[
        int | None, Option(metavar="N", help="Pairs per step. Default: one per process, at least 2.")
    ] = None,
    validation: Annotated[
        str | None,
        Option(
            metavar="FRACTION|LIST",
            help="Validation images: a fraction, comma-separated names, or a .txt file of names. "
            "Default: 0.1, up to 12 images.",
        ),
    ] = None,
    aligned: Aligned = False,
    spacing: Annotated[
        float | None, Option(metavar="MM", help="Voxel size of the network input. Default: that of the images.")
    ] = None,
    start_from: Annotated[Path | None, Option("--from", metavar="MODEL", help="Fine-tune this model.")] = None,
    seed: Annotated[int, Option(metavar="N", help="Seed for the split, the initial weights and the sampling.")] = 0,
    device: Device = "auto",
    threads: Threads = None,
    overwrite: Overwrite = False,
) -> None:
    """Train a registration network. Repeat the command to resume it."""
    start_time = time.perf_counter()
    import voxwarp

    if synthesize and images:
        raise voxwarp.ArgumentError("--synthesize: generates its own images. Omit IMAGES, or give --labels instead.")
    # Unlike in a study, --overwrite resumes too, and an earlier model is only replaced with it.
    with show_resume_hint(overwrite=False), display_progress() as progress:
        voxwarp.train(
            synthesize or images or [],
            output,
            synthesize=synthesize is not None,
            texture=texture,
            labels=labels,
            atlas=atlas,
            atlas_labels=atlas_labels,
            pairs=pairs,
            network=network,
            metric=metric,
            smoothness=smoothness,
            label_weight=label_weight,
            minutes=minutes,
            steps=steps,
            batch=batch,
            validation=_parse_validation(validation),
            aligned=aligned,
            spacing=spacing,
            start_from=start_from,
            seed=seed,
            device=device,
            threads=threads,
            overwrite=overwrite,
            progress=progress,
            started=start_time,
        )
    if os.environ.get("RANK", "0") == "0":
        print_field("Model", output)
        print_field("Curves", output.with_suffix(".html"))
        print_field("Log", output.with_suffix(".csv"))


def _parse_validation(text: str | None) -> float | str | None:
    """Return a fraction as a float, and anything else unchanged. An integer other than 0 is the name of an image."""
    try:
        return float(text) if text and (text == "0" or not text.isdigit()) else text
    except ValueError:
        return text
