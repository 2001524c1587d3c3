"""NIfTI outputs have the space code of the image that defines their grid."""

import nibabel as nib
import numpy as np
import pytest
from phantoms import make_grid, make_head_phantom

import voxwarp


def write_image(path, space_code):
    image = make_head_phantom(make_grid((16, 18, 14), 9, (5, 10, 15)))[0]
    file = nib.Nifti1Image(image.data, image.affine)
    file.set_sform(image.affine, space_code)
    file.to_filename(path)
    return path


def get_space_codes(path):
    header = nib.load(path).header
    return header["sform_code"], header["qform_code"]


@pytest.mark.parametrize("space_code", [2, 4])
def test_outputs_of_a_result_have_the_code_of_their_space(tmp_path, space_code):
    fixed = write_image(tmp_path / "fixed.nii", space_code)
    moving = write_image(tmp_path / "moving.nii", 3)
    voxwarp.register(fixed, moving, model=None, preset="fast").save(result := tmp_path / "result")
    voxwarp.apply(moving, result, tmp_path / "resampled.nii", spacing=12, force=True)
    voxwarp.apply(fixed, result, tmp_path / "inverse.nii", inverse=True, force=True)
    voxwarp.write_image(voxwarp.jacobian(result), tmp_path / "jacobian.nii")
    for name in ("result/moved.nii.gz", "result/warp.nii.gz", "resampled.nii", "jacobian.nii"):
        assert get_space_codes(tmp_path / name) == (space_code, space_code), name
    assert get_space_codes(tmp_path / "inverse.nii") == (3, 3)


def test_mni152_keyword_has_the_mni_code():
    assert voxwarp.to_nibabel(voxwarp.read_image("mni152")).header["sform_code"] == 4


def test_grid_without_orientation_is_written_as_scanner_space():
    with pytest.warns(voxwarp.InputWarning, match="no orientation"):
        image = voxwarp.read_image(nib.Nifti1Image(np.ones((2, 3, 4)), None))
    assert image.grid.space_code == 0
    assert voxwarp.to_nibabel(image).header["sform_code"] == 1
