"""The 4-D outputs of `apply` and `jacobian`, which are computed and written one volume at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from voxwarp.errors import InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import compose_transforms
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import Image
from voxwarp.geometry.partial_field import exclude_unmatched_voxels
from voxwarp.geometry.transform_series import iterate_volume_transforms, split_shared_steps
from voxwarp.io.files import write_atomically
from voxwarp.io.images.series import Series
from voxwarp.io.images.stored import VolumeLayout
from voxwarp.kernels.backend import Backend
from voxwarp.operations.flattening import flatten_transform


def prepare_volume_transforms(
    transform: Transform, grid: Grid, volume_count: int, backend: Backend
) -> Iterator[Transform]:
    """Return an iterator over the transform of each volume, for resampling onto `grid`.

    The steps that all volumes share are flattened once. After them, a matrix for each volume costs nothing.
    """
    shared, remaining_steps = split_shared_steps(transform)
    volume_transforms = iterate_volume_transforms(remaining_steps, volume_count)
    flattened = exclude_unmatched_voxels(flatten_transform(shared, grid, backend, is_exported=False), shared, backend)
    return (compose_transforms(flattened, volume_transform) for volume_transform in volume_transforms)


def repeat_image(image: Image, volume_count: int) -> Series:
    """Return the series in which every volume is `image`."""
    return Series(
        name=image.name,
        grid=image.grid,
        read_arrays=lambda indices: (image.data for _ in indices),
        layout=VolumeLayout(shape=(volume_count,)),
        header_info=image.header_info,
    )


def output_series(series: Series, volumes: Iterator[Image], output_path: Path | None) -> Any:
    """Stream `volumes` to `output_path` in the layout of `series`, or return them as a nibabel image if it is None."""
    if output_path is None and series.components == "lps_tensor":
        raise InputError(f"{series.name}: holds tensors in LPS, which NIfTI cannot declare. Give a NRRD `output`.")
    if output_path is None:
        return series.to_nibabel(volumes)
    with write_atomically(output_path) as temporary_path:
        series.write_volumes(volumes, temporary_path)
    return None
