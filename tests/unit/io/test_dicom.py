"""DICOM files and series, against their known geometry, pydicom and dcm2niix."""

import shutil
import subprocess
from pathlib import Path
from unittest.mock import Mock

import imagecodecs
import nibabel as nib
import numpy as np
import pydicom
import pytest
from dicom_files import (
    AXES,
    DIRECTIONS,
    ORIGIN,
    VOLUMES,
    build_data_set,
    build_enhanced,
    build_item,
    format_decimals,
    get_plane_attributes,
    get_position,
    save_data_set,
    write_mosaics,
    write_series,
)
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import LPS
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_color_lut, apply_modality_lut, pack_bits

from voxwarp import InputError, InputWarning, read_image, read_labels
from voxwarp.io.identity import DigestCache
from voxwarp.io.images.conversion import ReadOptions
from voxwarp.io.images.dicom.headers import DataSet
from voxwarp.io.images.dispatch import open_image
from voxwarp.io.images.series import open_series
from voxwarp.io.pair_table import read_pairs

TILTED_AXES = np.column_stack([AXES[:, :2], AXES[:, 2] + 0.09 * DIRECTIONS[:, 1]])
SAGITTAL_AXES = np.array([[0, 0, 2], [0.5, 0, 0], [0, -0.5, 0]])  # Left-handed, as in Siemens' sagittal mosaics
PYDICOM_SAMPLES = Path(pydicom.__file__).parent / "data/test_files"


def read_volumes(path):
    """Return the (volume, slice, row, column) values of `path`, and its grid."""
    stored = open_image(path, "", ReadOptions())
    return np.array([volume.data.T for volume in stored.read_volumes()]), stored.grid


def assert_has_volumes(path, expected, axes=AXES):
    volumes, grid = read_volumes(path)
    assert_allclose(volumes, expected, rtol=1e-6, strict=False)
    assert volumes.shape == expected.shape
    assert_allclose(grid.affine[:3], np.c_[axes, ORIGIN] * np.reshape(LPS, (3, 1)), atol=1e-5)


def write_enhanced_series(directory):
    """Write `VOLUMES` as one file whose frames are shuffled."""
    volume_indices, slice_indices = np.divmod(np.random.default_rng(0).permutation(12), 4)
    groups = [
        {"FrameContentSequence": {"DimensionIndexValues": [1, int(slice_index) + 1, int(volume_index) + 1]}}
        for volume_index, slice_index in zip(volume_indices, slice_indices, strict=True)
    ]
    data_set = build_enhanced(VOLUMES[volume_indices, slice_indices], slice_indices, groups)
    return save_data_set(data_set, directory / "IM_0001")


@pytest.mark.parametrize(
    "syntax",
    [
        uid.ExplicitVRLittleEndian,
        uid.ImplicitVRLittleEndian,
        uid.ExplicitVRBigEndian,
        uid.DeflatedExplicitVRLittleEndian,
    ],
)
def test_slices_are_sorted_into_volumes(tmp_path, syntax):
    assert_has_volumes(write_series(tmp_path, VOLUMES, syntax=syntax, RepetitionTime=2500), VOLUMES)
    assert open_series(tmp_path).layout.time_step == 2.5
    assert_array_equal(read_image(tmp_path, volume=2).data.T, VOLUMES[2])


def test_gantry_tilt_gives_a_sheared_grid(tmp_path):
    assert_has_volumes(write_series(tmp_path, axes=TILTED_AXES), VOLUMES[:1], TILTED_AXES)


@pytest.mark.parametrize(
    ("slopes", "intercept", "dtype"),
    [([1, 0.0005, 2.5, 100], 0, "f4"), ([1] * 4, -1024, "i2"), ([1, 1, 1, 100], 0, "i4")],
)
def test_each_slice_has_its_own_rescaling(tmp_path, slopes, intercept, dtype):
    def set_slope(data_set, index):
        data_set.RescaleSlope = slopes[index]

    write_series(tmp_path, edit=set_slope, RescaleIntercept=intercept, BitsStored=12, HighBit=11)
    assert_has_volumes(tmp_path, VOLUMES[:1] * np.reshape(slopes, (4, 1, 1)) + intercept)
    assert read_image(tmp_path).data.dtype == dtype


def test_enhanced_frames_are_sorted_into_volumes(tmp_path):
    assert_has_volumes(write_enhanced_series(tmp_path), VOLUMES)


def test_each_enhanced_frame_has_its_own_rescaling(tmp_path):
    groups = [{"PixelValueTransformationSequence": {"RescaleSlope": 0.5 + index}} for index in range(4)]
    path = save_data_set(build_enhanced(VOLUMES[0], range(4), groups), tmp_path / "a.img")
    assert_has_volumes(path, VOLUMES[:1] * np.reshape([0.5, 1.5, 2.5, 3.5], (4, 1, 1)))


@pytest.mark.parametrize("axes", [AXES, SAGITTAL_AXES])
def test_mosaics_are_split_into_slices(tmp_path, axes):
    assert_has_volumes(write_mosaics(tmp_path, VOLUMES[:, :3], axes), VOLUMES[:, :3], axes)


def test_mosaics_at_different_positions_are_rejected(tmp_path):
    data_set = pydicom.dcmread(path := write_mosaics(tmp_path, VOLUMES[:2], AXES) / "1.IMA")
    data_set.ImagePositionPatient = get_position(9)
    data_set.save_as(path)
    with pytest.raises(InputError, match="differ in position"):
        read_image(tmp_path)


@pytest.mark.skipif(not shutil.which("dcm2niix"), reason="needs dcm2niix")
@pytest.mark.parametrize(
    "write_files",
    [
        lambda directory: write_series(directory, VOLUMES, RescaleSlope=2, RescaleIntercept=-5),
        lambda directory: write_mosaics(directory, VOLUMES[:, :3, :, :6], DIRECTIONS * [0.5, 0.5, 2]),
        lambda directory: write_mosaics(directory, VOLUMES[:, :3, :, :6], SAGITTAL_AXES),
        lambda directory: save_data_set(build_enhanced(VOLUMES[0], range(4), [{}] * 4), directory / "a.dcm"),
    ],
    ids=["classic", "mosaic", "sagittal_mosaic", "enhanced"],
)
def test_series_matches_dcm2niix(tmp_path, write_files):
    write_files(directory := tmp_path / "dicom")
    subprocess.run(["dcm2niix", "-z", "n", "-f", "a", "-o", tmp_path, directory], check=True, capture_output=True)
    expected = nib.as_closest_canonical(nib.load(tmp_path / "a.nii"))
    volumes, grid = read_volumes(directory)
    actual = nib.as_closest_canonical(nib.Nifti1Image(volumes.T, grid.affine))
    assert_array_equal(actual.get_fdata().squeeze(), expected.get_fdata())
    assert_allclose(actual.affine, expected.affine, atol=1e-4)


@pytest.mark.parametrize("first_offset", [0, 7])
def test_rt_dose_is_scaled_and_positioned(tmp_path, first_offset):
    data_set = build_data_set(
        VOLUMES[0] * np.uint32(10**6),
        **get_plane_attributes(),
        SOPClassUID=uid.RTDoseStorage,
        ImagePositionPatient=get_position(3),
        GridFrameOffsetVector=format_decimals(first_offset - 2 * np.arange(4)),
        DoseGridScaling="1e-8",
    )
    assert_has_volumes(save_data_set(data_set, tmp_path / "a.dcm"), VOLUMES[:1, ::-1] / 100)


def test_nuclear_medicine_frames_are_slices(tmp_path):
    plane = get_plane_attributes()
    detector = build_item(
        ImageOrientationPatient=plane.pop("ImageOrientationPatient"), ImagePositionPatient=get_position(3)
    )
    data_set = build_data_set(
        VOLUMES[0], **plane, DetectorInformationSequence=[detector], SliceVector=[1, 2, 3, 4], SpacingBetweenSlices=-2
    )
    assert_has_volumes(save_data_set(data_set, tmp_path / "a.dcm"), VOLUMES[:1, ::-1])


@pytest.mark.parametrize("overlaps", [False, True])
def test_segmentation_gives_labels_or_a_volume_for_each_segment(tmp_path, overlaps):
    expected = np.zeros((2, 6, 3, 5), np.uint8)  # Its frames do not end at byte boundaries.
    expected[0, [0, 2], :2] = 1
    expected[1, [2, 5], 1 if overlaps else 2] = 4
    segment_indices, slice_indices = np.nonzero(expected.any((2, 3)))
    frames = expected[segment_indices, slice_indices]
    groups = [{"SegmentIdentificationSequence": {"ReferencedSegmentNumber": int(frame.max())}} for frame in frames]
    attributes = {"SOPClassUID": uid.SegmentationStorage, "Modality": "SEG", "SegmentationType": "BINARY"}
    attributes |= {"BitsAllocated": 1, "BitsStored": 1, "HighBit": 0, "PixelData": pack_bits(frames > 0)}
    path = save_data_set(build_enhanced(frames, slice_indices, groups, **attributes), tmp_path / "a.dcm")
    assert_has_volumes(path, expected if overlaps else expected.sum(0, keepdims=True))
    if not overlaps:
        assert read_image(path).header_info.declares_labels
        assert_array_equal(read_labels(path).data.T, expected.sum(0))


ENCODERS = {
    uid.JPEGLosslessSV1: lambda pixels: imagecodecs.jpeg8_encode(pixels, lossless=True, bitspersample=12),
    uid.JPEGLSLossless: imagecodecs.jpegls_encode,
    uid.JPEG2000Lossless: lambda pixels: imagecodecs.jpeg2k_encode(pixels, codecformat="j2k", bitspersample=12),
    uid.HTJ2KLossless: imagecodecs.htj2k_encode,
}


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
def test_compressed_frames_keep_their_sign(tmp_path, syntax):
    values = VOLUMES[0].astype(np.int16) - 2000
    fragments = encapsulate(list(map(ENCODERS[syntax], values.view(np.uint16) & 0xFFF)), 2, has_bot=False)
    data_set = build_enhanced(values, range(4), [{}] * 4, syntax=syntax, PixelData=fragments, BitsStored=12, HighBit=11)
    assert_has_volumes(save_data_set(data_set, tmp_path / "a.dcm"), values[None])


@pytest.mark.parametrize(
    "name",
    [
        *("CT_small", "MR_small_RLE", "MR_small_jp2klossless", "J2K_pixelrep_mismatch", "liver_1frame"),
        *("SC_rgb_rle_16bit", "SC_rgb_jpeg_dcmtk", "SC_rgb_dcmtk_+eb+cr", "SC_ybr_full_422_uncompressed"),
        *("ExplVR_BigEnd", "examples_palette", "image_dfl"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_pydicoms_sample_files_match_pydicom(name):
    data_set = pydicom.dcmread(path := PYDICOM_SAMPLES / f"{name}.dcm")
    apply_table = apply_color_lut if name == "examples_palette" else apply_modality_lut
    expected = np.atleast_3d(apply_table(data_set.pixel_array, data_set))
    assert_array_equal(np.moveaxis(read_volumes(path)[0][:, 0], 0, 2), expected)


def shift_slice(offset_voxels):
    def edit(data_set, index):
        if index == 2:
            data_set.ImagePositionPatient = format_decimals(ORIGIN + AXES @ np.add(offset_voxels, [0, 0, 2]))

    return edit


def rotate_slice(data_set, index):
    if index == 3:
        data_set.update(get_plane_attributes(AXES @ [[1, -0.032, 0], [0.0125, 1, 0], [0, 0, 1]]))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (
            shift_slice([0, 0, 0.06]),
            r"uneven: their spacing ranges from 1\.88 to 2\.12 mm\. \S+IM1_3_2 is 0\.06 voxels",
        ),
        (shift_slice([0, 0, 2]), "missing or uneven"),
        (shift_slice([0, 0, 1]), "missing"),
        (shift_slice([0.06, 0, 0]), "shifted"),
        (rotate_slice, "orientation"),
    ],
)
def test_slice_that_is_off_the_grid_is_rejected_with_the_cause(tmp_path, edit, cause):
    with pytest.raises(InputError, match=cause):
        read_image(write_series(tmp_path, edit=edit))


def test_slice_within_a_twentieth_of_a_voxel_is_accepted(tmp_path):
    assert_has_volumes(write_series(tmp_path, edit=shift_slice([0.04, -0.04, 0.04])), VOLUMES[:1])


def test_incomplete_volume_is_rejected(tmp_path):
    next(write_series(tmp_path, VOLUMES).glob("*_11")).unlink()
    with pytest.raises(InputError, match="some positions have 2 images, and others 3"):
        read_image(tmp_path, volume=0)


@pytest.mark.parametrize("kept_bytes", [-10, -150])
def test_truncated_last_slice_is_named(tmp_path, kept_bytes):
    path = next(write_series(tmp_path).glob("*_3"))
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(InputError, match=f"{path.name}: (truncated|is corrupt)"):
        read_image(tmp_path)


def test_localisers_copies_and_other_files_are_skipped(tmp_path):
    shutil.copy(next(write_series(tmp_path).iterdir()), tmp_path / "copy.dcm")
    localizer = {**get_plane_attributes(SAGITTAL_AXES), "ImageType": ["DERIVED", "SECONDARY", "LOCALIZER"]}
    save_data_set(build_data_set(VOLUMES[0, 0], **localizer), tmp_path / "localizer.dcm")
    save_data_set(build_data_set(VOLUMES[0, 0], SeriesInstanceUID="1.2.3.9"), tmp_path / "dose_report.dcm")
    shutil.copy(PYDICOM_SAMPLES / "rtstruct.dcm", tmp_path)
    (tmp_path / "notes.txt").write_text("Not DICOM")
    (tmp_path / "._IM1.dcm").write_text("A resource fork")
    assert_has_volumes(tmp_path, VOLUMES[:1])


@pytest.mark.parametrize(
    ("data_set", "cause"),
    [
        (build_data_set(VOLUMES[0, 0], uid.MPEG2MPML, PixelData=encapsulate([bytes(8)])), "MPEG2.* is not supported"),
        (pydicom.dcmread(PYDICOM_SAMPLES / "rtplan.dcm"), "without pixel data"),
    ],
)
def test_valid_file_that_cannot_be_read_is_not_called_corrupt(tmp_path, data_set, cause):
    with pytest.raises(InputError, match=cause):
        read_image(save_data_set(data_set, tmp_path / "a.dcm"))


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian])
def test_similar_headers_are_not_parsed_again(tmp_path, monkeypatch, syntax):
    def add_varying_sequence(data_set, index):
        item = build_item(InstanceNumber=7**index % 999, ReferencedSOPInstanceUID=f"1.2.{7**index % 99991}")
        item.is_undefined_length_sequence_item = True
        data_set.ReferencedImageSequence = [item]
        data_set["ReferencedImageSequence"].is_undefined_length = True
        if index % 2:
            data_set.ImageComments = "Only some files have this."

    volumes = np.concatenate([VOLUMES + offset for offset in range(5)])
    write_series(tmp_path, volumes, edit=add_varying_sequence, syntax=syntax)
    monkeypatch.setattr(DataSet, "read", Mock(wraps=DataSet.read))
    assert_has_volumes(tmp_path, volumes)
    assert DataSet.read.call_count < 10


@pytest.fixture
def study_directory(tmp_path):
    """A directory with a series for each of `VOLUMES`. The last has two orientations."""
    directory = tmp_path / "study"
    write_series(directory, VOLUMES[:1], number=2, SeriesDescription="T1")
    write_series(directory, VOLUMES[1:2], number=5, SeriesDescription="T1 après", SpecificCharacterSet="ISO_IR 100")
    write_series(directory, VOLUMES[2:], number=10, SeriesDescription="Survey")
    write_series(directory, VOLUMES[:1], SAGITTAL_AXES, number=11, SeriesInstanceUID="1.2.3.10", SeriesNumber=10)
    return directory


@pytest.mark.parametrize(("series", "index"), [(2, 0), ("5", 1), ("t1", 0), ("APRÈS", 1), ("1.2.3.5", 1), ("10.2", 2)])
def test_series_is_selected_by_number_description_or_uid(study_directory, series, index):
    assert_array_equal(read_image(study_directory, series=series).data.T, VOLUMES[index])
    assert_array_equal(read_image(f"{study_directory}#{series}").data.T, VOLUMES[index])


@pytest.mark.parametrize(
    ("series", "message"),
    [
        (None, r"holds 4 DICOM series: 2 'T1' \(4 images of 8×6\); 5 'T1 après'.*`series`"),
        (10, r"holds 2 DICOM series: 10\.1 .*; 10\.2 'Survey'"),
        (1, "has no DICOM series '1'. Give one of: 2 'T1'"),
    ],
)
def test_ambiguous_series_is_rejected_with_the_choices(study_directory, series, message):
    with pytest.raises(InputError, match=message):
        read_image(study_directory, series=series)


def test_only_series_is_used_with_a_warning_unless_its_path_names_another(tmp_path):
    with pytest.warns(InputWarning, match="Using its only series"):
        read_image(write_series(tmp_path / "a"), series=7)
    with pytest.raises(InputError, match="has no DICOM series '7'"):
        read_image(tmp_path / "a#7")


def test_pair_table_may_name_a_series(study_directory, tmp_path):
    (tmp_path / "pairs.csv").write_text("fixed,moving\nstudy#2,study#5\n")
    ((_, moving),) = read_pairs(tmp_path / "pairs.csv")
    assert_array_equal(read_image(moving.image).data.T, VOLUMES[1])


def test_digest_depends_on_the_series_in_the_path(study_directory):
    assert len({"", *DigestCache().get_digests([f"{study_directory}{suffix}" for suffix in ("", "#2", "#5")])}) == 4
