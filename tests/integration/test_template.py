"""Template construction."""

import shutil
from functools import partial

import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose
from phantoms import (
    apply_matrix,
    compute_voxel_centres,
    make_affine,
    make_grid,
    make_head_phantom,
    make_smooth_deformation,
    save_image,
)
from studies import use_in_process_pool

import voxwarp
from voxwarp import Image
from voxwarp.registration import estimate

GRID = make_grid((80, 90), 1.7)
EXPECTED_TEMPLATE = make_head_phantom(GRID)[0].data
FOREGROUND_MASK = EXPECTED_TEMPLATE > 0.1
MEDIAN_INTENSITY_SCALE = 1000
FAILING_NAMES = ["empty.nii.gz", "noise.nii.gz"]


def deform_and_scale(deformation, scale, points):
    return deformation(points) / scale


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """Six images whose deformations and scalings cancel in pairs, and two images that fail."""
    directory = tmp_path_factory.mktemp("images")
    for index, (seed, sign) in enumerate((seed, sign) for seed in range(3) for sign in (1, -1)):
        deformation = make_smooth_deformation(2 * sign, seed, flat=True)
        image, _ = make_head_phantom(GRID, partial(deform_and_scale, deformation, 1 + 0.07 * sign))
        save_image(Image(image.data * (800 + 80 * index), GRID), directory / f"{index}.nii.gz")
    save_image(Image(np.random.default_rng(0).random(GRID.data_shape), GRID), directory / "noise.nii.gz")
    (directory / "empty.nii.gz").touch()
    return directory


@pytest.fixture(scope="module")
def study(image_directory, scheduler, tmp_path_factory):
    return voxwarp.template(image_directory, tmp_path_factory.mktemp("template"), scheduler=scheduler)


def compute_intensity_error(path):
    return np.abs(voxwarp.read_image(path).data / MEDIAN_INTENSITY_SCALE - EXPECTED_TEMPLATE)[FOREGROUND_MASK].mean()


def test_template_has_the_shared_grid_of_its_images(study):
    assert voxwarp.read_image(study.template).grid.matches(GRID)


def test_template_has_the_mean_shape(study, image_directory):
    assert compute_intensity_error(study.template) < 0.015
    assert min(map(compute_intensity_error, image_directory.glob("?.*"))) > 0.03


def test_mean_displacement_is_zero(study):
    paths = [study.folder / row.output / "warp.nii.gz" for row in study.rows if row.verdict != "failed"]
    vectors = np.array([sitk.GetArrayFromImage(sitk.ReadImage(path)) for path in paths])[:, FOREGROUND_MASK.T]
    assert len(vectors) == 6
    assert np.linalg.norm(vectors.mean(0), axis=-1).mean() < 0.05
    assert np.linalg.norm(vectors, axis=-1).mean() > 2


def test_template_can_be_a_fixed_image(study, image_directory):
    assert voxwarp.register(study.template, image_directory / "0.nii.gz").verdict == "ok"


def test_failed_images_are_named(study, image_directory, run_cli):
    status, _, stderr = run_cli("template", image_directory, "-o", study.folder)
    assert status == 3
    assert all(f"failed: {image_directory / name}" in stderr for name in FAILING_NAMES)


def test_finished_template_is_not_recomputed(study, image_directory, run_cli):
    expected_time = study.template.stat().st_mtime_ns
    assert "already finished" in run_cli("template", image_directory, "-o", study.folder)[2]
    assert study.template.stat().st_mtime_ns == expected_time


def test_last_iteration_runs_the_plan_of_register(cohort, tmp_path, monkeypatch):
    def record_plan(plan, *arguments):
        plans.append(plan)
        return run_plan(plan, *arguments)

    plans = []
    run_plan = estimate.run_plan
    monkeypatch.setattr(estimate, "run_plan", record_plan)
    use_in_process_pool(monkeypatch)
    paths = [shutil.copy(cohort / f"images/s{index}.nii.gz", tmp_path) for index in range(2)]
    study = voxwarp.template(paths, tmp_path / "out", rounds=1, metric="mse", smoothness=2)
    voxwarp.register(study.template, paths[0], metric="mse", smoothness=2)
    *template_plans, register_plan = plans
    assert template_plans == [register_plan] * 2


@pytest.mark.slow
def test_rotated_images_on_different_grids_do_not_shrink_the_template(tmp_path, monkeypatch):
    use_in_process_pool(monkeypatch)
    rotations_degrees = [(25, 0, 0), (-25, 0, 0), (0, 0, 25), (0, 0, -25)]
    matrices = [make_affine(degrees, np.multiply(degrees, 2)[::-1]) for degrees in rotations_degrees]
    for index, matrix in enumerate(matrices):
        grid = make_grid((38 + index, 44, 40), [3.4, 3.3, -3.2], (5 * index, 0, 90 * index), matrix[:3, 3])
        image, _ = make_head_phantom(grid, partial(apply_matrix, np.linalg.inv(matrix)))
        save_image(image, tmp_path / f"{index}.nii.gz")
    study = voxwarp.template(tmp_path.glob("*.nii.gz"), tmp_path / "out", rounds=1)
    template = voxwarp.read_image(study.template)
    expected = make_head_phantom(template.grid)[0].data
    assert_allclose(template.grid.directions, np.eye(3), atol=1e-6)
    assert template.data.sum() == pytest.approx(expected.sum(), rel=0.03)
    points = compute_voxel_centres(template.grid)[expected > 0.1]
    for row, matrix in zip(study.rows, matrices, strict=True):
        actual_points = voxwarp.load_result(study.folder / row.output).transform(points)
        assert np.linalg.norm(actual_points - apply_matrix(matrix, points), axis=1).mean() < 1
