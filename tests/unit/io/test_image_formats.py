"""Each image format gives the voxels and the geometry that its own library gives."""

from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import LPS, make_grid, make_head_phantom, save_image

from voxwarp import InputError, read_image, read_labels

GRID = make_grid((12, 13, 14), [7, 8, 6], (10, 20, 30), (4, 5, 6))
VOXELMORPH_SHAPE = (160, 192, 224)


@pytest.fixture
def itk_image(tmp_path):
    path = save_image(make_head_phantom(GRID)[0], tmp_path / "source.nii")
    return sitk.Cast(sitk.ReadImage(path) * 1000, sitk.sitkInt16)


def assert_matches_itk_image(image, itk_image):
    assert_array_equal(image.data, sitk.GetArrayFromImage(itk_image).T)
    for voxel in ([0, 0, 0], [3, 5, 7]):
        assert_allclose(image.grid.to_world(voxel), LPS * itk_image.TransformIndexToPhysicalPoint(voxel), atol=1e-3)


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr", "a.mha", "a.mhd"])
def test_nrrd_and_metaimage_match_simpleitk(itk_image, tmp_path, name):
    sitk.WriteImage(itk_image, tmp_path / name, useCompression=True)
    assert_matches_itk_image(read_image(tmp_path / name), itk_image)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_truncated_file_is_rejected_with_nothing_on_standard_error(itk_image, tmp_path, capfd, name, is_compressed):
    sitk.WriteImage(itk_image, path := tmp_path / name, useCompression=is_compressed)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(InputError, match=r"corrupt|truncated"):
        read_image(path)
    assert capfd.readouterr().err == ""


def test_simpleitk_image_keeps_its_geometry(itk_image):
    assert_matches_itk_image(read_image(itk_image), itk_image)


def test_antspy_image_keeps_its_geometry(itk_image):
    # ANTsPy has no build for this Python, so this is a fake of its image: ITK's geometry with an (X, Y, Z) array.
    antspy_image = SimpleNamespace(
        spacing=itk_image.GetSpacing(),
        origin=itk_image.GetOrigin(),
        direction=np.reshape(itk_image.GetDirection(), (3, 3)),
        components=1,
        numpy=lambda: sitk.GetArrayFromImage(itk_image).T,
    )
    assert_matches_itk_image(read_image(antspy_image), itk_image)


def test_npz_image_has_voxelmorphs_geometry(tmp_path):
    np.savez(tmp_path / "a.npz", vol=np.full(VOXELMORPH_SHAPE, 0.5, np.float16))
    assert_array_equal(read_image(tmp_path / "a.npz").affine[:3], [[-1, 0, 0, 80], [0, 0, 1, -112], [0, -1, 0, 96]])


def test_npz_has_the_image_in_vol_and_the_label_map_in_seg(tmp_path):
    np.savez(tmp_path / "a.npz", vol=np.full((4, 5, 6), 0.5), seg=np.ones((4, 5, 6), np.uint8))
    assert_array_equal(read_image(tmp_path / "a.npz").data, 0.5)
    assert_array_equal(read_labels(tmp_path / "a.npz").data, 1)


def test_npz_with_pickled_objects_is_rejected(tmp_path):
    np.savez(tmp_path / "a.npz", np.array([print]))
    with pytest.raises(InputError, match="corrupt"):
        read_image(tmp_path / "a.npz")


def list_sample_files(data, *patterns):
    return [path for pattern in patterns for path in (data / "formats").rglob(pattern)]


@pytest.mark.filterwarnings("ignore::voxwarp.InputWarning")
def test_real_files_match_their_own_library(data):
    itk_paths = list_sample_files(data, "*.nrrd", "*.nhdr", "*.mha")
    nibabel_paths = list_sample_files(data, "*.nii", "*.nii.gz", "*.mg[hz]", "*.hdr.gz")
    assert len(itk_paths) + len(nibabel_paths) > 20
    for path in itk_paths:
        assert_matches_itk_image(read_image(path, volume=0), sitk.ReadImage(path))
    for path in nibabel_paths:
        image = read_image(path, volume=0)
        file = nib.load(path)
        assert_allclose(image.affine, file.affine, atol=1e-4, err_msg=path.name)
        assert_allclose(image.data, file.get_fdata().reshape(*image.shape, -1)[..., 0], rtol=1e-6)
