"""A result does not change after it is made, and replaces neither its inputs nor foreign files."""

import pickle
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from phantoms import make_grid, make_head_phantom, make_smooth_deformation

import voxwarp

GRID = make_grid((70, 80), 1.8)


@pytest.fixture
def arrays():
    images = make_head_phantom(GRID)[0], make_head_phantom(GRID, make_smooth_deformation(flat=True))[0]
    return [np.asfortranarray(image.data) for image in images]


@pytest.fixture
def register_command(run_cli, cohort, tmp_path):
    """The command that wrote `tmp_path / "result"`."""
    images = cohort / "atlas_images.nii.gz", cohort / "images/s0.nii.gz"
    command = ["register", *images, "--transform", "rigid", "-o", tmp_path / "result"]
    assert run_cli(*command)[0] == 0
    return command


@pytest.mark.parametrize(
    "wrap_array",
    [np.asarray, lambda array: voxwarp.Image(array, GRID), lambda array: nib.Nifti1Image(array, GRID.affine)],
    ids=["array", "Image", "nibabel"],
)
def test_result_is_independent_of_reused_buffers(arrays, wrap_array):
    result = voxwarp.register(*map(wrap_array, arrays), preset="fast")
    expected = result.report()
    for array in arrays:
        array[:] = array[::-1].copy()
    assert result.report() == expected


def test_loaded_result_is_independent_of_its_directory(run_cli, register_command, tmp_path):
    expected = (tmp_path / "result/report.html").read_bytes()
    loaded = voxwarp.load_result(tmp_path / "result")
    assert run_cli(*register_command, "--transform", "affine", "--overwrite")[0] == 0
    loaded.save(tmp_path / "copy")
    shutil.rmtree(tmp_path / "result")
    loaded.save(tmp_path / "second_copy")
    for name in ("copy", "second_copy"):
        assert (tmp_path / name / "report.html").read_bytes() == expected


def test_ants_command_pads_with_the_fill_value(arrays):
    fixed, moving = (array * 1000 - 1000 for array in arrays)
    assert voxwarp.register(fixed, moving, transform="rigid").ants_command("result").endswith(" -f -1000.0")


def test_unsaved_result_can_be_pickled(arrays, tmp_path):
    result = voxwarp.register(*arrays, preset="fast")
    restored = pickle.loads(pickle.dumps(result))
    assert (restored.summary, restored.report()) == (result.summary, result.report())
    restored.save(tmp_path / "result")
    assert_array_equal(voxwarp.load_result(tmp_path / "result").transform.vectors, result.transform.vectors)


@pytest.mark.parametrize("init", ["result", "link", "result/../result", "result/linear_only.mat"])
def test_initial_transform_is_never_overwritten(run_failing_command, register_command, tmp_path, init):
    (tmp_path / "link").symlink_to(tmp_path / "result")
    expected = (tmp_path / "result/summary.json").read_bytes()
    assert "is an input" in run_failing_command(*register_command, "--init", tmp_path / init, "--overwrite")
    result = voxwarp.register(*register_command[1:3], transform="rigid", init=tmp_path / init)
    with pytest.raises(voxwarp.InputError, match="is an input"):
        result.save(tmp_path / "result", overwrite=True)
    assert (tmp_path / "result/summary.json").read_bytes() == expected


@pytest.mark.parametrize("name", ["mni152", "brain"])
def test_directory_named_after_a_bundled_resource_is_not_an_input(register_command, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    result = voxwarp.load_result(Path("result").rename(name))
    result.summary["inputs"]["fixed"] = "mni152"
    result.summary["settings"]["model"] = "brain"
    result.save(name, overwrite=True)
    assert voxwarp.load_result(name).summary["settings"]["model"] == "brain"


def test_demo_keeps_a_foreign_file_with_the_name_of_its_montage(run_failing_command, tmp_path):
    (tmp_path / "before_and_after.png").write_text("foreign")
    assert "is not part of a voxwarp output" in run_failing_command("demo", "-o", tmp_path, "--overwrite")
    assert (tmp_path / "before_and_after.png").read_text() == "foreign"


def test_tilde_is_expanded_in_every_path(run_cli, cohort, tmp_path, monkeypatch):
    home = shutil.copytree(cohort, tmp_path / "home")
    working_directory = tmp_path / "working"
    working_directory.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(working_directory)
    images = ["~/atlas_images.nii.gz", "~/images/s0.nii.gz"]
    labels = ["--labels", "~/atlas_labels.nii.gz", "~/labels/s0.nii.gz"]
    for command, output_name in [
        (["register", *images, *labels], "result"),
        (["evaluate", "~/result", *labels], "scores.csv"),
        (["apply", images[1], "~/result"], "moved.nii.gz"),
        (["jacobian", "~/result"], "jacobian.nii.gz"),
        (["convert", "inv:~/result"], "inverse.nii.gz"),
    ]:
        assert run_cli(*command, f"--output=~/{output_name}")[0] == 0
        assert (home / output_name).exists()
        assert run_cli(*command, f"--output=~/{output_name}")[0] == 1
    assert str(home / "result") in voxwarp.load_result("~/result").ants_command("~/result")
    assert not list(Path().iterdir())
