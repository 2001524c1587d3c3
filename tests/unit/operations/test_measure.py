"""`jacobian` and `evaluate` on transforms and label maps in memory."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from phantoms import compute_voxel_centres, make_affine, make_grid, make_head_phantom, make_smooth_deformation
from scipy import ndimage

import voxwarp
from voxwarp import Affine, Dense

SCALING = Affine(make_affine((5, 10, 0), scale=1.1))
VOLUME_SCALE = 1.1**3
LABEL_KEYS = ["dice", "hd95_mm", "labels", "unmatched_labels"]
LANDMARK_KEYS = ["landmark_mm", "landmarks_outside_field", "landmarks"]
REGULARITY_KEYS = ["folded_percent", "folded_strict_percent", "sd_log_j"]


@pytest.fixture(params=[([1, 2, 3], (0, 0, 0)), ([-3, 1, 2], (90, 20, 0))], ids=["anisotropic", "mirrored_oblique"])
def grid(request):
    return make_grid((9, 10, 11), *request.param)


@pytest.fixture(scope="module")
def label_maps():
    grid = make_grid((40, 46, 20), [3, -3, 5], (10, 0, 20))
    return make_head_phantom(grid)[1], make_head_phantom(grid, make_smooth_deformation(5))[1]


def test_jacobian_of_a_field_is_in_physical_space(grid):
    displacement = SCALING(compute_voxel_centres(grid)) - compute_voxel_centres(grid)
    field = Dense(grid, np.ascontiguousarray(displacement.T, np.float32), Affine(np.eye(4)))
    assert_allclose(voxwarp.jacobian(field).data, VOLUME_SCALE, rtol=1e-4)


def test_log_jacobian_of_an_affine_is_its_log_determinant(grid):
    assert_allclose(voxwarp.jacobian(SCALING, reference=grid, log=True).data, np.log(VOLUME_SCALE), rtol=1e-4)


def test_nonlinear_only_jacobian_omits_the_linear_part(grid):
    assert_allclose(voxwarp.jacobian(SCALING.on(grid), nonlinear_only=True).data, 1, atol=0.01)


def test_dice_and_hausdorff_distance_match_scipy(label_maps):
    fixed, moving = label_maps
    scores_by_label = voxwarp.evaluate(labels=label_maps)["labels"]
    assert len(scores_by_label) > 10
    for label, scores in scores_by_label.items():
        fixed_mask, moving_mask = fixed.data == int(label), moving.data == int(label)
        surfaces = [mask ^ ndimage.binary_erosion(mask) for mask in (fixed_mask, moving_mask)]
        distances = [
            ndimage.distance_transform_edt(~target, fixed.grid.spacing)[source]
            for source, target in (surfaces, surfaces[::-1])
        ]
        expected = {
            "dice": 2 * (fixed_mask & moving_mask).sum() / (fixed_mask.sum() + moving_mask.sum()),
            "hd95_mm": max(np.percentile(directed, 95) for directed in distances),
        }
        assert scores == pytest.approx(expected)


def test_evaluate_returns_the_documented_keys(label_maps):
    points = np.eye(3)
    scores = voxwarp.evaluate(SCALING.on(label_maps[0].grid), labels=label_maps, landmarks=(points, points))
    assert list(scores) == [*LABEL_KEYS, *LANDMARK_KEYS, *REGULARITY_KEYS]


def test_evaluate_without_a_transform_omits_regularity(label_maps):
    assert list(voxwarp.evaluate(labels=label_maps)) == LABEL_KEYS


def test_evaluate_gives_an_affine_zero_irregularity():
    assert voxwarp.evaluate(SCALING) == dict.fromkeys(REGULARITY_KEYS, 0)
