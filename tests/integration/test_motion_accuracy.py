"""`correct_motion` recovers known motion, also from series with the usual faults."""

import nibabel as nib
import numpy as np
import pytest
from motion_series import NOISE_SD, SERIES_GRID, compute_errors_mm, make_random_walk, make_series
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import compute_voxel_centres, make_affine, make_grid, make_head_phantom, make_smooth_deformation

import voxwarp
from voxwarp import InputWarning

MATRICES = make_random_walk(6)
MAX_ERROR_MM = 0.1


@pytest.fixture(scope="module")
def clean_series():
    return make_series(MATRICES)


@pytest.fixture
def series(clean_series):
    return clean_series.copy()


def correct_array(series, grid=SERIES_GRID, **options):
    return voxwarp.correct_motion(series, affine=grid.affine, **options)


@pytest.mark.parametrize("reference", ["mean", 0, 4])
def test_rigid_motion_is_recovered(series, reference):
    result = correct_array(series, reference=reference)
    assert compute_errors_mm(result.transforms, MATRICES).max() < MAX_ERROR_MM
    for transform in result.transforms:
        assert_allclose(transform.matrix[:3, :3] @ transform.matrix[:3, :3].T, np.eye(3), atol=1e-12)
    assert result.summary["temporal_snr_after"] > result.summary["temporal_snr_before"]


def test_reference_volume_is_unchanged(series):
    result = correct_array(series, reference=4)
    assert_array_equal(result.transforms[4].matrix, np.eye(4))
    assert_allclose(result.corrected[..., 4], series[..., 4], atol=0.01)


def test_mean_reference_is_sharp_and_has_less_noise(series):
    result = correct_array(series)
    expected = 1000 * make_head_phantom(SERIES_GRID, result.transforms[0])[0].data
    assert np.median(np.abs(result.reference.data - expected)) < 0.5 * np.median(np.abs(series[..., 0] - expected))
    assert np.percentile(np.abs(result.reference.data - expected), 99) < np.percentile(
        np.abs(series.mean(3) - expected), 99
    )


def test_jumps_are_recovered():
    jump = make_affine((6, -6, 6), (6, 6, -6))
    matrices = [np.eye(4), jump, jump, np.linalg.inv(jump), np.eye(4)]
    assert compute_errors_mm(correct_array(make_series(matrices), reference=0).transforms, matrices).max() < 0.15


@pytest.mark.parametrize("reference", ["mean", 0])
def test_changes_of_contrast_do_not_bias_the_motion(reference):
    def change_contrast(index, values):
        return np.interp(values, [0, 0.3, 0.5, 0.8, 1.2], [0, 0.2, 0.35, 0.15, 0.02]) if index % 3 else values

    result = correct_array(make_series(MATRICES, change_contrast=change_contrast), reference=reference)
    assert compute_errors_mm(result.transforms, MATRICES).max() < 0.3


def test_drift_spikes_signal_loss_and_missing_voxels_barely_change_the_motion(series):
    series *= np.linspace(1, 3, 6) * np.linspace(1, 1.5, len(series))[:, None, None, None] ** np.linspace(0, 1, 6)
    series[:, :, 8, 1] += 3000 * np.sin(np.arange(len(series)))[:, None]
    series[15, 20, 9, 2] = 1e9
    series[:, :, 5, 3] *= 0.1
    series[10:14, 20, 9, 4] = np.nan, np.inf, -np.inf, np.nan
    result = correct_array(series)
    assert compute_errors_mm(result.transforms, MATRICES).max() < 0.2
    assert np.isfinite(result.corrected).all()


@pytest.mark.parametrize("blank", ["zeros", "constant", "nan", "noise"])
def test_blank_volume_is_reported_and_does_not_disturb_the_others(series, blank):
    noise = np.random.default_rng(2).normal(0, NOISE_SD, series.shape[:3])
    series[..., 3] = {"zeros": 0, "constant": 123.4, "nan": np.nan, "noise": noise}[blank]
    with pytest.warns(InputWarning, match=r"1 of 6 volumes \(3\) are blank"):
        result = correct_array(series)
    assert np.delete(compute_errors_mm(result.transforms, MATRICES), 3).max() < MAX_ERROR_MM
    assert_array_equal(result.transforms[3].matrix, result.transforms[2].matrix)
    reasons = {outlier["volume"]: outlier["reasons"] for outlier in result.summary["outliers"]}
    assert "not_aligned" in reasons[3]


def test_affine_motion_is_recovered():
    matrices = [np.eye(4), make_affine((1, 2, 0), (1, 0, 1), (1.03, 0.98, 1)), make_affine(scale=(1, 1.04, 0.98))]
    matrices[2][0, 1] = 0.03
    series = make_series(matrices)
    assert compute_errors_mm(correct_array(series, transform="affine").transforms, matrices).max() < 0.15
    assert compute_errors_mm(correct_array(series).transforms, matrices).max() > 0.5


@pytest.mark.parametrize("shape", [(50, 60, 1), (50, 60, 4)])
def test_slices_and_thin_slabs_are_corrected(shape):
    grid = make_grid(shape, (2.4, 2.4, 4))
    matrices = [make_affine((0, 0, step), (step, -0.5 * step, 0)) for step in (0, 0.5, 1, 6)]
    result = correct_array(make_series(matrices, grid), grid)
    assert compute_errors_mm(result.transforms, matrices, grid).max() < 0.15


def test_mask_selects_the_object_to_follow():
    shifted = make_affine(shift=(0, 1.5, 0))
    series = make_series([np.eye(4), shifted])
    series[17:, ..., 1] = make_series([np.eye(4), np.eye(4)])[17:, ..., 1]
    for region, expected in ((slice(0, 13), shifted), (slice(21, None), np.eye(4))):
        mask = np.zeros(series.shape[:3], bool)
        mask[region] = series[region, ..., 0] > 200
        result = correct_array(series, mask=mask, reference=0)
        assert compute_errors_mm(result.transforms, [np.eye(4), expected]).max() < 0.2


def test_reference_image_defines_the_position_and_the_grid(series):
    grid = make_grid((44, 52, 40), 2.4, (0, 0, 90), (15, 0, 0))
    offset = make_affine((3, 0, -4), (15, -5, 3))
    reference, _ = make_head_phantom(grid, voxwarp.Affine(offset).inverse)
    result = correct_array(series, reference=reference)
    assert result.corrected.shape == (*grid.shape, 6)
    points = compute_voxel_centres(grid)[reference.data > 0.2]
    assert np.abs(result.transforms[0](points) - voxwarp.Affine(offset).inverse(points)).max() < 0.3


def test_deformable_motion_is_recovered_without_drift():
    grid = make_grid((60, 70, 1), 2)
    deformations = [make_smooth_deformation(size, flat=True) for size in (0, 2, 4, 2, 0)]
    series = np.stack([make_head_phantom(grid, deformation)[0].data for deformation in deformations], -1)
    result = correct_array(series, grid, transform="deformable")
    points = compute_voxel_centres(grid)[series[..., 0] > 0.2]
    errors_mm = [
        np.linalg.norm(deformation(transform(points)) - points, axis=1).mean()
        for deformation, transform in zip(deformations, result.transforms, strict=True)
    ]
    assert max(errors_mm) < 1
    assert errors_mm[-1] < 0.2
    assert not result.confounds["folded_percent"].any()
    assert result.confounds["sd_log_j"].argmax() == 2


def test_result_does_not_depend_on_the_thread_count_or_the_batch_size(series, monkeypatch):
    expected = correct_array(series, threads=1)
    monkeypatch.setattr("voxwarp.motion.streaming._BATCH_VOXELS", 1)
    monkeypatch.setattr("voxwarp.motion.job._MAX_CACHED_VOXELS", 1)
    actual = correct_array(series, threads=3)
    assert_array_equal(actual.corrected, expected.corrected)
    assert_array_equal(list(actual.confounds.values()), list(expected.confounds.values()))


def test_nibabel_series_gives_a_nibabel_series_and_is_not_modified(series, clean_series):
    image = nib.Nifti1Image(series, SERIES_GRID.affine)
    image.header.set_zooms((*SERIES_GRID.spacing, 0.8))
    result = voxwarp.correct_motion(image)
    assert result.corrected.header.get_zooms()[3] == pytest.approx(0.8)
    assert_allclose(result.corrected.affine, SERIES_GRID.affine, atol=1e-5)
    assert_allclose(result.corrected.get_fdata(), correct_array(series).corrected, atol=0.1)
    assert_allclose(voxwarp.apply(image, result, interpolation="cubic").dataobj, result.corrected.dataobj, atol=0.01)
    assert_array_equal(series, clean_series)
