"""Model files that voxwarp did not write: the paper's Keras weights, and files that are not models."""

import h5py
import pytest
import torch
from numpy.testing import assert_allclose
from torch.nn import functional as F

import voxwarp


def run_keras_layers(path, fixed, moving):
    """Return the field of VoxelMorph-2, computed from the Keras arrays in `path` by PyTorch's own operations."""
    with h5py.File(path) as file:
        root = file["model_weights"]
        groups = [root[name] for name in root.attrs["layer_names"]]
        arrays = [torch.tensor(group[key][()]) for group in groups for key in group.attrs["weight_names"]]
    layers = zip((kernel.permute(4, 3, 0, 1, 2) for kernel in arrays[::2]), arrays[1::2], strict=True)
    skips = [torch.cat([moving, fixed], 1)]
    for _ in range(4):
        skips.append(F.leaky_relu(F.conv3d(F.pad(skips[-1], [0, 1] * 3), *next(layers), 2), 0.2))
    x = skips.pop()
    for is_upsampled in (True, True, True, False, True, False, False):
        x = F.leaky_relu(F.conv3d(x, *next(layers), 1, 1), 0.2)
        if is_upsampled:
            x = torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1)
    return F.conv3d(x, *next(layers), 1, 1)


def test_papers_weights_give_the_field_of_their_keras_layers(data):
    path = data / "weights/cvpr2018_vm2_cc.h5"
    volumes = (voxwarp.read_image(data / f"oasis3d/images/{name}.nii.gz").data for name in ("0455", "0456"))
    fixed, moving = (torch.tensor(volume[48:112, 48:96, 64:144])[None, None] for volume in volumes)
    actual = voxwarp.load_model(path).network.forward(fixed.numpy(), moving.numpy())
    assert_allclose(actual, run_keras_layers(path, fixed, moving), atol=1e-3)


@pytest.mark.slow
def test_papers_weights_register_images_of_another_orientation_and_scale(data):
    images, labels = (
        [data / "miccai2012" / directory / f"{name}.nii.gz" for name in (1003, 1101)]
        for directory in ("images", "labels")
    )
    affine_dice = voxwarp.register(*images, labels=labels, transform="affine").summary["dice"]["after"]
    result = voxwarp.register(*images, labels=labels, model=data / "weights/cvpr2018_vm1_cc.h5", refine=False)
    assert result.summary["dice"]["after"] > affine_dice + 0.08


@pytest.mark.parametrize("name", ["other.h5", "pickle.pt", "pickle.safetensors", "missing.h5"])
def test_file_that_is_not_a_model_is_rejected_by_name(run_failing_command, pair, tmp_path, name):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file.attrs["layer_names"] = []
    torch.save({}, tmp_path / "pickle.pt")
    torch.save({}, tmp_path / "pickle.safetensors")
    arguments = [pair.fixed, pair.moving, "-o", tmp_path / "result", "--model", tmp_path / name]
    assert name in run_failing_command("register", *arguments)
