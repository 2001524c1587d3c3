"""The flags of the registration options, declared once for all commands.

They mirror `registration/config.py`, which is not imported because it loads NumPy and would slow down `--help`.
A test keeps the names, choices and defaults of the two modules equal.
"""

import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from voxwarp.cli.options import SeriesSelector

Command = Callable[..., None]


def _parse_volume(text: str) -> int | str:
    return int(text) if text.isdecimal() else text.lower()


Aligned = Annotated[bool, Option("--aligned", help="Skip the linear stage, because the images are already aligned.")]
Smoothness = Annotated[float, Option(metavar="X", help="Regularisation strength, as a multiple of the default.")]
_Transform = Annotated[
    Literal["rigid", "affine", "deformable"],
    Option(case_sensitive=False, help="Transform to estimate. Deformable is an affine stage, then a deformable stage."),
]
_Preset = Annotated[
    Literal["fast", "default", "best"], Option(case_sensitive=False, help="Trade-off between run time and accuracy.")
]
_Metric = Annotated[
    Literal["auto", "cc", "mse", "mi", "mind"],
    Option(
        case_sensitive=False,
        help="Similarity metric: local normalised cross-correlation, mean squared error, mutual information or "
        "MIND-SSC. Auto selects cc, mi or a sum of both and mind for each pair.",
    ),
]
_Model = Annotated[
    Path,
    Option(
        metavar="auto|none|brain|FILE",
        help="Network that predicts the deformation: the bundled brain model, a model file, or VoxelMorph's .h5 "
        "weights. Auto uses brain if both images are MR images of a whole human brain, and otherwise none.",
    ),
]
_Refine = Annotated[
    bool | None,
    Option("--refine/--no-refine", help="Optimise the predicted field on each pair. Default: the model's setting."),
]
_SameSubject = Annotated[
    bool,
    Option(
        "--same-subject",
        help="Intra-subject mode, to measure change: a rigid stage, then a symmetric, smoother deformation.",
    ),
]
_Restrict = Annotated[
    str | None,
    Option(
        metavar="AXES",
        help="Confine the deformation to voxel axes of the moving image, as for EPI distortion: i, j, k, or sidecar "
        "for its BIDS PhaseEncodingDirection. fixed:AXES names those of the fixed image.",
    ),
]
_Volume = Annotated[
    str | None,
    Option(metavar="mean|N", parser=_parse_volume, help="Volume of a 4-D image: a zero-based index, or the mean."),
]
_Spacing = Annotated[
    float | None, Option(metavar="MM", help="Pixel size of raster images. Default: from TIFF tags, or 1.")
]

# The annotation and the default of each option
_FLAGS: dict[str, tuple[Any, object]] = {
    "transform": (_Transform, "deformable"),
    "aligned": (Aligned, False),
    "preset": (_Preset, "default"),
    "metric": (_Metric, "auto"),
    "smoothness": (Smoothness, 1.0),
    "model": (_Model, "auto"),
    "refine": (_Refine, None),
    "same_subject": (_SameSubject, False),
    "restrict": (_Restrict, None),
    "volume": (_Volume, None),
    "spacing": (_Spacing, None),
    "series": (SeriesSelector, None),
}
PAIR_OPTIONS = frozenset(_FLAGS)
ATLAS_OPTIONS = PAIR_OPTIONS - {"transform", "refine", "same_subject", "restrict"}


def add_registration_flags(names: Collection[str]) -> Callable[[Command], Command]:
    """Return a decorator that gives a command the flags `names`, whose values it receives in `**options`.

    The help lists them before the keyword-only parameters of the command.
    """

    def add_flags(command: Command) -> Command:
        signature = inspect.signature(command)
        *parameters, _options = signature.parameters.values()
        flags = [
            inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=annotation)
            for name, (annotation, default) in _FLAGS.items()
            if name in names
        ]
        parameters = sorted([*parameters, *flags], key=lambda parameter: parameter.kind)
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return add_flags
