"""`register_tensors`, on the GPU if there is one."""

import numpy as np
import pytest
import torch
from phantoms import (
    apply_matrix,
    compute_mean_error_mm,
    make_affine,
    make_grid,
    make_head_phantom,
    make_smooth_deformation,
)

import voxwarp
from voxwarp import InputError, nn, register_tensors

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def to_tensor(image):
    return torch.tensor(np.array(image.data), device=DEVICE)[None, None]


@pytest.mark.parametrize("transform", ["rigid", "deformable"])
def test_field_equals_the_transform_of_register_on_different_grids(pair, transform):
    fixed, moving = voxwarp.read_image(pair.fixed), voxwarp.read_image(pair.moving)
    expected = voxwarp.register(fixed, moving, transform=transform, device="cpu").transform
    affines = {"fixed_affine": fixed.affine, "moving_affine": moving.affine}
    field = register_tensors(to_tensor(fixed), to_tensor(moving), transform=transform, **affines)
    assert field.device.type == DEVICE
    assert compute_mean_error_mm(nn.to_transform(field, fixed.grid, moving.grid), expected, fixed) < 0.1


def test_warp_by_the_field_aligns_slices_with_missing_pixels():
    grid = make_grid((56, 64), 2.2)
    fixed = to_tensor(
        make_head_phantom(
            grid,
            lambda points: apply_matrix(make_affine((0, 0, 10), (4, 0, 0)), make_smooth_deformation(flat=True)(points)),
        )[0]
    )
    moving = to_tensor(make_head_phantom(grid)[0])
    incomplete = fixed.clone()
    incomplete[..., :3] = torch.nan
    moved = nn.Warp()(moving, register_tensors(incomplete, moving))
    assert nn.MSE()(fixed, moved) < 0.1 * nn.MSE()(fixed, moving)


@pytest.mark.parametrize(
    ("moving", "options", "message"),
    [
        (torch.rand(2, 1, 8, 8), {}, r"moving: expected a real tensor of shape \(1, 1, X, Y\)"),
        (np.ones((1, 1, 8, 8)), {}, "moving: expected a real tensor"),
        (torch.rand(1, 1, 8, 8, 8), {}, "same number of axes"),
        (torch.rand(1, 1, 8, 8), {"moving_affine": np.zeros((4, 4))}, "moving_affine: expected an invertible"),
        (torch.ones(1, 1, 8, 8), {}, "moving: every voxel has the same value"),
    ],
)
def test_invalid_input_is_rejected(moving, options, message):
    with pytest.raises(InputError, match=message):
        register_tensors(torch.arange(64.0).view(1, 1, 8, 8), moving, **options)
