"""`restrict` confines the deformation to voxel axes, as EPI distortion requires."""

import json

import numpy as np
import pytest
from phantoms import compute_mean_error_mm, make_grid, make_head_phantom, save_image

import voxwarp
from voxwarp import ArgumentError, Image

ANATOMICAL = make_head_phantom(make_grid())[0]
EPI_GRID = make_grid((44, 50, 38), 2.8, (14, -9, 20))
PHASE_DIRECTION = EPI_GRID.directions[:, 1]


def distort_points(points):
    """Map a point of the EPI volume to its true position, up to 6 mm away along the phase-encoding axis."""
    return points + 6 * np.exp(-((points - [0, 15, -10]) ** 2).sum(-1, keepdims=True) / 25**2) * PHASE_DIRECTION


EPI = Image(
    np.interp(make_head_phantom(EPI_GRID, distort_points)[0].data, [0, 0.1, 0.45, 1.3], [0, 0.6, 1, 0.1]), EPI_GRID
)


def compute_max_off_axis_mm(result):
    return np.abs(np.cross(result.transform.displacement, PHASE_DIRECTION)).max()


def test_distortion_of_the_fixed_image_is_recovered_along_its_oblique_axis():
    result = voxwarp.register(EPI, ANATOMICAL, aligned=True, restrict="Fixed: J")
    assert compute_max_off_axis_mm(result) < 1e-4
    uncorrected_error = compute_mean_error_mm(lambda points: points, distort_points, EPI)
    assert compute_mean_error_mm(result.transform, distort_points, EPI) < 0.6 * uncorrected_error


@pytest.fixture
def command(tmp_path):
    paths = save_image(ANATOMICAL, tmp_path / "t1.nii"), save_image(EPI, tmp_path / "sub-1_bold.nii.gz")
    return ["register", *paths, "-o", tmp_path / "result", "--restrict", "sidecar"]


def test_sidecar_supplies_the_axis_of_the_moving_image(run_cli, command, tmp_path):
    (tmp_path / "sub-1_bold.json").write_text(json.dumps({"PhaseEncodingDirection": "j-"}))
    assert run_cli(*command, "--aligned")[0] == 0
    result = voxwarp.load_result(tmp_path / "result")
    assert compute_max_off_axis_mm(result) < 1e-4
    assert np.abs(result.transform.displacement).max() > 3


@pytest.mark.parametrize(("text", "cause"), [(None, "No such file"), ("{", "not JSON"), ("{}", "no valid Phase")])
def test_unusable_sidecar_is_rejected_with_its_cause(run_failing_command, command, tmp_path, text, cause):
    if text:
        (tmp_path / "sub-1_bold.json").write_text(text)
    message = run_failing_command(*command)
    assert "sub-1_bold.json" in message
    assert cause in message


@pytest.mark.parametrize(
    "options", [{"restrict": "AP"}, {"restrict": 1}, {"restrict": "j", "transform": "rigid"}], ids=str
)
def test_invalid_restriction_is_rejected(options):
    with pytest.raises(ArgumentError, match="restrict"):
        voxwarp.register(ANATOMICAL, EPI, **options)
