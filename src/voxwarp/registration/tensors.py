"""Registration of PyTorch tensors, for pipelines that keep their images and fields on one device."""

# ruff: noqa: E402
from voxwarp.runtime.extras import require_package

require_package("torch", "register_tensors")

from typing import TYPE_CHECKING, Unpack

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from voxwarp.arguments import to_real_array
from voxwarp.errors import ArgumentError
from voxwarp.geometry.grid import Grid, is_invertible_affine
from voxwarp.io.bundled import AUTO_MODEL
from voxwarp.io.files import PathLike
from voxwarp.kernels.backend import SamplingMap
from voxwarp.kernels.devices import get_backend, translate_gpu_memory_errors
from voxwarp.preprocessing.pyramid import preprocess_array
from voxwarp.registration.config import RegistrationConfig, TensorOptions
from voxwarp.registration.estimate import estimate_transform
from voxwarp.registration.pipeline import get_model_name, open_model
from voxwarp.registration.signatures import expand_options
from voxwarp.runtime.progress import StageTimer

if TYPE_CHECKING:
    from voxwarp.models.model import Model


@expand_options
@translate_gpu_memory_errors('`preset="fast"`')
@torch.no_grad()
def register_tensors(
    fixed: Tensor,
    moving: Tensor,
    *,
    fixed_affine: ArrayLike | None = None,
    moving_affine: ArrayLike | None = None,
    model: "PathLike | Model | None" = AUTO_MODEL,
    **options: Unpack[TensorOptions],
) -> Tensor:
    """Return the displacement field, in voxels, for which `nn.Warp()(moving, field)` matches `fixed`.

    It estimates the same transform as `register`, on the device of the tensors, and computes no scores or verdict.

    Args:
        fixed, moving: (1, 1, *spatial), with two or three spatial axes, on one device. Their shapes may differ.
        fixed_affine: The 4×4 matrix from the spatial indices of `fixed` to RAS mm. By default the identity.
        moving_affine: The same for `moving`. By default `fixed_affine`.

    Returns:
        A float32 tensor of shape (1, n, *spatial) on the grid of `fixed`. It includes the linear stage.
    """
    fixed_grid = _build_grid(fixed, fixed_affine, "fixed")
    moving_grid = _build_grid(moving, fixed_affine if moving_affine is None else moving_affine, "moving")
    if fixed.device != moving.device or fixed.ndim != moving.ndim:
        raise ArgumentError(
            f"moving: is {moving.ndim - 2}-D on {moving.device}, but fixed is {fixed.ndim - 2}-D on {fixed.device}. "
            "Give tensors with the same number of axes, on one device."
        )
    config = RegistrationConfig(model=get_model_name(model), **options)
    backend = get_backend(fixed.device)
    fixed_pyramid = preprocess_array(_to_array_order(fixed), fixed_grid, "fixed", None, backend)
    moving_pyramid = preprocess_array(_to_array_order(moving), moving_grid, "moving", fixed_grid, backend)
    estimate = estimate_transform(fixed_pyramid, moving_pyramid, fixed_grid, config, open_model(model), StageTimer())
    displacement_mm, sampling_map = estimate.transform.get_sampling_map(fixed_grid, moving_grid, backend)
    field = backend.empty((3, *fixed_grid.array_shape))
    displacement_map = SamplingMap(sampling_map.points - np.eye(3, 4), sampling_map.vectors)
    backend.compute_positions(displacement_mm, displacement_map, 0, field)
    ndim = fixed.ndim - 2
    return torch.as_tensor(field).flip(0)[:ndim].permute(0, 3, 2, 1).reshape(1, ndim, *fixed.shape[2:]).contiguous()


def _build_grid(image: Tensor, affine: ArrayLike | None, role: str) -> Grid:
    if not isinstance(image, Tensor) or image.ndim not in (4, 5) or image.shape[:2] != (1, 1) or image.is_complex():
        actual = f"a {image.dtype} tensor of shape {tuple(image.shape)}" if isinstance(image, Tensor) else type(image)
        raise ArgumentError(f"{role}: expected a real tensor of shape (1, 1, X, Y) or (1, 1, X, Y, Z), got {actual}.")
    matrix = np.eye(4) if affine is None else to_real_array(f"{role}_affine", affine)
    if matrix.shape != (4, 4) or not is_invertible_affine(matrix):
        raise ArgumentError(f"{role}_affine: expected an invertible 4×4 matrix whose last row is 0 0 0 1.")
    return Grid.from_shape(tuple(image.shape[2:]), matrix)


def _to_array_order(image: Tensor) -> Tensor:
    """Return a (1, 1, X, Y[, Z]) image as a contiguous (1, Z, Y, X) volume of at least float32 precision."""
    volume = image.detach().as_subclass(Tensor).to(torch.promote_types(image.dtype, torch.float32))
    return torch.atleast_3d(volume[0, 0]).permute(2, 1, 0)[None].contiguous()
