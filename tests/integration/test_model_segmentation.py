"""Segmentation by a model's network, without atlases."""

import csv
from dataclasses import replace

import numpy as np
import pytest
from phantoms import make_affine, make_grid, make_head_phantom, save_image
from scipy import ndimage

import voxwarp
from voxwarp import Affine, Image, cli
from voxwarp.geometry.resample import resample
from voxwarp.models.serialization import save_model

IDENTITY = Affine(np.eye(4))
# Points well inside structures of the MNI152 template, in RAS mm, by FreeSurfer's label value
LANDMARKS_MM = {
    2: (-26, -10, 36),
    41: (26, -10, 36),
    8: (-32, -70, -42),
    47: (32, -70, -42),
    10: (-11, -19, 8),
    49: (11, -19, 8),
    12: (-25, 3, 0),
    51: (26, 3, 0),
    16: (0, -28, -32),
}


@pytest.fixture(scope="module")
def brain():
    """The MNI152 template at 2 mm, on an oblique grid with a mirrored axis."""
    template = voxwarp.read_image("mni152")
    grid = template.grid.with_spacing(2).reorient(np.diag([-1, 1, 1])).apply_affine(make_affine((6, 0, -8), (0, 0, 0)))
    return resample(template, IDENTITY, grid)


@pytest.fixture(scope="module")
def directory(brain, tmp_path_factory):
    """A directory with brain.nii.gz and the outputs of its segmentation."""
    directory = tmp_path_factory.mktemp("model_segmentation")
    image_path = save_image(brain, directory / "brain.nii.gz")
    arguments = [image_path, "-o", directory / "labels.nii.gz", "--brain-mask", directory / "mask.nii.gz"]
    assert cli.run(["segment", *map(str, arguments)]) == 0
    return directory


@pytest.fixture(scope="module")
def labels(directory):
    return voxwarp.read_labels(directory / "labels.nii.gz")


@pytest.fixture
def command(directory, tmp_path):
    return ["segment", directory / "brain.nii.gz", "-o", tmp_path / "labels.nii.gz"]


def test_labels_are_on_the_grid_of_the_image(brain, labels):
    assert labels.grid.matches(brain.grid)


def test_labels_have_freesurfer_values_on_the_correct_side(labels):
    indices = np.rint(labels.grid.to_voxels(list(LANDMARKS_MM.values()))).astype(int)
    assert labels.data[tuple(indices.T)].tolist() == list(LANDMARKS_MM)


def test_table_has_the_name_and_the_volume_of_each_label(directory, labels):
    lines = (directory / "labels_volumes.csv").read_text().splitlines()
    rows = {int(row["label"]): row for row in csv.DictReader(lines)}
    assert len({row["structure"] for row in rows.values()} - {""}) == 35
    assert rows[53]["structure"] == "Right-Hippocampus"
    actual = [float(row["volume_mm3"]) for row in rows.values()]
    assert actual == pytest.approx([8 * np.count_nonzero(labels.data == label) for label in rows])


def test_brain_mask_is_one_solid_component_around_the_labels(directory, brain, labels):
    mask = voxwarp.read_labels(directory / "mask.nii.gz").data
    assert np.unique(mask).tolist() == [0, 1]
    assert ndimage.label(mask)[1] == 1
    assert np.array_equal(ndimage.binary_fill_holes(mask), mask)
    assert mask[labels.data > 0].all()
    tissue = brain.data > 0.4 * brain.data.max()
    assert 2 * mask[tissue].sum() / (mask.sum() + tissue.sum()) > 0.93


def test_another_contrast_gives_the_same_labels(brain, labels):
    t2 = np.interp(brain.data / brain.data.max(), [0, 0.1, 0.3, 0.65, 0.9], [0, 0.9, 1, 0.55, 0.3])
    result = voxwarp.segment(Image(t2, brain.grid))
    assert result.model_name == "brain"
    assert voxwarp.evaluate(labels=(labels, result.labels))["dice"] > 0.7


@pytest.mark.parametrize("case", ["phantom", "ct", "slab", "slice"])
def test_image_outside_the_domain_needs_atlases(run_failing_command, brain, tmp_path, case):
    def crop_slices(count):
        return resample(brain, IDENTITY, brain.grid.crop_to_bounds((0, 0, 40), (*brain.shape[:2], 40 + count)))

    images = {
        "phantom": lambda: make_head_phantom(make_grid((30, 30, 30), 4))[0],
        "ct": lambda: Image(1100 * brain.data / brain.data.max() - 1000, brain.grid),
        "slab": lambda: crop_slices(15),
        "slice": lambda: crop_slices(1),
    }
    image_path = save_image(images[case](), tmp_path / "image.nii")
    assert "--atlases" in run_failing_command("segment", image_path, "-o", tmp_path / "labels.nii")
    assert list(tmp_path.iterdir()) == [image_path]


@pytest.mark.parametrize(
    "option", ["--aligned", "--preset=best", "--metric=mi", "--smoothness=2", "--mask=a", "--exclude=a", "--model=none"]
)
def test_option_for_atlases_is_rejected(run_failing_command, command, option):
    assert run_failing_command(*command, option).startswith(f"error: {option.split('=')[0]}: ")


def test_brain_mask_is_rejected_with_atlases(run_failing_command, command, cohort, tmp_path):
    assert "Omit --atlases" in run_failing_command(*command, "--atlases", cohort, "--brain-mask", tmp_path / "mask.nii")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("labels.nii.gz", "already exists"), ("mask.nii", "already exists"), ("labels_volumes.csv", "never replaced")],
)
def test_existing_file_is_kept(run_failing_command, command, tmp_path, name, cause):
    (tmp_path / name).write_text("content")
    assert cause in run_failing_command(*command, "--brain-mask", tmp_path / "mask.nii")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "content"}


def test_overwrite_replaces_an_earlier_table(run_cli, run_failing_command, command, directory, tmp_path):
    expected = (directory / "labels_volumes.csv").read_text()
    table_path = tmp_path / "labels_volumes.csv"
    table_path.write_text(expected[:60])
    assert "already exists" in run_failing_command(*command)
    assert run_cli(*command, "--overwrite")[0] == 0
    assert table_path.read_text() == expected


def test_brain_mask_replaces_neither_the_image_nor_the_labels(run_failing_command, command):
    assert "is an input" in run_failing_command(*command, "--brain-mask", command[1], "--overwrite")
    assert "two different files" in run_failing_command(*command, "--brain-mask", command[3], "--overwrite")


def test_model_without_label_values_is_rejected(run_failing_command, command, tmp_path):
    model_path = tmp_path / "model.safetensors"
    save_model(replace(voxwarp.load_model("brain"), class_labels=()), model_path)
    assert "does not store the label values" in run_failing_command(*command, "--model", model_path)
