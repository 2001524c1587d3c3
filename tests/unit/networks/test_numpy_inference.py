"""The networks on NumPy arrays, against the same weights in PyTorch's own float64 operations."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import voxwarp
from voxwarp.networks.pyramid import PyramidNetwork
from voxwarp.networks.voxelmorph import VoxelMorphNetwork
from voxwarp.nn.networks import to_module

NETWORKS = {
    "paper, 3-D": (lambda: VoxelMorphNetwork(3), (33, 34, 35)),
    "paper, 2-D": (lambda: VoxelMorphNetwork(2), (17, 40)),
    "pyramid, 3-D": (lambda: PyramidNetwork(3), (21, 30, 27)),
    "pyramid, 2-D": (lambda: PyramidNetwork(2, strides=[[1, 1], [2, 2], [2, 2]]), (17, 40)),
    "thick slices": (lambda: PyramidNetwork(3, strides=[[1, 2, 2], [1, 2, 2], [2, 2, 2]]), (7, 30, 27)),
    "any contrast": (lambda: PyramidNetwork(3, (12, 24), None, 5, (8, 12), (6, 8, 7)), (21, 30, 27)),
}


def fill_random_weights(network, rng):
    shapes = {key: array.shape for key, array in network.get_weights().items()}
    network.set_weights({key: rng.normal(0, np.prod(shape[1:]) ** -0.5 / 2, shape) for key, shape in shapes.items()})


def assert_field_matches_pytorch(network, images, augment=False):
    actual = network.predict_field(*map(network.encode_image, images), augment)
    module = to_module(network).double()
    with torch.no_grad():
        expected = module.predict_field(*(module.encode_image(torch.tensor(x).double()) for x in images), augment)
    assert expected.abs().max() > 0.1
    assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("augment", [False, True])
def test_field_matches_pytorch(name, augment):
    create_network, shape = NETWORKS[name]
    network = create_network()
    rng = np.random.default_rng(0)
    fill_random_weights(network, rng)
    assert_field_matches_pytorch(network, rng.random((2, 1, 1, *shape), np.float32), augment)


def test_field_of_the_brain_model_matches_pytorch():
    model = voxwarp.load_model("brain")
    reference = np.nan_to_num(model.space.reference.data)[:40, :40, :40]
    images = np.stack([reference, np.roll(reference, 2, 0)])[:, None, None]
    assert_field_matches_pytorch(model.network, images)


def test_weights_of_another_shape_are_rejected():
    network = PyramidNetwork(2)
    weights = network.get_weights() | {"levels.0.velocity.bias": np.zeros(5)}
    with pytest.raises(ValueError, match=r"levels\.0\.velocity\.bias"):
        network.set_weights(weights)
