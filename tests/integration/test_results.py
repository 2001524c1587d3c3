"""The result directory: its content, its use by ITK, and how it is replaced."""

import errno
import json
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from itk_oracle import resample_with_itk
from numpy.testing import assert_allclose
from phantoms import LPS, make_affine, make_grid, make_head_phantom, make_smooth_deformation, save_image

import voxwarp
from voxwarp import Image, load_result, read_image

WRITE_FAILURES = [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def fail_nth_call(monkeypatch, method_name, call_number, failure):
    """Make call `call_number`, counted from 1, of a method of `Path` raise `failure`."""
    original_method = getattr(Path, method_name)
    calls = []

    def call_or_fail(*arguments, **options):
        calls.append(arguments)
        if len(calls) == call_number:
            raise failure
        return original_method(*arguments, **options)

    monkeypatch.setattr(Path, method_name, call_or_fail)


@pytest.fixture
def result_copy(saved_result, tmp_path):
    return Path(shutil.copytree(saved_result, tmp_path / "result"))


@pytest.fixture
def rigid_command(pair, result_copy):
    """A `register` command whose output directory holds an earlier result."""
    return ["register", pair.fixed, pair.moving, "-o", result_copy, "--transform", "rigid"]


def test_simpleitk_reproduces_the_moved_image(pair, saved_result):
    moved = nib.load(saved_result / "moved.nii.gz").get_fdata()
    assert_allclose(resample_with_itk(pair.moving, saved_result), moved, atol=1e-4)


def test_linear_file_holds_the_linear_part(saved_result):
    point = np.array([5.0, -20, 11])
    actual = LPS * sitk.ReadTransform(saved_result / "linear_only.mat").TransformPoint(LPS * point)
    assert_allclose(actual, load_result(saved_result).transform.linear(point), atol=1e-6)


def test_summary_describes_the_run(pair, saved_result):
    summary = json.loads((saved_result / "summary.json").read_text())
    assert summary["format_version"] == 1
    assert summary["inputs"]["moving"] == str(pair.moving)
    assert summary["grids"]["fixed"]["shape"] == [53, 58, 37]
    assert {"read", "affine", "deformable", "write"} <= set(summary["seconds"])
    assert summary["dice"]["before"] < 0.2 < 0.85 < summary["dice"]["after"]


@pytest.mark.parametrize("transform", ["rigid", "deformable"])
@pytest.mark.parametrize(
    ("shape", "degrees", "is_itk_compatible"),
    [
        ((30, 34, 28), (5, 0, 0), True),
        ((40, 44), (0, 0, 20), True),
        ((40, 44, 1), (0, 0, 0), True),
        ((40, 44, 1), (90, 0, 0), False),
    ],
    ids=["volume", "2d", "axial_slice", "coronal_slice"],
)
def test_saved_result_reproduces_the_moved_image(tmp_path, transform, shape, degrees, is_itk_compatible):
    grid = make_grid(shape, 4)
    deformed_phantom = make_head_phantom(grid, make_smooth_deformation(flat=True))[0]
    fixed = Image(deformed_phantom.data, grid.apply_affine(make_affine(degrees)))
    moving = Image(make_head_phantom(grid)[0].data, grid.apply_affine(make_affine(degrees, (3, 0, 9))))
    moving_path = save_image(moving, tmp_path / "moving.nii")
    result = voxwarp.register(fixed, moving_path, transform=transform)
    result.save(tmp_path / "result")
    assert_allclose(load_result(tmp_path / "result").apply(moving_path).data, result.moved.data, atol=1e-5)
    assert (result.ants_command(tmp_path) is not None) == is_itk_compatible
    if is_itk_compatible:
        itk_moved = resample_with_itk(moving_path, tmp_path / "result")
        assert_allclose(itk_moved.squeeze(), result.moved.data.squeeze(), atol=5e-3)


def test_moving_image_with_conflicting_qform_is_copied_for_itk(run_cli, pair, tmp_path):
    moving = nib.load(pair.moving)
    moving.set_sform(moving.affine, 2)
    moving.set_qform(make_affine(shift=(30, 0, 0)) @ moving.affine, 1, update_affine=False)
    moving.to_filename(tmp_path / "moving.nii")
    directory = tmp_path / "result"
    _, output, messages = run_cli("register", pair.fixed, tmp_path / "moving.nii", "-o", directory, "--preset", "fast")
    assert "moving_for_itk.nii.gz" in output
    assert "ITK cannot use the moving image" in messages
    moved = nib.load(directory / "moved.nii.gz").get_fdata()
    assert_allclose(resample_with_itk(directory / "moving_for_itk.nii.gz", directory), moved, atol=1e-4)


def test_sheared_header_is_used_with_a_warning(pair):
    fixed = read_image(pair.fixed)
    shear = np.eye(4)
    shear[0, 1] = 0.2
    with pytest.warns(voxwarp.InputWarning, match="sheared"):
        result = voxwarp.register(Image(fixed.data, fixed.grid.apply_affine(shear)), pair.moving)
    assert result.summary["similarity"]["after"] > 0.85


def test_existing_result_is_kept_without_overwrite(run_failing_command, rigid_command, result_copy):
    expected = read_files(result_copy)
    assert "--overwrite" in run_failing_command(*rigid_command)
    assert read_files(result_copy) == expected


def test_register_never_overwrites_its_input(run_failing_command, pair, result_copy):
    expected = read_files(result_copy)
    moving = result_copy / "moved.nii.gz"
    assert "input" in run_failing_command("register", pair.fixed, moving, "-o", result_copy, "--overwrite")
    assert read_files(result_copy) == expected


def test_apply_never_overwrites_its_transform(run_failing_command, pair, result_copy):
    expected = read_files(result_copy)
    output = result_copy / "warp.nii.gz"
    assert "input" in run_failing_command("apply", pair.moving, result_copy, "-o", output, "--overwrite")
    assert read_files(result_copy) == expected


def test_overwrite_replaces_only_result_files(run_cli, rigid_command, result_copy):
    (result_copy / "notes.txt").write_text("user's notes")
    expected_names = read_files(result_copy).keys()
    assert run_cli(*rigid_command, "--overwrite")[0] == 0
    assert read_files(result_copy).keys() == expected_names
    assert (result_copy / "notes.txt").read_text() == "user's notes"
    assert load_result(result_copy).summary["settings"]["transform"] == "rigid"


def test_overwrite_rejects_a_foreign_summary(run_failing_command, rigid_command, result_copy):
    (result_copy / "summary.json").write_text('{"other_tool": 1}')
    assert "not part of" in run_failing_command(*rigid_command, "--overwrite")


@pytest.mark.parametrize("failure", WRITE_FAILURES, ids=["interrupt", "disk_full"])
@pytest.mark.parametrize(("method_name", "call_number"), [("write_text", 1), ("rename", 2), ("rename", 6)])
def test_failed_save_keeps_the_earlier_result(
    result_copy, saved_result, monkeypatch, failure, method_name, call_number
):
    result = load_result(saved_result)
    expected = read_files(result_copy)
    fail_nth_call(monkeypatch, method_name, call_number, failure)
    with pytest.raises((KeyboardInterrupt, voxwarp.InputError)):
        result.save(result_copy, overwrite=True)
    assert read_files(result_copy) == expected
    assert list(result_copy.parent.iterdir()) == [result_copy]


@pytest.mark.parametrize("failure", WRITE_FAILURES, ids=["interrupt", "disk_full"])
def test_failed_save_leaves_no_new_directory(saved_result, tmp_path, monkeypatch, failure):
    result = load_result(saved_result)
    fail_nth_call(monkeypatch, "write_text", 1, failure)
    with pytest.raises((KeyboardInterrupt, voxwarp.InputError)):
        result.save(tmp_path / "result", overwrite=True)
    assert not list(tmp_path.iterdir())


def test_newer_format_version_is_rejected(result_copy):
    summary_path = result_copy / "summary.json"
    summary_path.write_text(json.dumps(json.loads(summary_path.read_text()) | {"format_version": 99}))
    with pytest.raises(voxwarp.InputError, match="Upgrade"):
        load_result(result_copy)
