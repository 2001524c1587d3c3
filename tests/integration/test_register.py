"""`register` recovers known transforms, independently of how the images are stored."""

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import (
    apply_matrix,
    compute_mean_error_mm,
    make_affine,
    make_grid,
    make_head_phantom,
    make_smooth_deformation,
)

from voxwarp import Affine, Image, make_image, read_image, register

GRID = make_grid()
DICE_TOLERANCE = 0.003


def make_transformed_phantom(matrix, shape=(56, 56, 56), spacing=2.5):
    """Return the moving image for which `matrix` is the true transform."""
    return make_head_phantom(make_grid(shape, spacing, centre=matrix[:3, 3]), Affine(np.linalg.inv(matrix)))[0]


def compute_final_dice(fixed, moving, fixed_labels, moving_labels):
    return register(fixed, moving, labels=(fixed_labels, moving_labels)).summary["dice"]["after"]


@pytest.fixture(scope="module", params=[{}, {"preset": "fast"}, {"preset": "best"}, {"metric": "mse"}], ids=str)
def result(request, pair):
    return register(pair.fixed, pair.moving, labels=pair.labels, **request.param)


@pytest.fixture(scope="module")
def nifti_images(pair):
    return [nib.load(path) for path in (pair.fixed, pair.moving, *pair.labels)]


@pytest.fixture(scope="module")
def expected_dice(nifti_images):
    return pytest.approx(compute_final_dice(*nifti_images), abs=DICE_TOLERANCE)


def test_known_deformation_is_recovered(pair, result):
    fixed = read_image(pair.fixed)
    linear_error_mm = compute_mean_error_mm(result.transform.linear, pair.truth, fixed)
    assert compute_mean_error_mm(result.transform, pair.truth, fixed) < min(1.0, 0.5 * linear_error_mm)


def test_summary_reports_high_dice_and_increased_similarity(result):
    assert result.summary["dice"]["after"] > 0.85
    assert result.summary["similarity"]["after"] > result.summary["similarity"]["before"] + 0.3


def test_deformation_has_no_folds(result):
    assert result.summary["folded_strict_percent"] == 0


@pytest.mark.parametrize("seed", range(6))
def test_rigid_transform_of_200_mm_and_45_degrees_is_recovered(seed):
    axis, direction = (vector / np.linalg.norm(vector) for vector in np.random.default_rng(seed).normal(size=(2, 3)))
    matrix = make_affine(45 * axis, 200 * direction)
    fixed = make_head_phantom(GRID)[0]
    transform = register(fixed, make_transformed_phantom(matrix), transform="rigid").transform
    assert compute_mean_error_mm(transform, Affine(matrix), fixed) < 0.2
    assert_allclose(transform.matrix[:3, :3] @ transform.matrix[:3, :3].T, np.eye(3), atol=1e-9)


@pytest.mark.parametrize("cropped_role", ["fixed", "moving"])
def test_partial_field_of_view_is_located(cropped_role):
    expected = make_affine((10, 0, 20), (90, -60, 150), 1.05)
    cropped = make_head_phantom(make_grid((48, 30, 26), centre=(0, 28, 14)))[0]
    complete = make_transformed_phantom(expected)
    if cropped_role == "fixed":
        actual = register(cropped, complete, transform="affine").transform
    else:
        actual = register(complete, cropped, transform="affine").transform.inverse
    assert compute_mean_error_mm(actual, Affine(expected), cropped) < 0.6


@pytest.mark.parametrize("fixed_plane_degrees", [(0, 0, 0), (90, 0, 0)])
def test_2d_images_are_registered_within_their_planes(fixed_plane_degrees):
    matrix = make_affine((0, 0, 130), (15, -9, 0))
    deformation = make_smooth_deformation(2.5, flat=True)
    fixed = make_head_phantom(make_grid((130, 140), 1), deformation)[0]
    moving = make_transformed_phantom(matrix, (150, 150), 1)
    fixed_plane = make_affine(fixed_plane_degrees)
    moving_plane = make_affine(shift=(0, 0, 40))
    result = register(
        Image(fixed.data, fixed.grid.apply_affine(fixed_plane)),
        Image(moving.data, moving.grid.apply_affine(moving_plane)),
    )
    error_mm = compute_mean_error_mm(
        lambda points: result.transform(apply_matrix(fixed_plane, points)),
        lambda points: apply_matrix(moving_plane @ matrix, deformation(points)),
        fixed,
    )
    assert result.moved.shape == (130, 140)
    assert error_mm < 0.5


def test_thick_slices_are_registered_on_their_own_grid():
    grid = make_grid((80, 90, 9), [1.5, 1.5, 10])
    deformation = make_smooth_deformation(3, flat=True)
    fixed = make_head_phantom(grid, deformation)[0]
    result = register(fixed, make_head_phantom(grid)[0])
    assert result.moved.grid.matches(grid)
    assert compute_mean_error_mm(result.transform, deformation, fixed) < 0.8


def test_dice_is_independent_of_axis_order(nifti_images, expected_dice):
    orientations = [[[2, -1], [0, 1], [1, -1]], [[1, 1], [0, -1], [2, -1]]] * 2
    images = [image.as_reoriented(axes) for image, axes in zip(nifti_images, orientations, strict=True)]
    assert compute_final_dice(*images) == expected_dice


def test_dice_is_independent_of_intensity_scale_and_offset(nifti_images, expected_dice):
    fixed, moving, *labels = nifti_images
    fixed = make_image(fixed.get_fdata() * 1e3 - 1000, fixed.affine)
    moving = make_image(moving.get_fdata() * 1e6 - 1000, moving.affine)
    labels = [make_image(label_map.get_fdata(), label_map.affine) for label_map in labels]
    assert compute_final_dice(fixed, moving, *labels) == expected_dice


def test_dice_is_independent_of_length_unit(nifti_images, expected_dice):
    mm_to_metres = np.diag([1e-3, 1e-3, 1e-3, 1])
    images = [make_image(image.get_fdata(), mm_to_metres @ image.affine) for image in nifti_images]
    assert compute_final_dice(*images) == expected_dice


def test_identical_images_give_the_identity():
    image = make_head_phantom(GRID)[0]
    assert np.abs(register(image, image).transform.displacement).mean() < 0.1


def test_nan_voxels_are_treated_as_missing():
    deformation = make_smooth_deformation()
    fixed, moving = make_head_phantom(GRID, deformation)[0], make_head_phantom(GRID)[0]
    fixed.data[:14] = np.nan
    moving.data[:, 40:] = np.nan
    result = register(fixed, moving)
    assert np.isfinite(result.moved.data).all()
    assert np.isfinite(result.transform.vectors).all()
    fixed.data[:, 37:] = 0  # Restricts the error to the voxels that both images have.
    assert compute_mean_error_mm(result.transform, deformation, fixed) < 0.9


def test_result_is_bit_identical_for_any_thread_count(pair):
    expected, actual = (register(pair.fixed, pair.moving, threads=thread_count) for thread_count in (1, 5))
    assert_array_equal(actual.transform.vectors, expected.transform.vectors)
    assert_array_equal(actual.moved.data, expected.moved.data)


def test_higher_smoothness_lowers_sd_log_jacobian(pair):
    sd_log_j = [register(pair.fixed, pair.moving, smoothness=value).summary["sd_log_j"] for value in (0.3, 1, 10)]
    assert sd_log_j[0] > 1.1 * sd_log_j[1] > 1.1**2 * sd_log_j[2]


def test_arrays_without_headers_are_registered_and_resampled():
    grid = make_grid((70, 80), 1.7)
    fixed, fixed_labels = make_head_phantom(grid, make_smooth_deformation(flat=True))
    moving, moving_labels = make_head_phantom(grid)
    result = register(fixed.data, moving.data)
    assert np.abs(np.asarray(result.moved) - fixed.data).mean() < 0.2 * np.abs(moving.data - fixed.data).mean()
    assert np.mean(result.apply(moving_labels.data).data == fixed_labels.data) > 0.97


def test_real_brains_are_registered_without_a_model_more_accurately_than_by_greedy(data):
    file_names = ("0455.nii.gz", "0456.nii.gz")
    images = [data / "oasis3d/images" / name for name in file_names]
    labels = [data / "oasis3d/labels" / name for name in file_names]
    summary = register(*images, labels=labels, model=None).summary
    assert summary["dice"]["after"] > 0.82  # greedy: 0.816, with SD log J 0.58
    assert summary["folded_strict_percent"] == 0
    assert summary["sd_log_j"] < 0.57
