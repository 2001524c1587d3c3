"""Conversion between the tensors of a network and the volumes and transforms of the other packages."""

from collections.abc import Iterable

import torch
from torch import Tensor

from voxwarp.errors import ArgumentError
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.transform import Dense
from voxwarp.kernels.backend import DeviceArray
from voxwarp.networks.conversion import to_affine_and_field


def to_batch(volumes: Iterable[DeviceArray]) -> Tensor:
    """Return (C, Z, Y, X) volumes as one (B, C, *spatial) tensor, which lacks the Z axis if they are 2-D."""
    return torch.stack(list(map(torch.as_tensor, volumes))).squeeze(2)


def to_transform(field: Tensor, fixed: Grid, moving: Grid | None = None) -> Dense:
    """Return the transform that a displacement field in voxels represents.

    Args:
        field: (1, n, *spatial) or (n, *spatial), with the axes of the images' `data`.
        fixed: The grid of the fixed image.
        moving: The grid of the moving image. By default `fixed`.
    """
    if not (isinstance(field, Tensor) and isinstance(fixed, Grid) and isinstance(moving, Grid | None)):
        types = ", ".join(type(argument).__name__ for argument in (field, fixed, moving))
        raise ArgumentError(f"to_transform: expected a tensor and one or two grids, got {types}. Pass image.grid.")
    shape = fixed.shape[:2] if fixed.shape[2] == 1 and field.shape[-3:-2] == (2,) else fixed.shape
    expected_shape = (1, len(shape), *shape)
    if field.shape not in (expected_shape, expected_shape[1:]):
        raise ArgumentError(f"field: expected shape {expected_shape} for {fixed}, got {tuple(field.shape)}.")
    in_array_order = field.detach().float().reshape(expected_shape).flip(1).permute(0, 1, *range(len(shape) + 1, 1, -1))
    return to_affine_and_field(in_array_order, fixed, moving or fixed).on(fixed)
