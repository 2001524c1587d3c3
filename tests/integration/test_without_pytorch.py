"""An installation without the extra `train`."""

import subprocess
import sys
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1] / "fixtures/format_v1/project"
HIDE_PYTORCH = "import sys; sys.modules['torch'] = None; "


def run_without_pytorch(script, *arguments):
    command = [sys.executable, "-c", HIDE_PYTORCH + script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def run_command(*arguments):
    return run_without_pytorch("from voxwarp.cli import main; main()", *arguments)


@pytest.mark.parametrize("name", ["pyramid", "voxelmorph"])
def test_trained_model_registers_a_pair(name, tmp_path):
    images = [PROJECT / f"scans/s{index}.nii.gz" for index in (0, 1)]
    model = PROJECT / f"models/{name}.safetensors"
    process = run_command("register", *images, "--model", model, "--no-refine", "-o", tmp_path / "result")
    assert process.returncode == 0, process.stderr
    assert (tmp_path / "result/warp.nii.gz").exists()


@pytest.mark.parametrize(
    "arguments",
    [["train", PROJECT / "scans"], ["register", *[PROJECT / "scans/s0.nii.gz"] * 2, "--device", "cuda"]],
    ids=["train", "gpu"],
)
def test_command_that_needs_pytorch_names_the_extra(arguments, tmp_path):
    process = run_command(*arguments, "-o", tmp_path / "output.safetensors")
    assert process.returncode == 1
    assert "Traceback" not in process.stderr
    assert "extra 'train'" in process.stderr.splitlines()[-1]


@pytest.mark.parametrize("name", ["nn", "train", "register_tensors"])
def test_import_that_needs_pytorch_names_the_extra(name):
    process = run_without_pytorch(f"\ntry: from voxwarp import {name}\nexcept ImportError as error: print(error)")
    assert "extra 'train'" in process.stdout
