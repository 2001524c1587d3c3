"""ANTs' programs, as an oracle, interpret a result directory as voxwarp does."""

import shlex
import shutil
import subprocess

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from phantoms import LPS, make_grid, make_head_phantom, make_smooth_deformation, save_image

import voxwarp

pytestmark = pytest.mark.skipif(not shutil.which("antsApplyTransforms"), reason="ANTs is not on PATH")

POINTS_MM = np.random.default_rng(0).uniform(-25, 25, (40, 3))


def assert_ants_reproduces_moved_image(result_directory, working_directory, tolerance):
    command = voxwarp.load_result(result_directory).ants_command(result_directory)
    subprocess.run(shlex.split(command), cwd=working_directory, check=True, timeout=60)
    actual, expected = nib.load(working_directory / "moved_by_ants.nii.gz"), nib.load(result_directory / "moved.nii.gz")
    assert_allclose(actual.get_fdata(), expected.get_fdata(), atol=tolerance)


def transform_points_with_ants(points_ras, transform, directory):
    source, target = directory / "points.csv", directory / "transformed.csv"
    rows = np.insert(LPS * points_ras, 3, 0, axis=1)
    np.savetxt(source, rows, delimiter=",", header="x,y,z,t", comments="")
    command = ["antsApplyTransformsToPoints", "-d", "3", "-i", source, "-o", target, "-t", transform]
    subprocess.run(command, check=True, timeout=60)
    return LPS * np.loadtxt(target, delimiter=",", skiprows=1)[:, :3]


def test_printed_command_reproduces_a_moved_volume(saved_result, tmp_path):
    assert_ants_reproduces_moved_image(saved_result, tmp_path, 1e-4)


def test_printed_command_reproduces_a_moved_slice(tmp_path):
    grid = make_grid((40, 44), 4, (0, 0, 20))
    moving = save_image(make_head_phantom(grid)[0], tmp_path / "moving scan.nii")
    voxwarp.register(make_head_phantom(grid, make_smooth_deformation(flat=True))[0], moving).save(tmp_path / "result")
    assert_ants_reproduces_moved_image(tmp_path / "result", tmp_path, 1e-4)


def test_warp_maps_points_as_in_ants(saved_result, tmp_path):
    expected = transform_points_with_ants(POINTS_MM, saved_result / "warp.nii.gz", tmp_path)
    assert_allclose(voxwarp.apply_to_points(POINTS_MM, saved_result, inverse=True), expected, atol=0.01)


def test_linear_part_maps_points_as_in_ants(saved_result, tmp_path):
    expected = transform_points_with_ants(POINTS_MM, saved_result / "linear_only.mat", tmp_path)
    assert_allclose(voxwarp.load_result(saved_result).transform.linear(POINTS_MM), expected, atol=0.01)
