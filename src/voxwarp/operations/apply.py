"""`apply`: resampling of images and series, and transformation of points and surfaces."""

import logging
import operator
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from voxwarp.arguments import require_choice, require_flags, to_positive_float
from voxwarp.errors import InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import (
    compose_transforms,
    compute_inverse_consistency_error,
    invert,
    list_steps,
    trace_points,
)
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.image import Image, locate_raster
from voxwarp.geometry.reorientation import VectorFrame
from voxwarp.geometry.resample import InterpolationChoice
from voxwarp.geometry.resampling_plan import ResamplingPlan, plan_resampling, require_resampling_options
from voxwarp.geometry.transform import Affine
from voxwarp.geometry.transform_series import TransformSeries, list_series, require_single_transform
from voxwarp.io import points as point_files
from voxwarp.io.files import PathLike, require_existing_path, write_atomically
from voxwarp.io.images.conversion import SeriesSelector
from voxwarp.io.images.dispatch import ImageLike, is_path, read_grid, require_writable_format, write_image
from voxwarp.io.images.series import Series, open_series_or_image
from voxwarp.io.limits import require_within_limit
from voxwarp.io.outputs import claim_output_file
from voxwarp.io.transforms.itk import is_planar
from voxwarp.io.transforms.with_grids import TransformWithGrids
from voxwarp.kernels.backend import Backend, FloatArray
from voxwarp.kernels.devices import Device, get_backend, translate_gpu_memory_errors
from voxwarp.operations.components import ComponentImage, read_components, resolve_vector_options
from voxwarp.operations.series_output import output_series, prepare_volume_transforms, repeat_image
from voxwarp.operations.transform_spec import TransformSpecs, list_spec_files, resolve_transforms
from voxwarp.runtime.threads import map_in_threads

_MAX_AXIS_LENGTH = 2**40  # Far above the voxel limit, but a tiny spacing cannot overflow the integer shape.
_PLANAR_TOLERANCE = 1e-5

logger = logging.getLogger(__name__)


@translate_gpu_memory_errors()
def apply(
    data: ImageLike,
    transforms: TransformSpecs,
    output: PathLike | None = None,
    *,
    inverse: bool = False,
    reference: ImageLike | None = None,
    source: ImageLike | None = None,
    spacing: float | Literal["native"] | None = None,
    interpolation: InterpolationChoice = "auto",
    fill: float | None = None,
    vectors: bool | None = None,
    vector_frame: VectorFrame | None = None,
    series: SeriesSelector = None,
    coordinates: point_files.CoordinateSystem | None = None,
    force: bool = False,
    device: Device = "auto",
    overwrite: bool = False,
) -> Any:
    """Transform `data` from the moving space to the fixed space. An image is resampled once, through all `transforms`.

    Args:
        data: An image, a label map, a 4-D series, an image of colours, vectors or tensors, or a file of points or of
            a surface.
        transforms: Results, transforms or their files, in the order in which they apply to an image, from the moving
            space to the fixed space. One may hold a transform for each volume of a series, as a motion correction
            does. The prefix `inv:` inverts a file, and one such as `fsl:` names a convention that it does not state.
        output: The file to write. The volumes of a series are streamed to it.
        inverse: Transform from the fixed space to the moving space instead.
        reference: An image that defines the output grid. By default, the target grid that the transform stores.
        source: An image in the input space, for FSL's transforms and for voxel indices.
        spacing: The output's voxel size in mm, or `native` for the input's. By default, that of the output grid.
        interpolation: `auto` selects `label` for a label map and `linear` for intensities.
        fill: The value of output voxels that map outside the input. By default, the input's background.
        vectors: Whether the volumes are vectors or tensors, which are rotated with the tissue. By default they are if
            the header declares it, or if three volumes have unit norm.
        vector_frame: The axes of those components, which implies `vectors`. By default, the format's convention.
        series: The series to read from a DICOM directory that holds several: its number, description or UID.
        coordinates: The coordinate system of a table's x, y and z columns. By default LPS, as in ANTs.
        force: Do not check that the input and the transforms are in matching spaces.
        device: The device on which images are resampled, as for `register`. Points are transformed on the CPU.
        overwrite: Replace `output` if it exists.

    Returns:
        An `Image`, or (n, 3) points in RAS mm. For several volumes, a nibabel image, or None if `output` is given.
    """
    require_flags(overwrite=overwrite)
    vectors = resolve_vector_options(vectors, vector_frame)
    if coordinates is not None:
        require_choice("coordinates", coordinates, point_files.CoordinateSystem)
    if spacing is not None and not (isinstance(spacing, str) and spacing == "native"):
        spacing = to_positive_float("`spacing`", spacing, "the voxel size in mm, or native")
    require_resampling_options(interpolation, fill)
    backend = get_backend(device)
    with ExitStack() as stack:
        output_path = None
        if output is not None:
            inputs = [data, reference, source, *list_spec_files(transforms)]
            output_path = stack.enter_context(claim_output_file(output, overwrite, inputs))
        source_grid = None if source is None else read_grid(source, "source", series=series)
        reference_grid = None if reference is None else read_grid(reference, "reference", series=series)
        if is_path(data) and str(data).lower().endswith(point_files.SUFFIXES):
            resolved = resolve_transforms(transforms, inverse, source_grid, reference_grid, force)
            return _transform_point_file(require_existing_path(data), resolved, source_grid, output_path, coordinates)

        if output_path:
            require_writable_format(output_path)
        moving = open_series_or_image(data, series=series)
        is_series = isinstance(moving, Series) and moving.components == "volumes"
        resolve = partial(resolve_transforms, transforms, inverse, source_grid or moving.grid, reference_grid, force)
        tasks: list[Callable[[], Any]] = [  # They run concurrently, since decompressing a field uses only one core.
            partial(resolve, is_for_series=is_series),
            partial(inspect_input, moving, interpolation, fill, vectors, vector_frame),
        ]
        resolved, resampling = map_in_threads(operator.call, tasks)
        moving = locate_raster(moving, resolved.source)  # type: ignore[type-var]
        if not force:
            _require_source_space(moving, resolved, inverse)
        grid = _select_output_grid(reference_grid or resolved.target, spacing, moving.grid, resolved)
        transform = _add_slice_offset(resolved.transform, grid, moving.grid)
        if isinstance(resampling, ComponentImage):
            assert isinstance(moving, Series)
            require_single_transform(transform)
            components = replace(resampling, grid=moving.grid)
            volumes = components.resample_volumes(transform, grid, interpolation, fill, backend)
            return output_series(moving, iter(volumes[: moving.volume_count]), output_path)
        _log_automatic_choices(resampling, interpolation, fill)
        return _resample_scalars(moving, transform, grid, resampling, backend, output_path)


def apply_to_points(
    points: ArrayLike, transforms: TransformSpecs, *, inverse: bool = False, force: bool = False
) -> FloatArray:
    """Transform (..., 3) `points` in RAS mm from the moving space to the fixed space.

    `transforms`, `inverse` and `force` have the same meaning as for `apply`.
    """
    return invert(resolve_transforms(transforms, inverse, force=force).transform)(points)


def inspect_input(
    moving: Image | Series,
    interpolation: InterpolationChoice,
    fill: float | None,
    vectors: bool | None,
    vector_frame: VectorFrame | None,
) -> ResamplingPlan | ComponentImage:
    """Return the components of an image of colours, vectors or tensors, and otherwise the plan for its volumes."""
    if isinstance(moving, Series):
        components = read_components(moving, vectors, vector_frame)
        return components or plan_resampling(moving.read_volumes(), interpolation, fill)
    if vectors:
        raise InputError(f"{moving.name}: has one volume, but `vectors` needs one for each component. Omit it.")
    return plan_resampling([moving], interpolation, fill)


def _resample_scalars(
    moving: Image | Series,
    transform: Transform,
    grid: Grid,
    resampling: ResamplingPlan,
    backend: Backend,
    output_path: Path | None,
) -> Any:
    """Resample an image or a series. Through an inverted series of transforms, an image is mapped to every volume."""
    if isinstance(moving, Image) and (transform_series := list_series(transform)):
        if not transform_series[0].is_inverted:
            raise transform_series[0].build_usage_error()
        moving = repeat_image(moving, len(transform_series[0].transforms))
    resample_volume = partial(resampling.apply, grid=grid, backend=backend)
    if isinstance(moving, Series):
        volume_transforms = prepare_volume_transforms(transform, grid, moving.volume_count, backend)
        return output_series(moving, map(resample_volume, moving.read_volumes(), volume_transforms), output_path)
    moved = resample_volume(moving, next(prepare_volume_transforms(transform, grid, 1, backend)))
    if output_path:
        write_image(moved, output_path, overwrite=True)  # The caller has claimed it.
    return moved


def _log_automatic_choices(resampling: ResamplingPlan, interpolation: InterpolationChoice, fill: float | None) -> None:
    if interpolation == "auto":
        logger.info(
            "The input contains %s, so the interpolation is %s. Set `interpolation` to override it.",
            "a label map" if resampling.is_label_map else "intensities",
            resampling.interpolation,
        )
    if fill is None and resampling.fill:
        logger.info("The fill value is the input's background, %g. Set `fill` to override it.", resampling.fill)


def _require_source_space(image: Image | Series, resolved: TransformWithGrids, inverse: bool) -> None:
    """Raise `InputError` if `image` is on the transform's target grid, or does not overlap its source grid."""
    if resolved.source is None or resolved.source.matches(image.grid):
        return
    if resolved.target and resolved.target.matches(image.grid):
        raise InputError(
            f"{image.name}: is on the transform's target grid, not on its source grid. "
            f"{'Omit' if inverse else 'Add'} `inverse=True` to reverse the direction, or pass `force=True`."
        )
    if not resolved.source.overlaps(image.grid):
        raise InputError(
            f"{image.name}: does not overlap the transform's source grid. "
            "Check the direction (`inverse`), or pass `force=True`."
        )


def _add_slice_offset(transform: Transform, output_grid: Grid, input_grid: Grid) -> Transform:
    """Return `transform`, followed by the shift between two axial slices if it is 2-D, and so leaves z unchanged."""
    linear = transform.linear
    keeps_z = np.allclose(linear.matrix[2], (0, 0, 1, 0), 0, _PLANAR_TOLERANCE)
    offset_mm = input_grid.centre[2] - output_grid.centre[2]
    are_axial_slices = is_planar(output_grid, linear) and is_planar(input_grid, linear)
    if not (keeps_z and are_axial_slices) or abs(offset_mm) < input_grid.spacing[2] * _PLANAR_TOLERANCE:
        return transform
    return compose_transforms(transform, Affine(build_affine(np.eye(3), (0, 0, offset_mm))))


def _select_output_grid(
    target_grid: Grid | None, spacing: float | str | None, input_grid: Grid, resolved: TransformWithGrids
) -> Grid:
    """Return `target_grid`, with another voxel size if `spacing` is given."""
    if target_grid is None and isinstance(list_steps(resolved.transform)[0], TransformSeries):
        target_grid = input_grid  # The reference of a motion correction is usually on the grid of the series.
    if target_grid is None:
        raise InputError(f"{resolved.name}: stores no target grid. Give an image in the output space as `reference`.")
    if spacing is None:
        return target_grid
    spacing_mm: Any = spacing
    if spacing == "native":  # Each output axis gets the voxel size of the input axis that it maps nearest to.
        mapped_directions = resolved.transform.linear.matrix[:3, :3] @ target_grid.directions
        nearest_axes = np.abs(np.linalg.solve(input_grid.directions, mapped_directions)).argmax(0)
        spacing_mm = input_grid.spacing[nearest_axes]
    axis_lengths = np.minimum(target_grid.extent / spacing_mm, _MAX_AXIS_LENGTH)
    require_within_limit(tuple(np.where(target_grid.spatial_axis_mask, axis_lengths, 1).astype(int)), "`spacing`")
    return target_grid.with_spacing(spacing_mm)


def _transform_point_file(
    path: Path,
    resolved: TransformWithGrids,
    source_grid: Grid | None,
    output_path: Path | None,
    coordinates: point_files.CoordinateSystem | None,
) -> FloatArray:
    """Return the transformed points of the file at `path`, and write them to `output_path` in the same format."""
    if output_path and output_path.suffix.lower() != path.suffix.lower():
        raise InputError(f"{output_path}: points are written in the input's format. Use the suffix {path.suffix}.")
    require_single_transform(resolved.transform)
    point_file = point_files.read_points(path, coordinates, source_grid or resolved.source)
    point_transform = invert(resolved.transform)  # `resolved` maps points from the target space to the source space.
    if not point_file.has_z:
        point_files.require_planar_transform(path, point_transform, (resolved.source, resolved.target))
    moved, outside_mask = trace_points(point_transform, point_file.points)
    logger.info("%d points, read as %s.", len(moved), point_file.description)
    if outside_mask.any():
        logger.info("%d of them are outside the field, and got only the linear transform.", outside_mask.sum())
    if logger.isEnabledFor(logging.INFO) and not isinstance(point_transform, Affine):
        errors_mm = compute_inverse_consistency_error(resolved.transform, point_file.points, moved, outside_mask)
        if len(errors_mm):
            logger.info("Inverse-consistency error: at most %.2g mm.", errors_mm.max())
    if output_path:
        with write_atomically(output_path) as temporary_path:
            point_file.write(moved, temporary_path)
    return moved
