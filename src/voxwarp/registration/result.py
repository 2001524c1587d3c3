"""The result of a registration, and its serialisation to a directory."""

import json
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from voxwarp import __version__
from voxwarp.arguments import require_flags
from voxwarp.errors import InputError
from voxwarp.evaluation.quality_control import Verdict
from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import invert
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import Image, Picture, locate_raster
from voxwarp.geometry.resample import InterpolationChoice
from voxwarp.geometry.resampling_plan import plan_resampling, require_resampling_options
from voxwarp.geometry.transform import Affine
from voxwarp.io.bundled import list_model_files
from voxwarp.io.files import PathLike, require_existing_path, to_path, translate_parse_errors
from voxwarp.io.images.dispatch import ImageLike, has_header, read_image, write_image
from voxwarp.io.output_directory import read_manifest
from voxwarp.io.transforms import itk
from voxwarp.io.transforms.readers import TransformWithGrids
from voxwarp.registration import result_directory as layout
from voxwarp.registration.schema import FORMAT_NAME, FORMAT_VERSION, HEADER_KEYS, ResultHeader, StoredGrids, Summary

_MISSING_REPORT = "<!doctype html><title>No report</title><p>This result was loaded without its report.html.</p>"


@dataclass(frozen=True, eq=False, repr=False)
class Registration:
    """The result of `register`.

    Attributes:
        transform: The transform from the fixed to the moving space in RAS mm: moved(x) = moving(transform(x)).
        moved: The moving image, resampled onto the fixed grid.
        moving_grid: The grid of the moving image.
        summary: The inputs, options, scores and verdict, with the keys of summary.json.
        report: A function that returns the report as HTML.
    """

    transform: Transform
    moved: Image
    moving_grid: Grid
    summary: dict[str, Any]
    report: Callable[[], str]
    _moving_for_itk: Image | None = None  # Set if ITK cannot read the moving file, or would give it another geometry

    @property
    def typed_summary(self) -> Summary:
        """A validated copy of `summary` with typed attributes."""
        return Summary.from_json(self.summary)

    @property
    def verdict(self) -> Verdict:
        """The quality-control verdict: "ok", "check" or "failed". `summary["reasons"]` lists its reasons."""
        return self.typed_summary.verdict

    @property
    def inverse(self) -> Transform:
        """The transform from the moving to the fixed space. It is solved numerically wherever it is evaluated."""
        return invert(self.transform)

    @property
    def fixed_grid(self) -> Grid:
        """The grid of the fixed image, and of `moved`."""
        return self.moved.grid

    def apply(self, image: ImageLike, interpolation: InterpolationChoice = "auto", fill: float | None = None) -> Image:
        """Resample another image of the moving space onto the fixed grid.

        `voxwarp.apply` also supports the inverse direction, composite transforms, 4-D images and points.

        Args:
            image: The image. An array without a header must have the shape of the moving image, and gets its grid.
            interpolation: "auto" detects a label map by its content, and then returns a `LabelMap`.
            fill: The value outside `image`. None uses its background intensity.
        """
        require_resampling_options(interpolation, fill)
        has_own_header = has_header(image)
        image = locate_raster(read_image(image, spacing=self.typed_summary.config.spacing), self.moving_grid)
        if not has_own_header:
            if image.grid.shape != self.moving_grid.shape:
                raise InputError(
                    f"array: has shape {image.shape}, but the moving image has {self.moving_grid}. Give it a header."
                )
            image = Image.from_array(image.array, self.moving_grid)
        if not image.grid.overlaps(self.moving_grid):
            raise InputError(f"{image.name}: lies outside the moving image's space. Give an image of that space.")
        return plan_resampling([image], interpolation, fill).apply(image, self.transform, self.fixed_grid)

    def replace_summary(self, **fields: Any) -> "Registration":
        """Return a copy in which these attributes of `typed_summary` have new values."""
        return replace(self, summary=self.summary | msgspec.structs.replace(self.typed_summary, **fields).to_json())

    def save(self, directory: PathLike, overwrite: bool = False) -> None:
        """Write the result `directory` atomically. `overwrite` replaces an earlier result, and no other file."""
        require_flags(overwrite=overwrite)
        start_time = time.perf_counter()
        summary = self.typed_summary
        inputs = [*summary.input_paths.values(), *list_model_files(summary.config.model)]
        with layout.RESULT_FORMAT.replace_result(
            to_path(directory, "directory"), overwrite, inputs
        ) as staging_directory:
            self._write_data_files(staging_directory)
            header = ResultHeader(
                format_name=FORMAT_NAME,
                format_version=FORMAT_VERSION,
                voxwarp_version=__version__,
                grids=StoredGrids(fixed=self.fixed_grid.to_json(), moving=self.moving_grid.to_json()),
                linear_matrix=self.transform.linear.matrix.tolist(),
                file_names=sorted(path.name for path in staging_directory.iterdir()),
            )
            stage_seconds = summary.stage_seconds | {"write": round(time.perf_counter() - start_time, 3)}
            # The format comes first in the file, and the long matrices last.
            stored = {"format": FORMAT_NAME, **self.summary, "seconds": stage_seconds, **msgspec.to_builtins(header)}
            (staging_directory / layout.SUMMARY_FILE).write_text(json.dumps(stored, indent=2) + "\n")

    def _write_data_files(self, directory: Path) -> None:
        itk.write_field(self.transform.on(self.fixed_grid), directory / layout.WARP_FILE)
        itk.write_affine(self.transform.linear, directory / layout.LINEAR_FILE, self._is_planar)
        write_image(self.moved, directory / layout.MOVED_FILE)
        if isinstance(self.moved, Picture):
            fits_png = self.moved.pixels.dtype in (np.uint8, np.uint16)
            write_image(self.moved, directory / (layout.MOVED_PNG_FILE if fits_png else layout.MOVED_TIFF_FILE))
        (directory / layout.REPORT_FILE).write_text(self.report(), "utf-8", errors="replace")
        if self._moving_for_itk is not None:
            write_image(self._moving_for_itk, directory / layout.MOVING_FOR_ITK_FILE)

    def ants_command(self, directory: PathLike) -> str | None:
        """Return the antsApplyTransforms command that reproduces `moved` from the result `directory`.

        Return None for a 2-D image that is not axial, whose displacement field ITK cannot represent.
        """
        if self.fixed_grid.ndim == 2 and not self._is_planar:
            return None
        directory = to_path(directory)
        summary = self.typed_summary
        moving_path = summary.input_paths["moving"] or "MOVING"
        options: dict[str, object] = {
            "-d": self.fixed_grid.ndim,
            "-i": moving_path if self._moving_for_itk is None else directory / layout.MOVING_FOR_ITK_FILE,
            "-r": directory / layout.MOVED_FILE,
            "-t": directory / layout.WARP_FILE,
            "-o": "moved_by_ants.nii.gz",
        }
        if summary.run.fill_value:
            options["-f"] = summary.run.fill_value
        arguments = (str(argument) for option in options.items() for argument in option)
        return shlex.join(["antsApplyTransforms", *arguments])

    @property
    def _is_planar(self) -> bool:
        return itk.is_planar(self.fixed_grid, self.transform.linear)

    def __reduce__(self) -> tuple[type["Registration"], tuple[Any, ...]]:
        """Render the report for pickling, since its renderer refers to the inputs and to a kernel backend."""
        report = partial(str, self.report())
        return type(self), (self.transform, self.moved, self.moving_grid, self.summary, report, self._moving_for_itk)

    def __repr__(self) -> str:
        return f"Registration({self.typed_summary.config.transform}, onto {self.fixed_grid})"


def load_result_transform(directory: PathLike) -> TransformWithGrids:
    """Return the transform and the grids of a result directory, without reading its images."""
    directory = require_existing_path(directory)
    return _read_transform(directory, *layout.parse_summary(directory, _require_summary(directory)))


def load_result(directory: PathLike) -> Registration:
    """Load the result `directory`, which `voxwarp register` or `Registration.save` wrote."""
    directory = require_existing_path(directory)
    stored = _require_summary(directory)
    header, summary = layout.parse_summary(directory, stored)
    transform_with_grids = _read_transform(directory, header, summary)
    fixed_grid, moving_grid = transform_with_grids.target, transform_with_grids.source
    assert fixed_grid and moving_grid
    moved = _read_moved_image(directory, fixed_grid, header.file_names)
    report_path = directory / layout.REPORT_FILE  # It is read now, since the directory may be replaced later.
    report = report_path.read_text("utf-8", errors="replace") if report_path.exists() else _MISSING_REPORT
    has_itk_copy = layout.MOVING_FOR_ITK_FILE in header.file_names
    return Registration(
        transform_with_grids.transform,
        moved,
        moving_grid,
        {key: value for key, value in stored.items() if key not in HEADER_KEYS},
        partial(str, report),
        read_image(directory / layout.MOVING_FOR_ITK_FILE) if has_itk_copy else None,
    )


def _require_summary(directory: Path) -> dict[str, Any]:
    if stored := layout.RESULT_FORMAT.read_summary(directory):
        return stored
    if read_manifest(directory / layout.STUDY_FILE, layout.STUDY_FORMAT):
        raise InputError(
            f"{directory}: is a whole study, not one result. Give the directory of one of its pairs or, to propagate "
            "an atlas to all its images, use apply with `inverse=True` (in Python, apply_to_study)."
        )
    raise InputError(
        f"{directory}: is not a result directory: it has no {layout.SUMMARY_FILE} that voxwarp wrote. "
        "Give the output directory of register."
    )


def _read_transform(directory: Path, header: ResultHeader, summary: Summary) -> TransformWithGrids:
    with translate_parse_errors(directory / layout.SUMMARY_FILE, "a registration's summary"):
        fixed_grid, moving_grid = Grid.from_json(header.grids.fixed), Grid.from_json(header.grids.moving)
        linear = Affine(np.reshape(header.linear_matrix, (4, 4)))
    if summary.config.transform != "deformable":
        return TransformWithGrids(linear, moving_grid, fixed_grid, str(directory))
    transform = itk.read_field(require_existing_path(directory / layout.WARP_FILE), fixed_grid, linear)
    return TransformWithGrids(transform, moving_grid, fixed_grid, str(directory))


def _read_moved_image(directory: Path, fixed_grid: Grid, file_names: list[str]) -> Image:
    moved_path = directory / layout.MOVED_FILE
    moved = Image.from_array(read_image(moved_path).array, fixed_grid, str(moved_path))
    for name in (layout.MOVED_PNG_FILE, layout.MOVED_TIFF_FILE):
        if name in file_names:
            raster: Any = read_image(directory / name)
            moved = Picture(moved.data, fixed_grid, moved.name, pixels=raster.pixels)
    return moved
