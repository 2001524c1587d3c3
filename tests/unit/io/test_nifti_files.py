"""NIfTI and MGZ files, with nibabel and SimpleITK as the oracles."""

import gzip
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import LPS, make_grid, make_head_phantom

from voxwarp import InputError, InputWarning, read_image, write_image

GRID = make_grid((5, 6, 7), [1, -2, 3], (10, 20, 30))
DATA = np.arange(GRID.size, dtype=np.float32).reshape(GRID.shape)
VOXEL_OFFSET_BYTES = 352


def make_file_in_metres():
    file = nib.Nifti1Image(DATA, GRID.affine * [[1e-3], [1e-3], [1e-3], [1]])
    file.header.set_xyzt_units("meter")
    return file


FILE_FACTORIES = {
    "nifti2.nii": lambda: nib.Nifti2Image(DATA, GRID.affine),
    "big_endian.nii": lambda: nib.Nifti1Image(DATA, GRID.affine, nib.Nifti1Header(endianness=">")),
    "scaled.nii.gz": lambda: nib.Nifti1Image(DATA, GRID.affine, dtype=np.int16),
    "a.mgz": lambda: nib.MGHImage(DATA, GRID.affine),
    "UPPER.NII.GZ": lambda: nib.Nifti1Image(DATA, GRID.affine),
    "metres.nii": make_file_in_metres,
    "five_axes.nii": lambda: nib.Nifti1Image(DATA[..., None, None], GRID.affine),
}


@pytest.mark.parametrize("name", FILE_FACTORIES)
def test_format_variant_gives_the_same_image(tmp_path, name):
    FILE_FACTORIES[name]().to_filename(tmp_path / name)
    image = read_image(tmp_path / name)
    assert_allclose(image.data, DATA, atol=0.01)
    assert image.grid.matches(GRID)


@pytest.mark.parametrize("sform_code", [2, 0], ids=["conflicting_pixdim", "no_orientation"])
def test_inconsistent_header_is_read_as_in_itk_with_a_warning(tmp_path, sform_code):
    header = nib.Nifti1Header()
    header.set_data_shape((4, 5, 6))
    header.set_sform(np.diag([-1.0, -1, 1, 1]), sform_code)
    header["pixdim"][1:4] = 1.5, 1.5, 10
    nib.Nifti1Image(np.ones((4, 5, 6), np.float32), None, header).to_filename(path := tmp_path / "a.nii")
    with pytest.warns(InputWarning, match="ITK"):
        grid = read_image(path).grid
    assert_allclose(grid.to_world([1, 2, 3]), LPS * sitk.ReadImage(path).TransformIndexToPhysicalPoint([1, 2, 3]))


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nii", "a.mgz"])
def test_nibabel_reads_a_written_label_map(tmp_path, name):
    _, labels = make_head_phantom(make_grid((20, 21, 22), [5, -6, 4], (10, 0, 40)))
    write_image(labels, tmp_path / name)
    file = nib.load(tmp_path / name)
    assert_array_equal(file.dataobj, labels.data)
    assert_allclose(file.affine, labels.affine, atol=1e-4)
    assert file.get_data_dtype().kind == "i"


def test_flipped_bit_fails_the_gzip_checksum(tmp_path):
    content = nib.Nifti1Image(np.ones((20, 20, 20), np.float32), np.eye(4)).to_bytes()
    compressed = bytearray(gzip.compress(content, 0))
    compressed[-100] ^= 1
    (tmp_path / "a.nii.gz").write_bytes(compressed)
    with pytest.raises(InputError, match="corrupt"):
        read_image(tmp_path / "a.nii.gz")


def test_large_file_with_several_gzip_members_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("voxwarp.io.images.nifti.MAX_UNVERIFIED_BYTES", 0)
    data = np.arange(6000, dtype="f4").reshape(10, 20, 30)
    content = nib.Nifti1Image(data, np.eye(4)).to_bytes()
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(content[:9000]) + gzip.compress(content[9000:]))
    assert_array_equal(read_image(tmp_path / "a.nii.gz").data, data)


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files")
def test_one_volume_is_read_from_a_series_above_the_size_limit(tmp_path):
    volume = np.random.default_rng(0).integers(0, 255, (70, 70, 60), np.uint8)
    volume_count = 30000
    assert volume.size * volume_count > 2**33
    header = nib.Nifti1Header()
    header.set_data_shape((*volume.shape, volume_count))
    header.set_data_dtype(np.uint8)
    header.set_data_offset(VOXEL_OFFSET_BYTES)
    header.set_sform(np.eye(4), 1)
    with (tmp_path / "series.nii").open("wb") as file:
        file.write(header.binaryblock)
        file.seek(VOXEL_OFFSET_BYTES + (volume_count - 1) * volume.size)
        file.write(volume.tobytes("F"))
    assert_array_equal(read_image(tmp_path / "series.nii", volume=volume_count - 1).data, volume)
