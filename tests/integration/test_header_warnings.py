"""Header problems and label overlap reach the summary, the report and the verdict."""

import json

import nibabel as nib
import numpy as np
import pytest
from phantoms import make_grid, make_head_phantom, make_smooth_deformation, save_image

import voxwarp
from voxwarp import InputWarning, LabelMap

GRID = make_grid((60, 70), 2)
FIXED, FIXED_LABELS = make_head_phantom(GRID)
MOVING, MOVING_LABELS = make_head_phantom(GRID, make_smooth_deformation(2, flat=True))


def save_with_header(image, path, sform_code, pixdim):
    header = nib.Nifti1Header()
    header.set_data_shape(image.shape)
    header.set_sform(np.diag([1.0, 1, 1, 1]), sform_code)
    header["pixdim"][1:4] = pixdim
    nib.Nifti1Image(image.data, None, header).to_filename(path)
    return path


@pytest.mark.parametrize(
    ("sform_code", "warning", "verdict"), [(0, "no orientation", "check"), (2, "pixdim disagree", "ok")]
)
def test_header_warnings_are_stored_and_shown(run_cli, tmp_path, sform_code, warning, verdict):
    fixed = save_with_header(FIXED, tmp_path / "fixed.nii", sform_code, 2)
    moving = save_with_header(MOVING, tmp_path / "<b>moving.nii", sform_code, 2)
    status, _, stderr = run_cli("register", fixed, moving, "-o", tmp_path / "result")
    summary = json.loads((tmp_path / "result/summary.json").read_text())
    report = (tmp_path / "result/report.html").read_text("utf-8")
    assert (status, summary["verdict"]) == (0, verdict)
    assert report.count(warning) >= 2
    assert "<b>moving" not in report
    assert [warning in message for message in summary["warnings"]] == [True, True]
    assert stderr.count(warning) == 2


def test_image_that_was_read_earlier_keeps_its_warning(tmp_path):
    with pytest.warns(InputWarning, match="no orientation"):
        moving = voxwarp.read_image(save_with_header(MOVING, tmp_path / "moving.nii", 0, 2))
    summary = voxwarp.register(FIXED, moving).summary
    assert "moving image's header gives no orientation" in " ".join(summary["reasons"])
    assert "no orientation" in summary["warnings"][0]


def test_analyze_and_nrrd_without_orientation_are_reported(tmp_path):
    nib.AnalyzeImage(MOVING.data, np.diag([-2.0, 2, 2, 1])).to_filename(tmp_path / "moving.img")
    nrrd_header = "NRRD0004\ntype: float\ndimension: 2\nsizes: 60 70\nspacings: 2 2\nendian: little\nencoding: raw\n\n"
    (tmp_path / "fixed.nrrd").write_bytes(nrrd_header.encode() + FIXED.data.astype("<f4").tobytes("F"))
    reasons = voxwarp.register(tmp_path / "fixed.nrrd", tmp_path / "moving.img").summary["reasons"]
    assert sum("gives no orientation" in reason for reason in reasons) == 2


def test_valid_headers_give_no_warning(tmp_path):
    paths = save_image(FIXED, tmp_path / "fixed.nii"), save_image(MOVING, tmp_path / "moving.nii")
    result = voxwarp.register(*paths, labels=(FIXED_LABELS, MOVING_LABELS))
    assert (result.verdict, result.summary["warnings"]) == ("ok", [])


def test_dice_near_zero_gives_the_verdict_failed():
    values = np.unique(MOVING_LABELS.data)[1:]
    renumbering = np.zeros(values.max() + 1, np.int16)
    renumbering[values] = np.roll(values, 1)
    result = voxwarp.register(FIXED, MOVING, labels=(FIXED_LABELS, LabelMap(renumbering[MOVING_LABELS.data], GRID)))
    assert result.verdict == "failed"
    assert "Dice of only" in result.summary["reasons"][0]


def test_decrease_of_dice_gives_the_verdict_check():
    result = voxwarp.register(FIXED, MOVING, labels=(FIXED_LABELS, FIXED_LABELS))
    assert result.verdict == "check"
    assert "Dice fell from 1.00" in result.summary["reasons"][0]


@pytest.fixture
def labels(tmp_path):
    """The paths of two label maps that differ only in the label 777, which the second lacks."""
    data = FIXED_LABELS.data.copy()
    data[:2, :2] = 777
    return save_image(LabelMap(data, GRID), tmp_path / "a.nii"), save_image(FIXED_LABELS, tmp_path / "b.nii")


def test_evaluate_lists_unmatched_labels(run_cli, labels, tmp_path):
    assert "777" in run_cli("evaluate", "--labels", *labels, "-o", tmp_path / "scores.csv")[1]
    assert "dice,777,\n" in (tmp_path / "scores.csv").read_text()


def test_register_lists_unmatched_labels(labels):
    result = voxwarp.register(FIXED, FIXED, labels=labels, transform="rigid")
    assert result.summary["dice"]["unmatched_labels"] == {"fixed": [777], "moving": []}
    assert "not scored: 777" in result.report()
