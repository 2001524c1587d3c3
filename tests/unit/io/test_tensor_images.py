"""Tensors as images. The fakes of MONAI's and TorchIO's classes have the attributes of the real ones."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import make_grid

from voxwarp import InputError, read_image

AFFINE = make_grid((5, 6, 7), [0.8, -0.8, 6], (10, 20, 30), (4, 5, 6)).affine
DATA = np.arange(210, dtype=np.float32).reshape(5, 6, 7)


class MetaTensor(torch.Tensor):
    pass


class TorchioImage(dict):
    def __init__(self, data):
        self.data = torch.tensor(data)
        self.affine = AFFINE

    def __array__(self, dtype=None, copy=None):
        return self.data.numpy()


def make_meta_tensor(data, affine=AFFINE, **metadata):
    tensor = torch.tensor(data).as_subclass(MetaTensor)
    tensor.affine = torch.tensor(affine)
    tensor.meta = metadata
    return tensor


@pytest.mark.parametrize(
    "source",
    [
        make_meta_tensor(DATA),
        make_meta_tensor(DATA[None]),
        make_meta_tensor(DATA[None, None], AFFINE[None]),
        make_meta_tensor(DATA[..., None], spatial_shape=np.array([5, 6, 7])),
        make_meta_tensor(DATA[None], np.diag([-1, -1, 1, 1]) @ AFFINE, space="LPS"),
        TorchioImage(DATA[None]),
    ],
    ids=["loaded", "channel_first", "batch", "channel_last", "lps", "torchio"],
)
def test_affine_and_data_are_kept(source):
    image = read_image(source)
    assert_allclose(image.affine, AFFINE)
    assert_array_equal(image.data, DATA)


@pytest.mark.parametrize("affine", [np.diag([0.8, 3, 1, 1]), np.diag([0.8, 3, 1])])
def test_channel_first_slice_is_not_a_sagittal_volume(affine):
    image = read_image(make_meta_tensor(DATA[None, :, :, 0], affine))
    assert image.grid.shape == (5, 6, 1)
    assert_allclose(image.grid.spacing, [0.8, 3, 1])


@pytest.mark.parametrize("make_source", [make_meta_tensor, TorchioImage])
def test_volume_selects_a_channel(make_source):
    assert_array_equal(read_image(make_source(np.stack([DATA, -DATA])), volume=1).data, -DATA)


@pytest.mark.parametrize("make_source", [make_meta_tensor, TorchioImage])
def test_several_channels_are_rejected_without_volume(make_source):
    with pytest.raises(InputError, match="2 volumes"):
        read_image(make_source(np.stack([DATA, -DATA])))


def test_plain_tensor_loses_its_batch_and_channel_axes():
    tensor = torch.rand(1, 1, 4, 5, 6, requires_grad=True)
    assert_array_equal(read_image(tensor).data, tensor.detach()[0, 0])


def test_pending_lazy_transforms_are_rejected():
    tensor = make_meta_tensor(DATA[None])
    tensor.pending_operations = [{"lazy_affine": np.eye(4)}]
    with pytest.raises(InputError, match="lazy"):
        read_image(tensor)
