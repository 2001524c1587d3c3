"""Multimodal pairs, whole heads, masks, initial transforms and rescans."""

import itertools

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from phantoms import (
    LPS,
    apply_matrix,
    compute_mean_error_mm,
    compute_voxel_centres,
    make_affine,
    make_grid,
    make_head_phantom,
    make_smooth_deformation,
    save_image,
)

from voxwarp import Affine, Image, InputError, read_image, register
from voxwarp.kernels import cpu

GRID = make_grid((62, 70, 58), 2.2)
POINTS = compute_voxel_centres(GRID)
MATRIX = make_affine((10, -5, 12), (6, -8, 4))
DEFORMATION = make_smooth_deformation()
IDENTITY = Affine(np.eye(4))


def apply_true_transform(points):
    return apply_matrix(MATRIX, DEFORMATION(points))


@pytest.fixture(scope="module")
def fixed():
    return make_head_phantom(GRID, apply_true_transform)[0]


@pytest.fixture(scope="module")
def moving():
    return make_head_phantom(GRID)[0]


def remap_contrast(image):
    return Image(np.interp(image.data, [0, 0.1, 0.45, 0.7, 1.3], [0, 0.6, 1, 0.3, 0.1]), image.grid)


def make_ball_mask(centre, radius):
    return np.linalg.norm(POINTS - centre, axis=-1) < radius


def compute_mean_jacobian(transform, mask):
    determinants = cpu.empty((2, *GRID.array_shape))
    cpu.compute_jacobian_determinants(transform.to_affine_and_field().field, determinants)
    return determinants[0].T[mask].mean() * np.linalg.det(transform.linear.matrix)


@pytest.mark.parametrize("metric", ["auto", "mi", "mind"])
def test_multimodal_pair_with_partial_overlap_is_aligned(fixed, moving, metric):
    cropped = Image(remap_contrast(moving).data[:, :, :38], GRID.crop_to_bounds([0, 0, 0], [62, 70, 38]))
    result = register(fixed, cropped, metric=metric)
    overlap = Image(fixed.data * (cropped.grid.to_voxels(apply_true_transform(POINTS))[..., 2] < 36), GRID)
    affine_error = compute_mean_error_mm(result.transform.linear, apply_true_transform, overlap)
    assert result.summary["found"]["metric_used"] == ("mi" if metric == "auto" else metric)
    assert compute_mean_error_mm(result.transform, apply_true_transform, overlap) < min(1.5, 0.75 * affine_error)
    assert result.summary["folded_percent"] == 0


def test_reported_metric_is_the_one_that_is_optimised():
    grid = make_grid((60, 70), 2)
    fixed = make_head_phantom(grid, make_smooth_deformation(4, flat=True))[0]
    moving = remap_contrast(make_head_phantom(grid)[0])
    results = {metric: register(fixed, moving, aligned=True, metric=metric) for metric in ("auto", "cc", "mi", "mind")}
    fields = {metric: result.transform.displacement for metric, result in results.items()}
    assert [result.summary["found"]["metric_used"] for result in results.values()] == ["cc+mind+mi", "cc", "mi", "mind"]
    for first, second in itertools.combinations(fields, 2):
        assert np.abs(fields[first] - fields[second]).max() > 0.5


def test_similar_subjects_in_two_contrasts_are_deformed(data):
    t1 = read_image(data / "lpba40/images/S08.nii.gz")
    normalized = t1.data / np.percentile(t1.data[t1.data > 0], 90)
    t2 = Image(np.interp(normalized, [0, 0.07, 0.27, 0.62, 1], [0, 0.9, 1, 0.55, 0.3]), t1.grid)
    labels = [data / f"lpba40/labels/{name}.nii.gz" for name in ("S07", "S08")]
    summary = register(data / "lpba40/images/S07.nii.gz", t2, labels=labels, model=None, preset="fast").summary
    assert summary["dice"]["after"] > 0.69  # The affine alone gives 0.61.


def test_two_contrasts_of_one_real_head_are_not_deformed(data):
    result = register(data / "raw_heads/chris_PD.nii.gz", data / "raw_heads/chris_t1.nii.gz", model=None)
    assert result.summary["sd_log_j"] < 0.01


def test_monomodal_pair_uses_lncc_without_masking(fixed, moving):
    estimation = register(fixed, moving, transform="affine").summary["found"]
    assert (estimation["metric_used"], estimation["background_left_out"]) == ("cc", None)


@pytest.mark.parametrize("stripped_role", ["fixed", "moving"])
def test_scalp_is_not_aligned_to_a_skull_stripped_brain(moving, stripped_role):
    radius = np.linalg.norm(POINTS / [46, 56, 40], axis=-1)
    skull_and_scalp = 0.1 * ((radius > 1.03) & (radius < 1.13)) + 0.6 * ((radius >= 1.13) & (radius < 1.3))
    head = Image(moving.data + skull_and_scalp, GRID)
    brain = make_head_phantom(GRID, Affine(MATRIX))[0]
    if stripped_role == "fixed":
        result, expected, foreground = register(brain, head), Affine(MATRIX), brain
    else:
        result, expected, foreground = register(head, brain), Affine(MATRIX).inverse, moving
    assert result.summary["found"]["background_left_out"] == stripped_role
    assert compute_mean_error_mm(result.transform, expected, foreground) < 1


def test_ct_padding_is_ignored(fixed, moving):
    is_padding = np.linalg.norm(POINTS[..., :2], axis=-1) > 55
    arrays = (np.where(is_padding, -3024, 1500 * image.data - 1000).astype(np.int16) for image in (fixed, moving))
    transform = register(*(Image(array, GRID) for array in arrays)).transform
    assert compute_mean_error_mm(transform, apply_true_transform, Image(fixed.data * ~is_padding, GRID)) < 1


@pytest.mark.parametrize(("role", "expected_shift"), [("fixed", 7), ("moving", -7)])
def test_mask_selects_the_aligned_region(moving, role, expected_shift):
    is_shifted = POINTS[..., 0] > 12
    sheared = make_head_phantom(GRID, lambda points: points + np.where(is_shifted[..., None], [0, 7, 0], 0))[0]
    images = {"fixed": moving, "moving": moving} | {role: sheared}
    masked = register(**images, transform="rigid", **{f"{role}_mask": POINTS[..., 0] > 16}).transform
    expected = Affine(make_affine(shift=(0, expected_shift, 0)))
    assert compute_mean_error_mm(masked, expected, Image(moving.data * is_shifted, GRID)) < 0.5
    assert compute_mean_error_mm(register(**images, transform="rigid").transform, IDENTITY, moving) < 3.5


@pytest.mark.parametrize("role", ["fixed", "moving"])
def test_excluded_lesion_keeps_its_volume(moving, role):
    lesion = make_ball_mask([-12, 18, 5], 14)
    images = {"fixed": moving, "moving": moving} | {role: Image(np.where(lesion, 0.02, moving.data), GRID)}
    excluded = register(**images, aligned=True, **{f"{role}_exclude": lesion}).transform
    included = register(**images, aligned=True).transform
    assert abs(compute_mean_jacobian(excluded, lesion) - 1) < 0.05
    assert abs(compute_mean_jacobian(included, lesion) - 1) > 0.1


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"fixed_mask": np.zeros(GRID.shape)}, "^fixed mask: marks no voxel"),
        ({"moving_exclude": np.ones(GRID.shape)}, "masks exclude every voxel"),
        ({"fixed_mask": make_ball_mask(0, 20), "fixed_exclude": make_ball_mask(0, 30)}, "masks exclude every voxel"),
        ({"fixed_mask": np.ones((3, 3, 3))}, "^fixed mask: does not lie on the fixed image"),
    ],
)
def test_unusable_mask_is_rejected_with_its_cause(fixed, moving, masks, message):
    with pytest.raises(InputError, match=message):
        register(fixed, moving, **masks)


def test_initial_transform_reaches_a_rotation_outside_the_search(moving, tmp_path):
    expected = Affine(make_affine((0, 140, 30), (5, 0, 0)))
    fixed = make_head_phantom(GRID, expected)[0]
    initial = sitk.Euler3DTransform()
    initial.SetMatrix((LPS[:, None] * make_affine((3, 135, 30))[:3, :3] * LPS).ravel())
    initial.SetCenter((3, 2, 1))
    sitk.WriteTransform(initial, str(tmp_path / "initial.tfm"))
    transform = register(fixed, moving, init=tmp_path / "initial.tfm", transform="rigid").transform
    assert compute_mean_error_mm(transform, expected, fixed) < 0.2


@pytest.mark.parametrize("name", ["", "warp.nii.gz"])
def test_initial_deformation_is_continued(pair, saved_result, name):
    result = register(pair.fixed, pair.moving, init=saved_result / name)
    assert "affine" not in result.summary["seconds"]
    assert compute_mean_error_mm(result.transform, pair.truth, read_image(pair.fixed)) < 1


def contract_centre(points):
    return points * (1 - 0.04 * np.exp(-np.sum(points**2, -1, keepdims=True) / 30**2))


@pytest.fixture(scope="module")
def followup():
    return make_head_phantom(GRID, lambda points: contract_centre(apply_matrix(MATRIX, points)))[0]


@pytest.fixture(scope="module")
def baseline_to_followup(moving, followup):
    return register(moving, followup, same_subject=True).transform


def test_same_subject_is_inverse_consistent(moving, followup, baseline_to_followup):
    backward = register(followup, moving, same_subject=True).transform
    assert compute_mean_error_mm(lambda points: baseline_to_followup(backward(points)), IDENTITY, followup) < 0.05


def test_same_subject_has_a_rigid_linear_part(baseline_to_followup):
    assert np.linalg.svd(baseline_to_followup.linear.matrix[:3, :3], compute_uv=False) == pytest.approx(1, abs=1e-6)


def test_same_subject_measures_volume_change(baseline_to_followup):
    centre = make_ball_mask(0, 18)
    jacobians = [
        (contract_centre(point + 0.01 * np.eye(3)) - contract_centre(point)) / 0.01 for point in POINTS[centre]
    ]
    expected = 1 / np.linalg.det(jacobians).mean()
    assert compute_mean_jacobian(baseline_to_followup, centre) == pytest.approx(expected, abs=0.025)


@pytest.fixture
def series_command(fixed, moving, tmp_path):
    """The arguments that register a series of a blank volume and `moving`."""
    series = tmp_path / "series.nii"
    nib.Nifti1Image(np.stack([moving.data * 0, moving.data], -1), GRID.affine).to_filename(series)
    fixed_path = save_image(fixed, tmp_path / "fixed.nii")
    return ["register", fixed_path, series, "-o", tmp_path / "out", "--transform", "rigid", "--overwrite"]


def test_series_needs_a_valid_volume_index(run_failing_command, series_command):
    assert "--volume" in run_failing_command(*series_command)
    assert "from 0 to 1" in run_failing_command(*series_command, "--volume", 2)


def test_volume_selects_an_index_or_the_mean(run_cli, series_command, tmp_path):
    maxima = []
    for selector in ("1", "MEAN"):
        assert "moving_for_itk" in run_cli(*series_command, "--volume", selector)[1]
        maxima.append(read_image(tmp_path / "out/moved.nii.gz").data.max())
    assert maxima[0] == pytest.approx(2 * maxima[1], rel=0.01)
