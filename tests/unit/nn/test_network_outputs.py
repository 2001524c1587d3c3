"""The fields and gradients of whole networks, and the conversion of a field to a transform."""

import copy

import pytest
import torch
from numpy.testing import assert_allclose
from phantoms import make_affine, make_grid
from tensors import make_noise_tensor

from voxwarp import Image, nn
from voxwarp.geometry.resample import resample

parametrize_networks = pytest.mark.parametrize("network_type", [nn.VoxelMorph, nn.Pyramid])


def build_perturbed_network(network_type, ndim):
    """Return a network with noise on all parameters, since its initial field is nearly zero."""
    torch.manual_seed(0)
    network = network_type(ndim)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.003 * torch.randn_like(parameter)
    return network


def make_image_pair(shape, dtype=torch.float32):
    return [make_noise_tensor(1, 1, *shape, seed=seed).to(dtype) for seed in (0, 1)]


@parametrize_networks
@pytest.mark.parametrize("shape", [(33, 34, 35), (17, 40)])
def test_fused_network_matches_pytorch_on_any_size(network_type, shape, monkeypatch):
    monkeypatch.setattr("voxwarp.networks.voxelmorph._MAX_SLAB_VOXELS", 500)
    network = build_perturbed_network(network_type, len(shape))
    with torch.no_grad():
        actual = network(*make_image_pair(shape))
    expected = copy.deepcopy(network).double()(*make_image_pair(shape, torch.float64)).detach()
    assert actual.shape == (1, len(shape), *shape)
    assert_allclose(actual, expected, atol=1e-3 * expected.abs().max().item())


@parametrize_networks
def test_fused_network_gradients_match_pytorch(network_type):
    def compute_gradients(dtype):
        network = build_perturbed_network(network_type, 2).to(dtype)
        field = network(*make_image_pair((17, 40), dtype))
        return torch.autograd.grad(field, list(network.parameters()), make_noise_tensor(*field.shape, seed=2).to(dtype))

    for actual, expected in zip(compute_gradients(torch.float32), compute_gradients(torch.float64), strict=True):
        assert_allclose(actual, expected, atol=2e-3 * expected.abs().max().item())


def test_test_time_augmentation_undoes_each_shift():
    """The stub network returns its two images as the field, so all four shifted predictions must be equal."""
    network = nn.Pyramid(2)
    shapes = []

    def decode_pairs(pairs, shape):
        shapes.append(tuple(shape))
        return torch.cat(next(pairs), 1)

    network.extract_features = lambda images, centre=None: [images]
    network._decode_pairs = decode_pairs
    images = make_image_pair((9, 12))
    field = network.predict_field(*map(network.encode_image, images), augment=True)
    assert sorted(shapes) == [(9, 12), (9, 13), (10, 12), (10, 13)]
    assert_allclose(field, torch.cat(images, 1), atol=1e-6)


def test_voxelmorph_has_the_parameter_count_of_the_papers_network():
    assert sum(parameter.numel() for parameter in nn.VoxelMorph().parameters()) == 300_547


@pytest.mark.parametrize("shape", [(9, 10, 11), (9, 10)])
def test_converted_field_resamples_like_warp(shape):
    fixed_grid = make_grid(shape, [1, 2, -3], (20, 30, 40))
    moving = Image(make_noise_tensor(*shape).numpy(), fixed_grid.apply_affine(make_affine((0, 9, 0), (4, 5, 6), 1.2)))
    shift = (1, 2, 3)[: len(shape)]
    field = torch.tensor(shift).float().view(1, -1, *[1] * len(shape)).expand(1, -1, *shape)
    moved = resample(moving, nn.to_transform(field, fixed_grid, moving.grid), fixed_grid).data
    assert_allclose(moved, nn.Warp()(torch.from_numpy(moving.data)[None, None], field)[0, 0], atol=0.03)
    assert moved[(0,) * len(shape)] == pytest.approx(moving.data[shift], abs=0.03)
