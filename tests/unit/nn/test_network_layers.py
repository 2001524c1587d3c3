"""The layouts that the networks use on a GPU, against PyTorch's own operations, and the layers' shape checks."""

import pytest
import torch
from fake_device import FakeDevice, FakeDeviceTensor
from torch.nn import functional as F
from torch.testing import assert_close

from voxwarp import nn
from voxwarp.networks.blocks import depth_to_space, space_to_depth
from voxwarp.nn.convolution import upsample_nearest


def test_space_to_depth_matches_pixel_unshuffle():
    x = torch.arange(2 * 3 * 4 * 6.0).view(2, 3, 4, 6)
    assert_close(space_to_depth(x, (2, 2)), F.pixel_unshuffle(x, 2))


@pytest.mark.parametrize("stride", [(2, 2, 2), (1, 2, 2)])
def test_depth_to_space_inverts_space_to_depth(stride):
    x = torch.arange(2 * 3 * 4 * 6 * 8.0).view(2, 3, 4, 6, 8)
    assert_close(depth_to_space(space_to_depth(x, stride), stride), x)


@pytest.mark.parametrize("shape", [(6, 10), (4, 6, 8)])
def test_block_convolution_matches_convolution_in_value_and_gradient(shape):
    torch.manual_seed(0)
    stride = (2,) * len(shape)
    layer = nn.Conv(len(shape), 5, 3).double()
    torch.nn.init.normal_(layer.bias)
    x = torch.randn(2, 2, *shape, dtype=torch.float64, requires_grad=True)
    coarse = torch.randn(2, 3, *(size // 2 for size in shape), dtype=torch.float64, requires_grad=True)
    convolve = F.conv2d if len(shape) == 2 else F.conv3d
    joined = torch.cat([F.interpolate(coarse, scale_factor=2), x], 1)
    expected = F.leaky_relu(convolve(joined, layer.weight, layer.bias, padding=1), 0.2)
    actual = depth_to_space(layer.convolve_blocks(space_to_depth(x, stride), coarse), stride)
    assert_close(actual, expected)
    inputs, output_gradient = [x, coarse, *layer.parameters()], torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(output, inputs, output_gradient) for output in (actual, expected)))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("shape", [(1, 1, 8, 8), (1, 3, 8, 8), (1, 2, 4, 8, 8), (1, 2, 0, 8)])
def test_conv_rejects_input_of_wrong_shape(shape, stride):
    with pytest.raises(ValueError, match=r"shape \(B, 2, \*spatial\)"):
        nn.Conv(2, 2, 16, stride=stride)(torch.zeros(shape))


@pytest.mark.parametrize("coarse_shape", [(1, 1, 3, 4), (2, 1, 4, 4), (1, 2, 4, 4)])
def test_conv_rejects_coarse_input_of_wrong_shape(coarse_shape):
    with pytest.raises(ValueError, match="shape"):
        nn.Conv(2, 3, 4)(torch.zeros(1, 2, 8, 8), torch.zeros(coarse_shape))


@pytest.mark.parametrize("options", [{"size": 5}, {"stride": 3}, {"size": 1, "stride": 2}])
def test_conv_rejects_unsupported_kernel(options):
    with pytest.raises(ValueError, match="size, stride"):
        nn.Conv(2, 2, 4, **options)


@pytest.mark.parametrize("network_type", [nn.Pyramid, nn.VoxelMorph])
@pytest.mark.parametrize(
    "shapes", [[(1, 2, 16, 16)] * 2, [(1, 1, 16, 16), (3, 1, 16, 16)], [(1, 1, 16, 16, 16)] * 2, [(16, 16)] * 2]
)
def test_network_rejects_images_of_wrong_shape(network_type, shapes):
    with pytest.raises(ValueError, match=r"shape \(B, 1, \*spatial\)"):
        network_type(2)(*map(torch.zeros, shapes))


def test_upsampling_without_interpolate_matches_interpolate():
    coarse = torch.arange(2 * 3 * 2 * 4 * 3.0).view(2, 3, 2, 4, 3)
    with FakeDevice():
        actual = upsample_nearest(FakeDeviceTensor(coarse), (2, 8, 6)).cpu()
    assert_close(actual, F.interpolate(coarse, (2, 8, 6)))
