"""Reading a file changes no state that the rest of the process can see."""

import logging
import re

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

import voxwarp
from voxwarp import InputError, read_image

IMAGE = sitk.GetImageFromArray(np.random.default_rng(0).integers(0, 999, (1, 40, 30), np.int16))


@pytest.mark.parametrize("is_compressed", [False, True])
def test_corrupt_metaimage_files_print_nothing(tmp_path, capfd, is_compressed):
    sitk.WriteImage(IMAGE, header_path := tmp_path / "a.mhd", useCompression=is_compressed)
    (data_path,) = tmp_path.glob("a.*raw")
    header = header_path.read_text()
    data_path.write_bytes(data_path.read_bytes()[:-10])
    for variant in (header, header.replace("DimSize", "Size"), re.sub(r"a\.z?raw", "missing.raw", header)):
        header_path.write_text(variant)
        with pytest.raises(InputError, match=r"a\.mhd"):
            read_image(header_path)
    assert capfd.readouterr().err == ""


def test_directory_without_dicom_files_prints_nothing(tmp_path, capfd):
    sitk.WriteImage(IMAGE, tmp_path / "a.mhd")
    with pytest.raises(InputError, match="no DICOM images"):
        read_image(tmp_path)
    assert capfd.readouterr().err == ""


def test_nibabel_logger_is_filtered_only_while_reading(tmp_path, caplog):
    logger = nib.imageglobals.logger
    caplog.set_level(logging.WARNING, logger.name)
    voxwarp.write_image(read_image(np.ones((4, 4, 4))), path := tmp_path / "a.nii")
    content = bytearray(path.read_bytes())
    content[70:72] = b"\x07\x07"  # An unknown data type code
    path.write_bytes(content)
    with pytest.raises(InputError, match="corrupt"):
        read_image(path)
    logger.warning("the caller's message")
    assert caplog.messages == ["the caller's message"]


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("image_class", [nib.AnalyzeImage, nib.Nifti1Pair])
def test_compressed_pair_is_read_without_an_unraisable_exception(tmp_path, image_class):
    data = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    image_class(data, np.eye(4)).to_filename(path := tmp_path / "a.img.gz")
    assert np.array_equal(read_image(path).data, data)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("image_class", [nib.AnalyzeImage, nib.Nifti1Pair])
def test_missing_compressed_header_is_named_without_an_unraisable_exception(tmp_path, image_class):
    image_class(np.ones((2, 3, 4), np.int16), np.eye(4)).to_filename(path := tmp_path / "a.img.gz")
    (tmp_path / "a.hdr.gz").unlink()
    with pytest.raises(InputError, match=r"a\.hdr\.gz"):
        read_image(path)
