"""Motion parameters, outliers, temporal statistics and b-vectors, against SciPy and NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from phantoms import make_affine, make_grid
from scipy.spatial.transform import Rotation

from voxwarp import Grid, Image, InputError
from voxwarp.motion.bvecs import read_bvecs, rotate_bvecs
from voxwarp.motion.confounds import compute_confounds, find_outliers
from voxwarp.motion.statistics import TemporalStatistics


def test_parameters_are_euler_angles_about_the_centre_and_displacement_is_powers():
    parameters = np.random.default_rng(0).normal(0, [2, 2, 2, 0.2, 0.2, 0.2], (5, 6))
    centre = np.array([10.0, -20, 30])
    matrices = np.tile(np.eye(4), (5, 1, 1))
    matrices[:, :3, :3] = Rotation.from_euler("xyz", parameters[:, 3:]).as_matrix() @ np.diag([1.1, 0.9, 1])
    matrices[:, :3, 3] = parameters[:, :3] + centre - matrices[:, :3, :3] @ centre
    *actual, displacements, _ = compute_confounds(matrices, centre, np.ones(5)).values()
    assert_allclose(np.transpose(actual), parameters, atol=1e-12)
    assert_allclose(displacements, [np.nan, *(np.abs(np.diff(parameters, axis=0)) @ [1, 1, 1, 50, 50, 50])])


@pytest.mark.parametrize("is_linear", [True, False])
def test_outliers_name_their_reasons(is_linear):
    confounds = {
        "framewise_displacement": np.array([np.nan, 0.1, 0.6, 0.1, 0.1]),
        "dvars": np.array([np.nan, 20, 21, 22, 50]),
    }
    outliers = find_outliers(confounds, [False, True, True, True, False], is_linear)
    expected = {0: ["not_aligned"], 4: ["not_aligned", "dvars"]} | (
        {2: ["framewise_displacement"]} if is_linear else {}
    )
    assert {outlier.index: outlier.reasons for outlier in outliers} == expected


def accumulate_statistics(series, mask):
    grid = Grid(mask.shape, np.eye(4))
    statistics = TemporalStatistics(Image(series[0], grid), Image(mask, grid), len(series), fill=0)
    for volume in series:
        statistics.add_volume(Image(volume, grid))
    return statistics


def test_statistics_match_numpy_on_a_large_offset():
    rng = np.random.default_rng(0)
    series = rng.normal(30_000, 5, (40, 5, 6, 7)).astype(np.float32)
    mask = rng.random(series.shape[1:]) < 0.5
    statistics = accumulate_statistics(series, mask)
    values = series[:, mask].astype(np.float64)
    assert_allclose(statistics.build_snr_map().data[mask], values.mean(0) / values.std(0), rtol=1e-4)
    scaled_changes = np.diff(values, axis=0) * 1000 / np.median(values.mean(0))
    assert_allclose(statistics.compute_dvars(), [np.nan, *np.sqrt((scaled_changes**2).mean(1))], rtol=1e-4)


def test_dvars_ignores_voxels_outside_the_field_of_view_but_not_a_blank_volume():
    series = np.full((5, 4, 4, 4), 500, np.float32)
    series[1, 0] = 0
    series[2, 1] = np.nan
    series[4] = 0
    dvars = accumulate_statistics(series, np.ones((4, 4, 4), bool)).compute_dvars()
    assert dvars[1:4].tolist() == [0, 0, 0]
    assert dvars[4] > 1000


@pytest.mark.parametrize("x_spacing", [2, -2])
def test_bvecs_follow_the_head_for_either_storage_order(x_spacing):
    """In FSL's convention, the first component points left for both orders."""
    grid = Grid((4, 4, 4), np.diag([x_spacing, 2, 2, 1]))
    # The head turns to its left, so that its right side faces a gradient that points anterior.
    rotation = make_affine((0, 0, 90))[None, :3, :3]
    assert_allclose(rotate_bvecs(np.array([[0.0], [1], [0]]), rotation, grid, grid)[:, 0], [-1, 0, 0], atol=1e-12)


def test_bvecs_are_expressed_along_the_axes_of_the_reference():
    actual = rotate_bvecs(np.array([[0.0], [1], [0]]), np.eye(3)[None], make_grid(), make_grid(degrees=(90, 0, 0)))
    assert_allclose(actual[:, 0], [0, 0, -1], atol=1e-12)


@pytest.mark.parametrize(
    "text", ["0 1\n0 0\n0 -0.5\n", "\ufeff0\t1 \r\n0\t0\r\n0\t-.5\r\n\r\n", "# x, y, z\nnan,NaN,nan\n1, 0, -5e-1"]
)
def test_bvec_files_are_read_as_users_save_them(tmp_path, text):
    (tmp_path / "dwi.bvec").write_text(text, "utf-8", newline="")
    assert read_bvecs(tmp_path / "dwi.bvec", 2).tolist() == [[0, 1], [0, 0], [0, -0.5]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [("0 1000", "has shape"), ("", "has shape"), ("0 1\n0\n0 1", "equal length"), ("0 1\n0 0\n0 inf", "infinite")],
)
def test_invalid_bvec_files_are_rejected(tmp_path, text, cause):
    (tmp_path / "dwi.bvec").write_text(text)
    with pytest.raises(InputError, match=f"dwi.bvec: .*{cause}"):
        read_bvecs(tmp_path / "dwi.bvec", 2)
