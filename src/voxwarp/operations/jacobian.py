"""`jacobian`: the local volume change of a transform."""

from contextlib import nullcontext
from itertools import chain
from typing import Any

import numpy as np

from voxwarp.arguments import require_flags
from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import list_steps
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import Image
from voxwarp.geometry.transform import Affine
from voxwarp.geometry.transform_series import iterate_volume_transforms, list_series
from voxwarp.io.files import PathLike, to_path
from voxwarp.io.images.dispatch import ImageLike, read_grid, require_writable_format, write_image
from voxwarp.io.outputs import claim_output_file
from voxwarp.kernels.backend import Backend
from voxwarp.kernels.devices import Device, get_backend, translate_gpu_memory_errors
from voxwarp.operations.series_output import output_series, repeat_image
from voxwarp.operations.transform_spec import TransformSpecs, list_spec_files, require_fixed_grid, resolve_transforms


@translate_gpu_memory_errors()
def jacobian(
    transforms: TransformSpecs,
    output: PathLike | None = None,
    *,
    log: bool = False,
    nonlinear_only: bool = False,
    reference: ImageLike | None = None,
    device: Device = "auto",
    overwrite: bool = False,
) -> Any:
    """Return the Jacobian determinant in physical space, on the fixed grid. Above 1, the moving anatomy is larger.

    Args:
        transforms: Results, transforms or their files, as for `apply`.
        output: The file to write. The volumes of a series are streamed to it.
        log: Return the natural logarithm, which is NaN where the transform folds.
        nonlinear_only: Divide by the determinant of the linear part.
        reference: An image that defines the fixed grid. By default, the one that the transform stores.
        device: The device on which the determinant is computed.
        overwrite: Replace `output` if it exists.

    Returns:
        An `Image`. For a transform per volume, a 4-D nibabel image, or None if `output` is given.
    """
    require_flags(log=log, nonlinear_only=nonlinear_only, overwrite=overwrite)
    output_path = None if output is None else to_path(output, "output")
    if output_path:
        require_writable_format(output_path)
    inputs = [reference, *list_spec_files(transforms)]
    with claim_output_file(output_path, overwrite, inputs) if output_path else nullcontext():
        reference_grid = None if reference is None else read_grid(reference, "reference")
        resolved = resolve_transforms(transforms, target=reference_grid, is_for_series=True)
        grid = require_fixed_grid(reference_grid or resolved.target, resolved.name)
        backend = get_backend(device)
        transform_series = list_series(resolved.transform)
        volume_count = len(transform_series[0].transforms) if transform_series else 1
        volumes = (
            _compute_determinants(transform, grid, log, nonlinear_only, backend)
            for transform in iterate_volume_transforms(list_steps(resolved.transform), volume_count)
        )
        first_volume = next(volumes)
        if transform_series:
            return output_series(repeat_image(first_volume, volume_count), chain([first_volume], volumes), output_path)
        if output_path:
            write_image(first_volume, output_path, overwrite)
        return first_volume


def _compute_determinants(transform: Transform, grid: Grid, log: bool, nonlinear_only: bool, backend: Backend) -> Image:
    linear_scale = 1.0 if nonlinear_only else _compute_volume_scale(transform.linear, grid)
    if isinstance(transform, Affine):
        values = np.full((1, *grid.array_shape), linear_scale, np.float32)
    else:
        determinants = backend.empty((2, *grid.array_shape))
        backend.compute_jacobian_determinants(
            transform.on(grid, backend).to_affine_and_field(backend).field, determinants
        )
        values = backend.to_host(determinants[:1]) * linear_scale
    if log:
        values = np.log(np.where(values > 0, values, np.float32(np.nan)))
    return Image.from_array(values, grid, "Jacobian")


def _compute_volume_scale(linear: Affine, grid: Grid) -> float:
    """Return the factor by which `linear` scales volumes or, on a 2-D `grid`, areas in the grid's plane."""
    matrix = linear.matrix[:3, :3]
    if grid.ndim == 3:
        return float(np.linalg.det(matrix))
    plane_basis = np.linalg.qr(grid.directions[:, grid.spatial_axis_mask]).Q
    return float(np.linalg.svd(matrix @ plane_basis).S.prod())
