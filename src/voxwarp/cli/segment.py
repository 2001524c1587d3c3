"""`voxwarp segment`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from voxwarp.cli.options import Device, Overwrite, Threads
from voxwarp.cli.registration_flags import ATLAS_OPTIONS, add_registration_flags
from voxwarp.cli.study import print_reasons
from voxwarp.cli.terminal import display_progress, print_field


@add_registration_flags(ATLAS_OPTIONS)
def run_segment(
    image: Annotated[Path, Argument(metavar="IMAGE", help="The image to segment.")],
    output: Annotated[Path, Option("--output", "-o", metavar="LABELS", help="The output label map.")],
    brain_mask: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the model's binary brain mask to this file.")
    ] = None,
    atlases: Annotated[
        Path | None,
        Option(metavar="DIR", help="A directory with atlases in images/ and labels/. Default: the model's labels."),
    ] = None,
    mask: Annotated[
        Path | None, Option(metavar="IMAGE", help="Register atlases only to this region of the image.")
    ] = None,
    exclude: Annotated[
        Path | None, Option(metavar="IMAGE", help="Ignore this region, such as a lesion, when registering atlases.")
    ] = None,
    *,
    device: Device = "auto",
    threads: Threads = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Segment a brain with the bundled model, or any image from atlases."""
    import voxwarp
    from voxwarp.operations.label_volumes import get_volumes_path

    with display_progress() as progress:
        segmentation = voxwarp.segment(
            image,
            atlases,
            output,
            brain_mask=brain_mask,
            mask=mask,
            exclude=exclude,
            device=device,
            threads=threads,
            overwrite=overwrite,
            progress=progress,
            **options,
        )
    if atlases:
        print_field("Atlases", len(segmentation.used))
        print_field("Labels", output)
        print_reasons("left out", segmentation.failed.items())
        return
    print_field("Model", segmentation.model_name)
    print_field("Labels", output)
    print_field("Volumes", get_volumes_path(output))
    if brain_mask:
        print_field("Brain mask", brain_mask)
