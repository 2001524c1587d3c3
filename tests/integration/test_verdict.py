"""The verdict of complete registrations. `test_quality_control.py` tests the rules themselves."""

import json

import numpy as np
import pytest
from phantoms import (
    compute_voxel_centres,
    make_affine,
    make_grid,
    make_head_phantom,
    make_smooth_deformation,
    save_image,
)
from scipy import ndimage

from voxwarp import Image, register

GRID = make_grid()
DISJOINT_TRANSLATION = make_affine(shift=(300, 0, 0))


@pytest.fixture(scope="module")
def fixed():
    return make_head_phantom(GRID, make_smooth_deformation())[0]


def make_moving_image(header_matrix):
    return Image(make_head_phantom(GRID)[0].data, GRID.apply_affine(header_matrix))


def test_accurate_result_is_ok(saved_result):
    summary = json.loads((saved_result / "summary.json").read_text())
    assert (summary["verdict"], summary["reasons"]) == ("ok", [])


@pytest.mark.parametrize(
    ("header_matrix", "options", "expected_reason"),
    [
        (DISJOINT_TRANSLATION, {"aligned": True}, "overlap"),
        (make_affine((180, 0, 0)), {}, "rotated by"),
        (make_affine(scale=1.1), {"transform": "rigid"}, "scaled by"),
        (make_affine(scale=1.6), {"init": make_affine(scale=1.6)}, "differ in size"),
    ],
)
def test_wrong_header_is_flagged_with_its_reason(fixed, header_matrix, options, expected_reason):
    result = register(fixed, make_moving_image(header_matrix), **options)
    assert result.verdict != "ok"
    assert expected_reason in " ".join(result.summary["reasons"])


def test_unrelated_anatomy_is_flagged(fixed):
    texture = ndimage.gaussian_filter(np.random.default_rng(0).random(GRID.shape), 1.5)
    assert register(fixed, Image((texture - texture.min()) * (fixed.data > 0), GRID)).verdict != "ok"


def test_failed_registration_exits_with_status_3_and_keeps_its_files(run_cli, fixed, tmp_path):
    fixed_path = save_image(fixed, tmp_path / "fixed.nii")
    moving_path = save_image(make_moving_image(DISJOINT_TRANSLATION), tmp_path / "moving.nii")
    status, output, _ = run_cli("register", fixed_path, moving_path, "-o", tmp_path / "result", "--aligned")
    assert status == 3
    assert "Verdict     failed" in output
    assert "overlap by only 0%" in (tmp_path / "result/report.html").read_text("utf-8")


def test_invented_lesion_is_located_unless_it_is_excluded():
    grid = make_grid((96, 112, 1), 1.25)
    centre_mm = np.array([15, 10, 0])
    distances_mm = np.linalg.norm(compute_voxel_centres(grid) - centre_mm, axis=-1).reshape(grid.data_shape)
    head = make_head_phantom(grid)[0].data
    large, small = (Image(np.where(distances_mm < radius, 2 * head.max(), head), grid) for radius in (16, 4))
    result = register(large, small, aligned=True, metric="cc")
    assert result.verdict == "check"
    assert "exclusion mask for it in the fixed image" in result.summary["reasons"][0]
    assert np.linalg.norm(result.summary["evidence"]["extreme_region"]["centre_mm"] - centre_mm) < 6
    lesion = Image((distances_mm < 16).astype("u1"), grid)
    assert register(large, small, aligned=True, metric="cc", fixed_exclude=lesion).verdict == "ok"
