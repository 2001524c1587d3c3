"""Devices that are absent or unusable."""

import sys

import pytest
import torch

from voxwarp import InputWarning
from voxwarp.kernels import devices
from voxwarp.kernels.torch_backend import TorchBackend


@pytest.mark.parametrize(("device", "expected"), [("cuda", "use --device cpu"), ("gpu", "Choose auto")])
@pytest.mark.parametrize(
    "command", ["register", "apply", "convert", "jacobian", "evaluate", "batch", "template", "segment", "train"]
)
def test_every_command_rejects_an_unavailable_device(
    run_failing_command, cohort, saved_result, pair, tmp_path, monkeypatch, command, device, expected
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    arguments = {
        "register": [pair.fixed, pair.moving],
        "apply": [pair.moving, saved_result],
        "batch": [pair.fixed, pair.moving],
        "template": [cohort / "images"],
        "segment": [pair.fixed, "--atlases", cohort],
        "train": [cohort / "images"],
    }.get(command, [saved_result])
    output = tmp_path / {"train": "out.safetensors", "evaluate": "out.csv"}.get(command, "out.nii.gz")
    assert expected in run_failing_command(command, *arguments, "-o", output, "--device", device)
    assert not list(tmp_path.iterdir())


def test_reference_implementations_run_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "voxwarp.kernels.gpu", None)
    with pytest.warns(InputWarning, match="slower kernels"):
        assert type(devices.get_gpu_backend.__wrapped__("cpu")) is TorchBackend
