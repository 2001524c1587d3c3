"""Multi-atlas segmentation."""

import shutil

import numpy as np
import pytest
from phantoms import save_image

import voxwarp
from voxwarp import LabelMap


@pytest.fixture(scope="module")
def atlases(cohort, tmp_path_factory):
    """Six atlases. s0 is the image to segment, the labels of s1 are misplaced, and the image of s2 is corrupt."""
    directory = shutil.copytree(cohort, tmp_path_factory.mktemp("segment") / "atlases")
    labels = voxwarp.read_labels(directory / "labels/s1.nii.gz")
    save_image(LabelMap(np.roll(labels.data, 6, 0), labels.grid), directory / "labels/s1.nii.gz")
    (directory / "images/s2.nii.gz").write_bytes(b"")
    return directory


@pytest.fixture
def command(atlases):
    return ["segment", atlases / "images/s0.nii.gz", "--atlases", atlases]


def test_fusion_beats_a_single_atlas_despite_a_wrong_one(atlases, tmp_path):
    image, true_labels = atlases / "images/s0.nii.gz", atlases / "labels/s0.nii.gz"
    voxwarp.segment(image, atlases, tmp_path / "labels.nii.gz")
    single_atlas_results = [
        voxwarp.register(image, atlases / "images" / name, labels=(true_labels, atlases / "labels" / name))
        for name in ("s3.nii.gz", "s4.nii.gz", "s5.nii.gz")
    ]
    fused_dice = voxwarp.evaluate(labels=(true_labels, tmp_path / "labels.nii.gz"))["dice"]
    assert fused_dice > np.mean([result.summary["dice"]["after"] for result in single_atlas_results])


def test_command_names_the_unused_atlases(run_cli, command, atlases, tmp_path):
    status, output, messages = run_cli(*command, "-o", tmp_path / "labels.nii.gz")
    assert status == 0
    assert output.split()[1] == "4"
    assert "s0.nii.gz: it is the image to segment" in messages
    assert f": {atlases / 'images/s2.nii.gz'}" in messages


def test_existing_output_is_rejected(run_failing_command, command, tmp_path):
    (tmp_path / "labels.nii.gz").touch()
    assert "already exists" in run_failing_command(*command, "-o", tmp_path / "labels.nii.gz")


@pytest.mark.parametrize("name", ["s0.nii.gz", "s3.nii.gz"], ids=["skipped_atlas", "used_atlas"])
def test_atlas_labels_are_never_overwritten(run_failing_command, command, atlases, name):
    assert "is an input" in run_failing_command(*command, "-o", atlases / "labels" / name, "--overwrite")


def test_directory_without_images_and_labels_is_rejected(run_failing_command, atlases, tmp_path):
    image = atlases / "images/s0.nii.gz"
    message = run_failing_command("segment", image, "--atlases", tmp_path, "-o", tmp_path / "labels.nii")
    assert "expected the subdirectories" in message
