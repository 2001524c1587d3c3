"""Resolution of the transforms that a caller lists into one transform with its source and target grids."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from voxwarp.arguments import require_flags
from voxwarp.errors import ArgumentError, InputError, warn
from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import compose_transforms
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform_series import TransformSeries
from voxwarp.io.files import require_existing_path
from voxwarp.io.images.dispatch import is_path
from voxwarp.io.transforms.readers import TransformReader, find_reader, parse_transform_spec, read_transform
from voxwarp.io.transforms.with_grids import TransformWithGrids
from voxwarp.motion.directory import MOTION_FORMAT, MotionTransforms, is_motion_directory, load_motion_transforms
from voxwarp.registration.result import Registration, load_result_transform
from voxwarp.registration.result_directory import RESULT_FILE_NAMES

# A result directory, a motion directory, a transform file, the object of any of them, or a sequence of those
TransformSpecs: TypeAlias = Any

_DIRECTION_TOLERANCE = 0.005  # Of a direction cosine
_CORNER_TOLERANCE_VOXELS = 2


@dataclass(frozen=True)
class _TransformArgument:
    """One item of `TransformSpecs`, with the prefixes of a path parsed."""

    value: Any
    is_inverted: bool = False
    convention: str | None = None

    @classmethod
    def from_value(cls, value: Any) -> "_TransformArgument":
        if not is_path(value):
            return cls(value)
        spec = parse_transform_spec(value)
        return cls(require_existing_path(spec.path), spec.is_inverted, spec.convention)

    @cached_property
    def reader(self) -> TransformReader | None:
        """The reader of another tool's file or directory."""
        return find_reader(self.value, self.convention) if is_path(self.value) else None

    @property
    def needs_grids(self) -> bool:
        """Whether the file's format can be interpreted only with the grids of its images, as FSL's can."""
        return self.reader is not None and self.reader.needs_grids

    @property
    def is_fsl(self) -> bool:
        """Whether the transform maps between FSL's coordinates."""
        return self.reader is not None and "fsl" in self.reader.conventions

    def list_files(self) -> list[Path]:
        """Return the files that a path stands for, besides those of a result directory."""
        if self.reader:
            return self.reader.list_files(self.value)
        return [self.value / name for name in MOTION_FORMAT.list_files(self.value)]

    def load_transform(
        self, is_for_series: bool, source: Grid | None = None, target: Grid | None = None
    ) -> TransformWithGrids:
        """Return the transform that resamples images from `source` to `target`, after any inversion."""
        stored = self._load_stored_transform(*((target, source) if self.is_inverted else (source, target)))
        is_chain = not is_for_series and self.reader is not None and self.reader.may_be_chain
        if is_chain and isinstance(stored.transform, TransformSeries):
            steps = stored.transform.transforms
            warn(f"{stored.name}: lists {len(steps)} separate transforms, which are composed as a CompositeTransform.")
            stored = replace(stored, transform=compose_transforms(*reversed(steps)))
        return stored.invert() if self.is_inverted else stored

    def _load_stored_transform(self, source: Grid | None, target: Grid | None) -> TransformWithGrids:
        value = self.value
        if isinstance(value, Registration):
            return TransformWithGrids(value.transform, value.moving_grid, value.fixed_grid, str(value))
        if isinstance(value, MotionTransforms):
            return _wrap_motion(value, "motion correction")
        if is_path(value) and is_motion_directory(value):
            return _wrap_motion(load_motion_transforms(value), str(value))
        if is_path(value) and value.is_dir() and not self.reader:
            return load_result_transform(value)
        if is_path(value):
            return read_transform(value, self.convention, source, target)
        if isinstance(value, Transform):
            return TransformWithGrids(value, None, getattr(value, "grid", None), "transform")
        raise ArgumentError(
            f"transforms: got {type(value).__name__}, which is not a transform. "
            "Give a Registration, a Transform, or the path of a result directory or a transform file."
        )

    def to_absolute_spec(self) -> str:
        inversion_prefix = "inv:" if self.is_inverted else ""
        convention_prefix = f"{self.convention}:" if self.convention else ""
        return f"{inversion_prefix}{convention_prefix}{self.value.absolute()}"


def _wrap_motion(motion: MotionTransforms, name: str) -> TransformWithGrids:
    return TransformWithGrids(TransformSeries(motion.transforms, name), motion.series_grid, motion.reference_grid, name)


def _parse_arguments(transforms: TransformSpecs) -> list[_TransformArgument]:
    is_sequence = isinstance(transforms, Sequence) and not isinstance(transforms, str)
    return [_TransformArgument.from_value(value) for value in (transforms if is_sequence else [transforms])]


def canonicalize_specs(transforms: TransformSpecs) -> list[str]:
    """Return each transform as its prefixes and absolute path, which mean the same in any working directory."""
    arguments = _parse_arguments(transforms)
    for argument in arguments:
        if not is_path(argument.value):
            raise ArgumentError(
                f"transforms: got {type(argument.value).__name__}, but workers read their inputs from files. "
                "Save the transform, and give its path."
            )
    return [argument.to_absolute_spec() for argument in arguments]


def list_spec_files(transforms: TransformSpecs) -> list[Path]:
    """Return the paths in `transforms`, every file that a result directory can contain, and all others to be read."""
    arguments = [argument for argument in _parse_arguments(transforms) if is_path(argument.value)]
    paths = [argument.value for argument in arguments]
    other_paths = [path for argument in arguments for path in argument.list_files() if path != argument.value]
    return [*paths, *(path / name for path in paths for name in RESULT_FILE_NAMES), *other_paths]


def resolve_transforms(
    transforms: TransformSpecs,
    inverse: bool = False,
    source: Grid | None = None,
    target: Grid | None = None,
    force: bool = False,
    is_for_series: bool = False,
) -> TransformWithGrids:
    """Load `transforms` and compose them into one transform.

    Args:
        transforms: In the order in which they apply to an image, from the moving space to the fixed space.
        inverse: Return the inverse of the composition, which resamples from the fixed space to the moving space.
        source: The grid of the input space, for a first transform whose format needs it.
        target: The grid of the output space, for a last transform whose format needs it.
        force: Do not check that each transform's target space is the next one's source space.
        is_for_series: Whether every list of transforms has one for each volume. Otherwise, a list in ITK's binary
            formats is composed.
    """
    require_flags(inverse=inverse, force=force)
    arguments = _parse_arguments(transforms)
    if not arguments:
        raise ArgumentError("transforms: the list is empty. Give a result directory or a transform file.")
    if inverse:
        arguments = [replace(argument, is_inverted=not argument.is_inverted) for argument in reversed(arguments)]
    components = _load_components(arguments, source, target, is_for_series)
    if not force:
        _require_matching_spaces(components)
    composite = compose_transforms(*(component.transform for component in reversed(components)))
    name = ", ".join(component.name for component in components)
    return TransformWithGrids(composite, components[0].source, components[-1].target, name)


def require_fixed_grid(grid: Grid | None, transform_name: str) -> Grid:
    """Return `grid`, or raise `InputError` if it is None."""
    if grid is None:
        raise InputError(f"{transform_name}: stores no fixed grid. Give the fixed image as `reference`.")
    return grid


def _load_components(
    arguments: list[_TransformArgument], source: Grid | None, target: Grid | None, is_for_series: bool
) -> list[TransformWithGrids]:
    """Load the self-contained transforms first, since their grids are those that their neighbours need."""
    loaded = [None if argument.needs_grids else argument.load_transform(is_for_series) for argument in arguments]
    targets = [*(component.source if component else None for component in loaded[1:]), target]
    components: list[TransformWithGrids] = []
    for index, argument in enumerate(arguments):
        is_before_fsl = argument.is_fsl and index + 1 < len(arguments) and arguments[index + 1].is_fsl
        # Two of FSL's transforms meet in FSL's coordinates, so any grid can stand for the image between them.
        next_grid = source if is_before_fsl else targets[index]
        components.append(loaded[index] or argument.load_transform(is_for_series, source, next_grid))
        source = components[-1].target
    return components


def _require_matching_spaces(components: list[TransformWithGrids]) -> None:
    for first, second in itertools.pairwise(components):
        if first.target and second.source and not _is_same_space(first.target, second.source):
            raise InputError(
                f"{second.name}: its source grid ({second.source}) does not match the target grid of {first.name} "
                f"({first.target}). List the transforms from the moving space to the fixed space, "
                "with inv: before one to invert, or pass `force=True`."
            )


def _is_same_space(first: Grid, second: Grid) -> bool:
    """Return whether two grids have parallel axes and about the same bounding box. Their spacings may differ."""
    directions = first.directions
    tolerance_mm = _CORNER_TOLERANCE_VOXELS * max(first.spacing.max(), second.spacing.max())
    first, second = first.reorient(directions), second.reorient(directions)
    axis_mask = first.spatial_axis_mask
    is_parallel = np.allclose(
        second.directions[:, axis_mask], first.directions[:, axis_mask], atol=_DIRECTION_TOLERANCE
    )
    return is_parallel and bool(np.abs(second.corners - first.corners).max() < tolerance_mm)
