"""`convert`: export of a transform in another tool's convention."""

from voxwarp.arguments import require_choice, require_flags
from voxwarp.errors import InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.fields import compute_affine_vectors
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.geometry.transform_series import require_single_transform
from voxwarp.io.files import PathLike, to_path, write_atomically
from voxwarp.io.images.dispatch import ImageLike, read_grid
from voxwarp.io.outputs import claim_output_file
from voxwarp.io.transforms.writers import Convention, select_transform_writer
from voxwarp.kernels.backend import Backend
from voxwarp.kernels.devices import Device, get_backend, translate_gpu_memory_errors
from voxwarp.operations.flattening import flatten_transform
from voxwarp.operations.transform_spec import TransformSpecs, list_spec_files, resolve_transforms


@translate_gpu_memory_errors()
def convert(
    transforms: TransformSpecs,
    output: PathLike,
    to: Convention = "itk",
    *,
    inverse: bool = False,
    linear_only: bool = False,
    reference: ImageLike | None = None,
    source: ImageLike | None = None,
    force: bool = False,
    device: Device = "auto",
    overwrite: bool = False,
) -> None:
    """Write one transform file with which another tool resamples images as `apply` does with the same arguments.

    Args:
        transforms: Results, transforms or their files, as for `apply`.
        output: The file to write. Its suffix selects a matrix or a displacement field.
        to: The tool whose convention to write.
        inverse: Write the inverse, which resamples from the fixed space to the moving space.
        linear_only: Write only the linear part, without the deformation.
        reference: An image that defines the target grid. By default, the one that the transform stores.
        source: An image that defines the source grid. By default, the one that the transform stores.
        force: Do not check that consecutive transforms are in matching spaces.
        device: The device on which a field is composed or inverted.
        overwrite: Replace `output` if it exists.
    """
    require_choice("to", to, Convention)
    require_flags(linear_only=linear_only)
    output_path = to_path(output, "output")
    backend = get_backend(device)
    select_transform_writer(output_path, to)  # An unsupported suffix is rejected before any work.
    inputs = [reference, source, *list_spec_files(transforms)]
    with claim_output_file(output_path, overwrite, inputs):
        source_grid = None if source is None else read_grid(source, "source")
        target_grid = None if reference is None else read_grid(reference, "reference")
        resolved = resolve_transforms(transforms, inverse, source_grid, target_grid, force)
        source_grid = source_grid or resolved.source
        target_grid = target_grid or resolved.target
        require_single_transform(resolved.transform)
        transform = resolved.transform.linear if linear_only else resolved.transform
        writer = select_transform_writer(output_path, to, isinstance(transform, Affine))
        if not writer.is_field and not isinstance(transform, Affine):
            raise InputError(
                f"{output_path}: a matrix cannot represent a deformation. "
                "Write a .nii.gz field, or pass `linear_only=True`."
            )
        if writer.needs_fixed_grid and target_grid is None:
            raise InputError(
                f"{resolved.name}: stores no target grid, which this format needs. Give an image as `reference`."
            )
        if writer.needs_moving_grid and source_grid is None:
            raise InputError(
                f"{resolved.name}: stores no source grid, which this format needs. Give an image as `source`."
            )
        if writer.is_field:
            assert target_grid is not None
            transform = _sample_field(transform, target_grid, backend)
        with write_atomically(output_path) as temporary_path:
            if writer.field_suffix is None:
                writer.write(transform, source_grid, target_grid, temporary_path)
                return
            field_path = output_path.with_name(output_path.stem + writer.field_suffix)
            writer.write(transform, source_grid, target_grid, temporary_path, field_path=field_path)
            with claim_output_file(field_path, overwrite, inputs):
                convert(transform, field_path, overwrite=overwrite)


def _sample_field(transform: Transform, grid: Grid, backend: Backend) -> Dense:
    """Return `transform` as a field with the header of `grid`, and without the quantisation of `Affine.on`."""
    flattened = flatten_transform(transform, grid, backend, is_exported=True)
    if isinstance(flattened, Affine):
        return Dense(grid, compute_affine_vectors(flattened.matrix, grid), flattened)
    return Dense(grid, flattened.vectors, flattened.linear)
