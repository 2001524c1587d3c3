"""NRRD and MetaImage files, against SimpleITK and pynrrd."""

import bz2
import gzip
import zlib

import nibabel as nib
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import LPS, make_grid

from voxwarp import Image, InputError, InputWarning, make_image, read_image, write_image
from voxwarp.io.images.dispatch import is_itk_compatible, read_grid
from voxwarp.io.images.series import open_series

GRID = make_grid((4, 5, 6), [1.5, 2, 3], (10, 20, 30), (4, 5, 6))
DATA = np.random.default_rng(0).integers(-999, 999, GRID.shape, np.int16)
BYTES = DATA.astype("<i2").tobytes("F")
NRRD_HEADER = "NRRD0005\n# A comment: x\ntype: short\ndimension: 3\nsizes: 4 5 6\nkey:=value\n"
LPS_SPACE = "space: LPS\nspace directions: (1,0,0) (0,2,0) (0,0,3)\n"
MHA_HEADER = "NDims = 3\nDimSize = 4 5 6\nElementType = MET_SHORT\n"


def assert_matches_itk(image, path):
    expected = sitk.ReadImage(path)
    assert_array_equal(image.data, sitk.GetArrayFromImage(expected).T)
    assert_has_itk_geometry(image.grid, expected)


def assert_has_itk_geometry(grid, itk_image):
    ndim = itk_image.GetDimension()
    for voxel in ([0, 0, 0], [3, 4, 5 * (ndim > 2)]):
        point = [*itk_image.TransformIndexToPhysicalPoint([*voxel, 0][:ndim]), 0][:3]
        assert_allclose(grid.to_world(voxel), LPS * point, atol=1e-5)


def stack_volumes(series):
    return np.stack([volume.data for volume in series.read_volumes()], -1)


NRRD_FILES = {
    "ras": ("space: RAS\nspace directions: (0,1,0) (2,0,0) (0,0,3)\nspace origin: (4, 5, 6)\nencoding: raw", BYTES),
    "las": ("space: left-anterior-superior\nspace directions: (1,0,0) (0,2,0) (0,0,3)\nencoding: raw", BYTES),
    "spacings": ("spacings: 1.5 2 3\naxis mins: 1 2 3\nencoding: raw", BYTES),
    "skips": ("line skip: 2\nbyte skip: 3\nencoding: raw", b"a\nb\nxyz" + BYTES),
    "data_at_end": ("byte skip: -1\nencoding: raw", b"xyz" + BYTES),
    "gzip_members": ("encoding: gzip", gzip.compress(BYTES[:50]) + gzip.compress(BYTES[50:])),
    "gzip_skip": ("byte skip: 3\nencoding: gz", gzip.compress(b"xyz" + BYTES)),
    "text": ("encoding: ascii", " ".join(map(str, DATA.ravel("F"))).encode()),
    "hex": ("encoding: hex", BYTES.hex("\n", 20).encode()),
}


@pytest.mark.parametrize("name", NRRD_FILES)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_nrrd_variants_match_itk(tmp_path, name, newline):
    fields, content = NRRD_FILES[name]
    header = f"{NRRD_HEADER}endian: little\n{fields}\n\n".replace("\n", newline)
    (path := tmp_path / "a.nrrd").write_bytes(header.encode() + content)
    assert_matches_itk(read_image(path), path)


def test_big_endian_bzip2_nrrd_is_read(tmp_path):
    header = f"{NRRD_HEADER}{LPS_SPACE}endian: big\nencoding: bzip2\n\n"
    (path := tmp_path / "a.nrrd").write_bytes(header.encode() + bz2.compress(DATA.astype(">i2").tobytes("F")))
    assert_array_equal(read_image(path).data, DATA)


def test_nrrd_extent_gives_the_spacing(tmp_path):
    header = {"axis mins": [1, 2, 3], "axis maxs": [7, 10, 21], "centerings": ["node", "node", "cell"]}
    nrrd.write(str(path := tmp_path / "a.nrrd"), DATA, header)
    assert_allclose(read_grid(path).to_world([[0, 0, 0], [3, 4, 5]]), [[-1, -2, 4.5], [-7, -10, 19.5]])


SLICE_NAMES = "".join(f"s{index:02}.raw\n" for index in range(6))


@pytest.mark.parametrize(
    ("name", "header"),
    [
        ("a.nhdr", f"{NRRD_HEADER}endian: little\nencoding: raw\ndata file: LIST\n{SLICE_NAMES}"),
        ("a.nhdr", f"{NRRD_HEADER}endian: little\nencoding: raw\ndata file: s%02d.raw 5 0 -1\n"),
        ("a.mhd", f"{MHA_HEADER}ElementDataFile = LIST\n{SLICE_NAMES}"),
        ("a.mhd", f"{MHA_HEADER}ElementDataFile = s%02d.raw 0 5 1\n"),
        ("a.mhd", f"{MHA_HEADER}HeaderSize = 3\nPosition = 1 2 3\nElementDataFile = with header.bin\n"),
        ("a.mhd", f"{MHA_HEADER}HeaderSize = -1\nElementByteOrderMSB = True\nElementDataFile = with header.bin\n"),
        ("a.mhd", f"{MHA_HEADER}ElementSize = 2 3 4\nElementDataFile = compressed.raw\n"),
    ],
)
def test_detached_data_matches_itk(tmp_path, name, header):
    for index, plane in enumerate(DATA.T):
        plane.tofile(tmp_path / f"s{index:02}.raw")
    (tmp_path / "with header.bin").write_bytes(b"xyz" + BYTES)
    (tmp_path / "compressed.raw.gz").write_bytes(gzip.compress(BYTES))
    (path := tmp_path / name).write_text(header)
    assert_matches_itk(read_image(path), path)


@pytest.mark.parametrize(("unit", "mm_per_unit"), [("um", 1e-3), ("µm", 1e-3), ("microns", 1e-3), ("cm", 10)])
def test_nrrd_units_are_converted_to_mm(tmp_path, unit, mm_per_unit):
    fields = f'space units: "{unit}" "{unit}" "{unit}"\nspace origin: (0,0,7)\nendian: little\nencoding: raw\n\n'
    (path := tmp_path / "a.nrrd").write_bytes((NRRD_HEADER + LPS_SPACE + fields).encode() + BYTES)
    image = read_image(path)
    assert_allclose(image.grid.to_world([1, 1, 1]), np.multiply([-1, -2, 10], mm_per_unit))
    assert not is_itk_compatible(path, image)  # ITK ignores the units.


def test_unknown_unit_gives_a_warning(tmp_path):
    nrrd.write(str(path := tmp_path / "a.nrrd"), DATA, {"spacings": [1, 2, 3], "units": ["furlong"] * 3})
    with pytest.warns(InputWarning, match="furlong"):
        assert_allclose(read_grid(path).spacing, [1, 2, 3])


@pytest.mark.parametrize("list_axis", range(4))
def test_nrrd_list_axis_indexes_volumes(tmp_path, list_axis):
    volumes = np.stack([DATA, DATA + 1, DATA + 5], -1)
    directions = np.insert(GRID.affine[:3, :3].T, list_axis, np.nan, axis=0)
    kinds = np.insert(["domain"] * 3, list_axis, "list").tolist()
    header = {"space": "RAS", "space directions": directions, "space origin": GRID.affine[:3, 3], "kinds": kinds}
    nrrd.write(str(path := tmp_path / "a.seq.nrrd"), np.moveaxis(volumes, 3, list_axis), header)
    assert read_grid(path).matches(GRID)
    assert_array_equal(read_image(path, volume=1).data, DATA + 1)
    assert_array_equal(read_image(path, volume="mean").data, DATA + 2)
    with pytest.raises(InputError, match="3 volumes"):
        read_image(path)


def test_long_list_axis_is_read(tmp_path):
    data = np.arange(4 * 10**5, dtype=np.int32).reshape(-1, 2, 2)
    nrrd.write(str(path := tmp_path / "a.nrrd"), data, {"kinds": ["list", "domain", "domain"], "encoding": "raw"})
    assert_array_equal(read_image(path, volume=99_999).data, data[-1])


@pytest.mark.parametrize("kind", ["vector", "3D-matrix"])
def test_nrrd_vectors_and_tensors_are_converted_from_their_measurement_frame(tmp_path, kind):
    frame = GRID.directions
    vector = np.array([1.0, 2, 3])
    lps_vector = LPS * (frame @ vector)
    values = vector if kind == "vector" else np.outer(vector, vector).ravel()
    expected = lps_vector if kind == "vector" else np.outer(lps_vector, lps_vector)[np.triu_indices(3)]
    header = {"space": "RAS", "space directions": [[np.nan] * 3, *np.eye(3)], "measurement frame": frame.T}
    data = np.broadcast_to(values, (2, 2, 2, len(values))).T
    nrrd.write(str(path := tmp_path / "a.nrrd"), data, header | {"kinds": [kind, "space", "space", "space"]})
    assert_allclose(stack_volumes(open_series(path))[1, 1, 1], expected)


@pytest.mark.parametrize(
    ("name", "header", "content"),
    [
        ("a.nrrd", f"{NRRD_HEADER}endian: little\nencoding: gzip\n\n", gzip.compress(BYTES, 0)),
        ("a.mha", f"{MHA_HEADER}CompressedData = True\nElementDataFile = LOCAL\n", zlib.compress(BYTES, 0)),
    ],
    ids=["nrrd", "mha"],
)
def test_changed_byte_in_compressed_data_is_detected(tmp_path, name, header, content):
    (path := tmp_path / name).write_bytes(header.encode() + content)
    assert_array_equal(read_image(path).data, DATA)
    path.write_bytes(header.encode() + content[:100] + bytes([content[100] ^ 1]) + content[101:])
    with pytest.raises(InputError, match="corrupt"):
        read_image(path)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
def test_written_volume_is_read_by_itk(tmp_path, name, dtype):
    image = Image(np.abs(DATA // 8).astype(dtype), GRID)
    write_image(image, tmp_path / name)
    assert_matches_itk(image, tmp_path / name)
    assert read_image(tmp_path / name).data.dtype == dtype


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha"])
def test_written_slice_is_2d_only_if_that_keeps_its_geometry(tmp_path, name):
    axial = make_image(DATA[..., 0], [[0, 2, 0, 5], [3, 0, 0, 6], [0, 0, 1, 0], [0, 0, 0, 1]])
    write_image(axial, tmp_path / name)
    assert_matches_itk(axial, tmp_path / name)
    assert_matches_itk(read_image(tmp_path / name), tmp_path / name)
    write_image(make_image(DATA[..., 0], GRID.affine), tmp_path / name, overwrite=True)
    assert_matches_itk(make_image(DATA[..., :1], GRID.affine), tmp_path / name)


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha", "a.nii.gz", "a.mgz"])
def test_written_series_keeps_its_volumes_and_repetition_time(tmp_path, name):
    data = np.stack([DATA, -DATA], -1)
    source = nib.Nifti1Image(data, GRID.affine)
    source.header.set_zooms((*GRID.spacing, 2500))
    source.header.set_xyzt_units("mm", "msec")
    series = open_series(source)
    series.write_volumes(series.read_volumes(), path := tmp_path / name)
    written = open_series(path)
    assert written.grid.matches(GRID)
    assert written.layout.time_step == 2500
    assert_array_equal(stack_volumes(written), data)
    if name != "a.mgz":
        itk_image = sitk.ReadImage(path)
        itk_data = sitk.GetArrayFromImage(itk_image)
        assert_array_equal(itk_data.T if itk_image.GetDimension() == 4 else itk_data.transpose(2, 1, 0, 3), data)
        assert_has_itk_geometry(GRID, itk_image)


@pytest.mark.parametrize("output_name", ["b.nrrd", "b.mha", "b.nii"])
@pytest.mark.parametrize("input_name", ["a.nrrd", "a.mha"])
@pytest.mark.parametrize(("dtype", "components"), [("u1", "colors"), ("f4", "lps_vector")])
def test_colours_and_vectors_survive_a_change_of_format(tmp_path, input_name, output_name, dtype, components):
    values = np.random.default_rng(0).integers(0, 255, (6, 5, 4, 3)).astype(dtype)
    sitk.WriteImage(sitk.GetImageFromArray(values, isVector=True), tmp_path / input_name)
    series = open_series(tmp_path / input_name)
    assert series.components == components
    series.write_volumes(series.read_volumes(), tmp_path / output_name)
    assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / output_name)), values)
    assert_array_equal(stack_volumes(open_series(tmp_path / output_name)), values.transpose(2, 1, 0, 3))
    assert_array_equal(stack_volumes(open_series(series.to_nibabel(series.read_volumes()))), stack_volumes(series))


def test_colour_volume_is_read_as_its_luminance():
    colors = sitk.GetImageFromArray(np.tile(np.uint8([100, 200, 50]), (2, 3, 4, 1)), isVector=True)
    assert_allclose(read_image(colors).data, np.full((4, 3, 2), 153), rtol=1e-6)


def test_format_that_would_change_the_meaning_of_tensors_is_rejected(tmp_path):
    tensors = nib.Nifti1Image(np.ones((2, 2, 2, 1, 6), "f4"), np.eye(4))
    tensors.header.set_intent("symmetric matrix", (3,))
    series = open_series(tensors)
    with pytest.raises(InputError, match=r"Use \.nii, \.nii\.gz\.$"):
        series.write_volumes(series.read_volumes(), tmp_path / "a.nrrd")
