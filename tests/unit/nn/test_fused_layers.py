"""Fused layers and losses against the reference implementations, which float64 selects, and against PyTorch."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from phantoms import make_grid, make_head_phantom, make_smooth_deformation
from tensors import has_fused_backward, make_noise_tensor
from torch.nn import functional as F

from voxwarp import nn
from voxwarp.nn import functional

parametrize_shapes = pytest.mark.parametrize("shape", [(6, 9, 19), (11, 21)])


def assert_matches_reference(function, *inputs, oracle=None):
    """Assert that the fused value and gradients of `function` equal those of `oracle`, or its own, in float64."""
    results = []
    for dtype, implementation in ((torch.float32, function), (torch.float64, oracle or function)):
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = implementation(*leaves)
        assert has_fused_backward(output) == (dtype == torch.float32)
        output_gradient = make_noise_tensor(output.numel(), seed=9).view(output.shape).to(dtype)
        results.append([output, *torch.autograd.grad(output, leaves, output_gradient)])
    for actual, expected in zip(*results, strict=True):
        assert_allclose(actual.detach(), expected.detach(), atol=1e-4 * expected.abs().max().item())


def warp_with_grid_sample(source, field, padding_mode):
    sizes = field.new_tensor(field.shape[2:])
    voxels = torch.stack(torch.meshgrid(*map(torch.arange, field.shape[2:]), indexing="ij"), -1) + field.movedim(1, -1)
    return F.grid_sample(source, (2 * voxels / (sizes - 1) - 1).flip(-1), padding_mode=padding_mode, align_corners=True)


def make_field(shape, seed=0):
    return make_noise_tensor(2, len(shape), *shape, seed=seed)


@parametrize_shapes
@pytest.mark.parametrize(("border", "padding_mode"), [("zeros", "zeros"), ("edge", "border")])
def test_warp_matches_reference_and_grid_sample(shape, border, padding_mode):
    inputs = (make_noise_tensor(2, 3, *shape), 2 * make_field(shape, seed=1))
    for oracle in (None, partial(warp_with_grid_sample, padding_mode=padding_mode)):
        assert_matches_reference(nn.Warp(border), *inputs, oracle=oracle)


@parametrize_shapes
def test_integration_matches_reference(shape):
    assert_matches_reference(nn.Integrate(3), make_field(shape))


@parametrize_shapes
def test_central_difference_matches_reference(shape):
    for axis in range(len(shape)):
        assert_matches_reference(partial(functional.central_difference, axis=axis), make_field(shape))


@parametrize_shapes
def test_field_resizing_matches_reference(shape):
    target_shape = tuple(2 * size - 1 for size in shape)
    assert_matches_reference(partial(functional.resize_field, shape=target_shape), make_field(shape))


@parametrize_shapes
def test_anisotropic_diffusion_matches_reference(shape):
    assert_matches_reference(nn.Diffusion((3, 1, 1)[-len(shape) :]), make_field(shape))


@parametrize_shapes
def test_diffusion_is_the_mean_squared_forward_difference(shape):
    field = make_field(shape)
    expected = np.mean([field.diff(dim=axis).square().mean() for axis in range(2, field.ndim)])
    assert_allclose(nn.Diffusion()(field), expected, rtol=1e-5)


@parametrize_shapes
@pytest.mark.parametrize("loss", [nn.MSE(), nn.LocalCC(), nn.LocalCC(3)])
@pytest.mark.parametrize("has_mask", [False, True])
def test_similarity_gradients_of_both_images_match_reference(shape, loss, has_mask):
    images = [make_noise_tensor(2, 2, *shape, seed=seed) for seed in (0, 1)]
    mask = make_noise_tensor(2, 1, *shape, seed=2).abs() if has_mask else None
    assert_matches_reference(partial(loss, mask=mask), *images)


def test_lncc_matches_the_papers_equation_with_zero_padding():
    fixed = make_noise_tensor(1, 1, 12, 13, 14).double()
    moved = fixed + make_noise_tensor(*fixed.shape, seed=1)

    def sum_windows(image):
        return F.conv3d(image, image.new_ones(1, 1, 9, 9, 9), padding=4)

    def sum_centred_products(first, second):
        return sum_windows(first * second) - sum_windows(first) * sum_windows(second) / 9**3

    denominator = sum_centred_products(fixed, fixed) * sum_centred_products(moved, moved) + 1e-5
    expected = -(sum_centred_products(fixed, moved) ** 2 / denominator).mean()
    assert_allclose(nn.LocalCC()(fixed.float(), moved.float()), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_lncc_is_finite_in_constant_windows(dtype):
    image = F.pad(torch.full((1, 1, 20, 20), 0.7), (5, 5, 5, 5)).to(dtype).requires_grad_()
    loss = nn.LocalCC()(image, nn.Warp()(image, torch.full((1, 2, 30, 30), 0.3, dtype=dtype)))
    assert -1 <= loss <= 0
    assert torch.autograd.grad(loss, image)[0].isfinite().all()


@parametrize_shapes
@pytest.mark.parametrize("values", [[0, 1, 2, 5], [0, -3, 2035, 2**40]])
@pytest.mark.parametrize("has_mask", [False, True])
def test_label_dice_matches_reference_and_soft_dice_of_one_hot_channels(shape, values, has_mask):
    fixed, moving = (
        torch.tensor(values)[(make_noise_tensor(2, 1, *shape, seed=seed).abs() * 2).long().clamp(max=3)]
        for seed in (1, 2)
    )
    mask = make_noise_tensor(2, 1, *shape, seed=3) > -0.5 if has_mask else None

    def encode_one_hot(labels):
        return torch.cat([labels == value for value in values[1:]], 1).double()

    def compute_soft_dice(field):
        return nn.SoftDice()(encode_one_hot(fixed), warp_with_grid_sample(encode_one_hot(moving), field, "zeros"), mask)

    for oracle in (None, compute_soft_dice):
        assert_matches_reference(partial(nn.LabelDice(), fixed, moving, mask=mask), make_field(shape), oracle=oracle)


def test_label_dice_excludes_a_structure_that_one_map_lacks():
    labels = torch.zeros(1, 1, 8, 8)
    labels[..., :3] = 1
    labels[..., 5:] = 2
    partial_labels = labels * (labels == 1)
    field = torch.zeros(1, 2, 8, 8)
    assert nn.LabelDice()(labels, partial_labels, field) == -1
    assert nn.LabelDice()(partial_labels, labels, field) == -1
    assert nn.LabelDice()(labels, labels * 0, field) == 0


def test_label_dice_weights_structures_by_a_power_of_their_volume():
    torch.manual_seed(0)
    fixed = (torch.rand(1, 1, 12, 14).square() * 4).floor()
    moving = torch.randint(4, (1, 1, 12, 14))
    field = torch.randn(1, 2, 12, 14)
    losses = [nn.SoftDice()(fixed == label, nn.Warp()((moving == label).float(), field)) for label in (1, 2, 3)]
    expected = np.average(losses, weights=[(fixed == label).sum().sqrt() for label in (1, 2, 3)])
    assert_allclose(functional.label_dice(fixed, moving, field, volume_exponent=0.5), expected, 1e-5)


@pytest.mark.parametrize("shape", [(4, 38, 18), (10, 14, 30), (6, 34)])
@pytest.mark.parametrize(
    ("in_channels", "out_channels", "size", "coarse_channels"),
    [(5, 7, 3, 0), (33, 3, 3, 0), (4, 9, 1, 0), (2, 6, 3, 5)],
)
def test_fused_convolution_matches_pytorch(shape, in_channels, out_channels, size, coarse_channels):
    layer = nn.Conv(len(shape), in_channels + coarse_channels, out_channels, size=size)
    inputs = [make_noise_tensor(2, in_channels, *shape)]
    if coarse_channels:
        inputs.append(make_noise_tensor(2, coarse_channels, *(length // 2 for length in shape)))

    def apply_layer(weight, bias, *feature_maps):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, feature_maps)

    weight = make_noise_tensor(*layer.weight.shape, seed=3)
    assert_matches_reference(apply_layer, weight, make_noise_tensor(out_channels), *inputs)


def test_optimize_pair_reduces_the_intensity_error():
    grid = make_grid((60, 70), 2)
    fixed, moving = (
        torch.from_numpy(make_head_phantom(grid, make_smooth_deformation(size, flat=True))[0].data)[None, None]
        for size in (3, 0)
    )
    field = nn.optimize_pair(fixed, moving, steps=150)
    assert nn.MSE()(fixed, nn.Warp()(moving, field)) < 0.1 * nn.MSE()(fixed, moving)
