"""The arguments and flags that several commands share, apart from the registration options."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

FIXED_IMAGE_HELP = "The reference image, which defines the output grid, or mni152 or templateflow:NAME."

Threads = Annotated[int | None, Option(min=1, metavar="N", help="Number of threads. Default: all available cores.")]
Device = Annotated[str, Option(metavar="auto|cpu|cuda[:N]", help="Compute device. Auto is the CPU.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output. Inputs are never replaced.")]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Address of a running Dask scheduler. Default: local workers.")
]
Workers = Annotated[
    int | None, Option(min=1, metavar="N", help="Number of local worker processes. Default: from cores and memory.")
]

FixedMask = Annotated[Path | None, Option(metavar="IMAGE", help="Evaluate the metric only in this region of FIXED.")]
FixedExclude = Annotated[
    Path | None, Option(metavar="IMAGE", help="Exclude this region of FIXED, such as a lesion, from the metric.")
]

Transforms = Annotated[
    list[str],
    Argument(
        metavar="TRANSFORM...",
        help="Result or motion directories, or other tools' transform files, in the order in which they apply to the "
        "data. The prefix inv: inverts one.",
    ),
]
Reference = Annotated[
    Path | None, Option(metavar="IMAGE", help="An image that defines the output grid. Default: the transform's grid.")
]
Source = Annotated[
    Path | None, Option(metavar="IMAGE", help="An image that defines the source grid, which FSL transforms require.")
]
SeriesSelector = Annotated[
    str | None,
    Option(
        metavar="NUMBER|TEXT", help="Series of a DICOM directory that holds several: its number, description or UID."
    ),
]
Coordinates = Annotated[
    Literal["lps", "ras"] | None,
    Option(case_sensitive=False, help="Coordinate system of x, y and z in a point table. Default: LPS, as in ANTs."),
]
Force = Annotated[bool, Option("--force", help="Continue even if the spaces of the data and the transforms mismatch.")]
