"""The commands `jacobian` and `evaluate`, with SimpleITK as the oracle."""

import csv
import json

import numpy as np
import pytest
from itk_oracle import SAMPLE_POINTS, read_itk_field, transform_with_itk
from numpy.testing import assert_allclose
from phantoms import LPS, make_affine
from PIL import Image as Pillow

import voxwarp
from voxwarp import load_result, read_image


@pytest.fixture
def run_evaluate(run_cli, pair, saved_result, tmp_path):
    """A function that scores the result's field, as if another tool had written it, and returns standard output."""
    landmark_paths = [tmp_path / "fixed.txt", tmp_path / "moving.txt"]
    for path, points in zip(landmark_paths, (SAMPLE_POINTS, pair.truth(SAMPLE_POINTS)), strict=True):
        np.savetxt(path, LPS * points, header=f"point\n{len(points)}", comments="")
    command = ["evaluate", saved_result / "warp.nii.gz", "--labels", *pair.labels, "--landmarks", *landmark_paths]
    return lambda *options: run_cli(*command, *options)[1]


@pytest.fixture
def scores(run_evaluate, tmp_path):
    run_evaluate("-o", tmp_path / "scores.json")
    return json.loads((tmp_path / "scores.json").read_text())


def test_jacobian_matches_central_differences_of_the_itk_transform(run_cli, saved_result, tmp_path):
    assert run_cli("jacobian", saved_result, "-o", tmp_path / "jacobian.nii")[0] == 0
    jacobian = read_image(tmp_path / "jacobian.nii")
    transform = read_itk_field(saved_result / "warp.nii.gz")
    for voxel in np.random.default_rng(0).integers(8, 28, (10, 3)):
        next_points, previous_points = (jacobian.grid.to_world(voxel + sign * np.eye(3)) for sign in (1, -1))
        differences = transform_with_itk(transform, next_points) - transform_with_itk(transform, previous_points)
        expected = np.linalg.det(differences) / np.linalg.det(next_points - previous_points)
        assert jacobian.data[tuple(voxel)] == pytest.approx(expected, rel=1e-3)


def test_evaluate_prints_the_hausdorff_distance(run_evaluate):
    assert "HD95" in run_evaluate()


def test_evaluate_reproduces_the_dice_of_register(scores, saved_result):
    assert scores["dice"] == pytest.approx(load_result(saved_result).summary["dice"]["after"], abs=1e-3)


def test_landmark_errors_match_itk(scores, pair, saved_result):
    transformed = transform_with_itk(read_itk_field(saved_result / "warp.nii.gz"), SAMPLE_POINTS)
    assert_allclose(scores["landmarks"], np.linalg.norm(transformed - pair.truth(SAMPLE_POINTS), axis=1), atol=1e-3)


def test_csv_and_json_have_the_same_values(run_evaluate, scores, tmp_path):
    run_evaluate("-o", tmp_path / "scores.csv")
    rows = csv.DictReader((tmp_path / "scores.csv").read_text().splitlines())
    values = {(row["measure"], row["item"]): float(row["value"]) for row in rows}
    assert values["sd_log_j", "all"] == scores["sd_log_j"]
    assert values["dice", "10"] == scores["labels"]["10"]["dice"]


def test_swapped_label_maps_are_rejected(run_failing_command, pair, saved_result):
    assert "fixed label map first" in run_failing_command("evaluate", saved_result, "--labels", *pair.labels[::-1])


def test_raster_label_maps_take_the_pixel_size_of_the_transform(tmp_path):
    labels = np.zeros((12, 12), np.uint8)
    labels[3:8, 4:7] = 1
    paths = (tmp_path / "fixed.png", tmp_path / "moving.png")
    for path, shift in zip(paths, (0, 2), strict=True):
        Pillow.fromarray(np.roll(labels, shift, axis=1)).save(path)
    grid = voxwarp.read_image(paths[0], spacing=0.5).grid
    transform = voxwarp.Affine(make_affine(shift=(-1, 0, 0)))
    assert voxwarp.evaluate(transform, labels=paths, reference=grid, source=grid)["dice"] == 1
