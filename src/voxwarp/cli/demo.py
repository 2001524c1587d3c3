"""`voxwarp demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from voxwarp.cli.options import Device, Overwrite, Threads
from voxwarp.cli.register import print_result
from voxwarp.cli.terminal import display_progress, print_field

OutputDirectory = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The output directory.")]


def run_demo(
    output: OutputDirectory = Path("voxwarp-demo"),
    device: Device = "auto",
    threads: Threads = None,
    overwrite: Overwrite = False,
) -> None:
    """Recover a known transform of the MNI152 template.

    The fixed image is the template after an affine transform, a smooth deformation and a bias field. The registration
    uses the bundled brain model.
    """
    from voxwarp.demo import MONTAGE_FILE, RESULT_DIRECTORY, write_demo
    from voxwarp.runtime.threads import limit_threads

    with limit_threads(threads), display_progress() as progress:
        result, errors_mm = write_demo(output, device, overwrite, progress)
    errors = ", ".join(f"{stage.lower()} {error_mm:.2f} mm" for stage, error_mm in errors_mm.items())
    print_field("Error", f"{errors} (means over the brain, against the known transform)")
    print_field("Figure", output / MONTAGE_FILE)
    print_result(result, output / RESULT_DIRECTORY)
