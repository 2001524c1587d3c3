"""Invalid files and options given to the command `register`."""

import nibabel as nib
import numpy as np
import pytest


def write_invalid_image(defect, valid_path, path):
    """Write a copy of the image at `valid_path` that has the given `defect`."""
    if defect == "truncated":
        path.write_bytes(valid_path.read_bytes()[:-2000])
    elif defect == "text":
        path.write_text("not an image" * 99)
    elif defect == "empty":
        path.touch()
    elif defect != "missing":
        image = nib.load(valid_path)
        values = image.get_fdata(dtype=np.float32)
        header = image.header.copy()
        if defect == "singular":
            header["srow_y"] = header["srow_x"]
            header["qform_code"] = 0
        values_by_defect = {
            "4-D": np.stack([values] * 3, -1),
            "constant": np.full_like(values, 2),
            "nan": np.full_like(values, np.nan),
            "slice": values[:, :, 20],
            "singular": values,
        }
        nib.Nifti1Image(values_by_defect[defect], None, header).to_filename(path)


@pytest.mark.parametrize(
    ("defect", "cause"),
    [
        ("missing", "no such file"),
        ("truncated", "corrupt"),
        ("text", "corrupt"),
        ("empty", "corrupt"),
        ("4-D", "3 volumes"),
        ("constant", "same value"),
        ("nan", "same value or none"),
        ("singular", "singular"),
        ("slice", "one is a slice"),
    ],
)
def test_invalid_image_gives_one_line_and_no_output(run_failing_command, pair, tmp_path, defect, cause):
    path = tmp_path / "invalid.nii.gz"
    write_invalid_image(defect, pair.moving, path)
    message = run_failing_command("register", pair.fixed, path, "-o", tmp_path / "new" / "result")
    assert path.name in message
    assert cause in message
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    "options",
    [
        "--smoothness nan",
        "--smoothness -1",
        "--no-refine",
        "--aligned --transform rigid",
        "--preset slow",
        "--threads 0",
    ],
)
def test_invalid_option_is_named_in_one_line(run_failing_command, pair, tmp_path, options):
    arguments = options.split()
    message = run_failing_command("register", pair.fixed, pair.moving, "-o", tmp_path / "result", *arguments)
    assert arguments[0].strip("-") in message
