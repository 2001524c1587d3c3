"""`apply` on images of vectors, tensors and colours, and its NRRD and MetaImage outputs."""

import shutil
import subprocess

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import LPS, compute_voxel_centres, make_affine, make_grid, save_image
from scipy.linalg import polar

import voxwarp
from voxwarp import Affine, Dense, Image, InputError, InputWarning

MOVING = make_grid((24, 22, 20), [3, 3.5, 4], (20, -10, 5))
FIXED = make_grid((7, 8, 6), [-3, 3, 3], (0, 15, -25))
MATRIX = make_affine((10, 0, 30), (1, 2, 0)) @ np.diag([1.2, 0.9, 1, 1])
ROTATION = polar(MATRIX[:3, :3])[0]
DIRECTION = np.array([0.6, 0.64, 0.48])
TENSOR = np.eye(3) * 0.3 + 1.4 * np.outer(DIRECTION, DIRECTION)
LOWER_TRIANGLE = np.tril_indices(3)


def get_frame_axes(frame, grid):
    """Return the matrix from components to RAS. FSL's frame is left-handed on every grid."""
    fsl_signs = [-np.sign(np.linalg.det(grid.affine)), 1, 1]
    return {"ras": np.eye(3), "lps": np.diag(LPS), "voxel": grid.directions, "fsl": grid.directions * fsl_signs}[frame]


def write_components(path, values, intent=0, grid=MOVING):
    data = np.broadcast_to(values, (*grid.shape, np.shape(values)[-1])).astype(np.float32)
    image = nib.Nifti1Image(data[:, :, :, None] if intent else data, grid.affine)
    image.header["intent_code"] = intent
    image.to_filename(path)
    return path


def resample_components(path, transform=Affine(MATRIX), **options):  # noqa: B008
    moved = voxwarp.apply(path, transform, reference=FIXED, **options)
    assert moved.header["intent_code"] == nib.load(path).header["intent_code"]
    return moved.get_fdata().reshape(*FIXED.shape, -1)


def assert_all_equal(actual, expected):
    assert_allclose(actual, np.broadcast_to(expected, actual.shape), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "intent", "options", "frame"),
    [
        ("a.nii", 1007, {}, "lps"),
        ("a.nii", 1006, {}, "ras"),
        ("a.nii", 0, {"vectors": True}, "ras"),
        ("dti_V1.nii", 0, {"vectors": True}, "fsl"),
        ("a.nii", 1007, {"vector_frame": "voxel"}, "voxel"),
    ],
)
def test_vectors_are_rotated_in_their_frame(tmp_path, name, intent, options, frame):
    path = write_components(tmp_path / name, 3 * DIRECTION @ get_frame_axes(frame, MOVING), intent)
    assert_all_equal(resample_components(path, **options), 3 * DIRECTION @ ROTATION @ get_frame_axes(frame, FIXED))


@pytest.mark.parametrize(
    ("intent", "order", "frame"),
    [
        (1005, LOWER_TRIANGLE, "voxel"),
        (0, np.triu_indices(3), "fsl"),
        (0, ([0, 1, 2, 0, 0, 1], [0, 1, 2, 1, 2, 2]), "ras"),
    ],
)
def test_tensors_are_rotated_in_the_order_and_frame_of_their_tool(tmp_path, intent, order, frame):
    moving_axes, fixed_axes = get_frame_axes(frame, MOVING), ROTATION @ get_frame_axes(frame, FIXED)
    path = write_components(tmp_path / "a.nii", (moving_axes.T @ TENSOR @ moving_axes)[order], intent)
    actual = resample_components(path, vectors=None if intent else True)
    assert_all_equal(actual, (fixed_axes.T @ TENSOR @ fixed_axes)[order])


def test_each_three_volumes_are_a_vector(tmp_path):
    peaks = np.array([DIRECTION, -2 * DIRECTION[::-1]])
    actual = resample_components(write_components(tmp_path / "peaks.nii", peaks.ravel()), vectors=True)
    assert_all_equal(actual, (peaks @ ROTATION).ravel())


def test_rotation_is_that_of_the_local_jacobian(tmp_path):
    points = compute_voxel_centres(FIXED)
    twist = np.stack([-points[..., 1], points[..., 0], 0 * points[..., 0]], -1) * points[..., 2:] / 20
    transform = Dense.from_displacement(twist, FIXED)
    actual = resample_components(write_components(tmp_path / "a.nii", DIRECTION, 1006), transform)
    for voxel in [(1, 1, 1), (5, 6, 4), (3, 2, 1)]:
        x, y, z = points[voxel] / 20
        assert_allclose(actual[voxel], DIRECTION @ polar([[1, -z, -y], [z, 1, x], [0, 0, 1]])[0], atol=1e-4)


def test_eigenvectors_are_recognised_and_their_signs_do_not_cancel(tmp_path):
    signs = np.random.default_rng(0).choice([-1, 1], (*MOVING.shape, 1))
    with pytest.warns(InputWarning, match="unit vectors, which are rotated"):
        actual = resample_components(write_components(tmp_path / "a.nii", signs * DIRECTION))
    assert_all_equal(np.abs(actual @ (DIRECTION @ ROTATION)), 1)


def test_other_volumes_are_resampled_as_scalars(tmp_path):
    assert_all_equal(resample_components(write_components(tmp_path / "a.nii", 2 * DIRECTION)), 2 * DIRECTION)
    assert_all_equal(resample_components(write_components(tmp_path / "b.nii", DIRECTION), vectors=False), DIRECTION)
    with pytest.warns(InputWarning, match="three masks"):
        assert_all_equal(resample_components(write_components(tmp_path / "c.nii", [0, 1, 0])), [0, 1, 0])


def test_planar_vectors_keep_two_components(tmp_path):
    grid = make_grid((12, 12), 2)
    path = write_components(tmp_path / "a.nii", [2, 0], 1006, grid)
    moved = voxwarp.apply(path, Affine(make_affine((0, 0, 90))), reference=grid)
    assert moved.shape == (12, 12, 1, 1, 2)
    assert_all_equal(moved.get_fdata(), [0, -2])


@pytest.mark.parametrize("volume_count", [1, 4])
def test_vectors_flag_needs_components(tmp_path, run_failing_command, volume_count):
    path = write_components(tmp_path / "a.nii", np.ones(volume_count))
    voxwarp.convert(Affine(MATRIX), tmp_path / "a.tfm")
    arguments = [path, tmp_path / "a.tfm", "--reference", path, "--vectors", "-o", tmp_path / "b.nii"]
    assert "--vectors needs" in run_failing_command("apply", *arguments)


@pytest.mark.skipif(not shutil.which("antsApplyTransforms"), reason="ANTs is not on PATH")
@pytest.mark.parametrize(("image_type", "intent", "values"), [(2, 1005, TENSOR[LOWER_TRIANGLE]), (6, 1007, DIRECTION)])
def test_rigid_reorientation_matches_ants(tmp_path, image_type, intent, values):
    path = write_components(tmp_path / "a.nii", values, intent)
    save_image(Image(np.zeros(FIXED.shape), FIXED), tmp_path / "fixed.nii")
    voxwarp.convert(rigid := Affine(make_affine((10, 0, 30))), tmp_path / "a.tfm")
    command = f"antsApplyTransforms -d 3 -e {image_type} -i a.nii -r fixed.nii -t a.tfm -o ants.nii"
    subprocess.run(command.split(), cwd=tmp_path, check=True, timeout=60)
    assert_allclose(resample_components(path, rigid), nib.load(tmp_path / "ants.nii").dataobj[:, :, :, 0], atol=1e-4)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_output_matches_simpleitk(tmp_path, suffix, channel_count):
    scalar_path = save_image(Image(np.zeros(MOVING.shape), MOVING), tmp_path / "moving.nii")
    reference = sitk.ReadImage(save_image(Image(np.zeros(FIXED.shape), FIXED), tmp_path / "fixed.nii"))
    pixels = np.random.default_rng(0).integers(0, 256, (*MOVING.array_shape, channel_count), np.uint8)
    image = sitk.GetImageFromArray(pixels.squeeze(), isVector=channel_count > 1)
    image.CopyInformation(sitk.ReadImage(scalar_path))
    sitk.WriteImage(image, path := tmp_path / f"a{suffix}")
    voxwarp.convert(Affine(MATRIX), tmp_path / "a.tfm")
    voxwarp.apply(path, tmp_path / "a.tfm", tmp_path / f"b{suffix}", reference=FIXED)
    actual = sitk.ReadImage(tmp_path / f"b{suffix}")
    expected = sitk.Resample(image, reference, sitk.ReadTransform(tmp_path / "a.tfm"))
    assert actual.IsSameImageGeometryAs(expected, 1e-4, 1e-4)
    assert_allclose(sitk.GetArrayFromImage(actual).astype(float), sitk.GetArrayFromImage(expected), atol=1.01)


def test_rgb_nifti_keeps_its_type(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 5, 4, 3), np.uint8)
    colors = pixels.view([(channel, "u1") for channel in "RGB"])[..., 0]
    nib.Nifti1Image(colors, np.eye(4)).to_filename(path := tmp_path / "a.nii")
    voxwarp.apply(path, Affine(make_affine(shift=(1, 0, 0))), tmp_path / "b.nii", reference=path)
    assert_array_equal(np.asarray(nib.load(tmp_path / "b.nii").dataobj)[:-1], colors[1:])


def test_frame_contradicts_scalars(tmp_path):
    with pytest.raises(InputError, match="no meaning"):
        resample_components(write_components(tmp_path / "a.nii", DIRECTION), vectors=False, vector_frame="fsl")


def test_vector_atlas_is_propagated_through_a_study(cohort, tmp_path):
    atlas = voxwarp.read_image(cohort / "atlas_images.nii.gz")
    voxwarp.batch(cohort / "atlas_images.nii.gz", [cohort / "images/s0.nii.gz"], tmp_path / "study", workers=1)
    path = write_components(tmp_path / "a.nii", [2, 0, 0], grid=atlas.grid)
    study = voxwarp.apply_to_study(path, tmp_path / "study", tmp_path / "output", vector_frame="lps", workers=1)
    moved = nib.load(tmp_path / "output" / study.rows[0].output).get_fdata()[20:50, 20:60]
    assert_all_equal(np.linalg.norm(moved, axis=-1), 2)
    assert np.abs(moved[..., 1]).max() > 0.05
