"""`apply` chooses the interpolation and the fill value from the data, and loses no label silently."""

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import compute_voxel_centres, make_affine, make_grid, make_head_phantom, save_image
from PIL import Image as Pillow
from scipy import ndimage
from scipy.spatial import cKDTree

import voxwarp
from voxwarp import Affine, Image, InputError, InputWarning, LabelMap, make_image, read_image

GRID = make_grid((40, 46, 36), 3)
HEAD, HEAD_LABELS = make_head_phantom(GRID)
ROTATION = Affine(make_affine((6, -4, 5), (4, -6, 5)))
TRANSLATION = Affine(make_affine(shift=(31, 0, 0)))  # The last ten planes along x lie outside the input.
NOISE = np.random.default_rng(0).normal(size=GRID.shape)
T1 = (HEAD.data * 200 + 4 * NOISE * (HEAD.data > 0)).clip(0, 255).astype(np.uint8)
CT = (np.where(HEAD.data > 0, 400 * HEAD.data, -1000) + 5 * NOISE).astype(np.int16)


def apply_on_own_grid(image, transform=ROTATION, **options):
    image = Image(image, GRID) if isinstance(image, np.ndarray) else read_image(image)
    return voxwarp.apply(image, transform, reference=image.grid, **options)


def is_resampled_as_labels(source):
    image = make_image(source, np.eye(4)) if isinstance(source, np.ndarray) else read_image(source)
    return isinstance(apply_on_own_grid(image, Affine(np.eye(4))), LabelMap)


def upsample_nearest(data, factor):
    return data[np.ix_(*((np.arange(int(size * factor)) / factor).astype(int) for size in data.shape))]


def make_parcellation(parcel_count):
    """Return parcels of a shell that is two voxels thick, as a cortex at 3 mm."""
    brain = HEAD_LABELS.data > 0
    voxels = np.argwhere(brain & ~ndimage.binary_erosion(brain, iterations=2))
    seeds = np.random.default_rng(0).permutation(voxels)[:parcel_count]
    parcels = np.zeros(GRID.shape, np.int16)
    parcels[tuple(voxels.T)] = cKDTree(seeds).query(voxels)[1] + 1000
    return parcels


@pytest.mark.parametrize("parcel_count", [60, 300])
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_thin_parcels_keep_their_labels(parcel_count, dtype):
    parcels = make_parcellation(parcel_count)
    assert_array_equal(np.unique(apply_on_own_grid(parcels.astype(dtype)).data), np.unique(parcels))


@pytest.mark.parametrize("factor", [1, 2, 3.3, 6])
def test_upsampled_image_is_classified_as_intensities(factor):
    assert not is_resampled_as_labels(upsample_nearest(T1[8:32, 8:38, 8:28], factor))
    assert not is_resampled_as_labels(upsample_nearest(T1[:, :, 18], factor))


def test_obliquely_upsampled_image_is_classified_as_intensities():
    upsampled = voxwarp.apply(Image(T1, GRID), ROTATION, reference=GRID, spacing=1, interpolation="nearest")
    assert not is_resampled_as_labels(upsampled.data)


def test_one_fractional_voxel_makes_an_image_intensities():
    data = np.pad(HEAD_LABELS.data.astype(np.float32), 20)
    assert is_resampled_as_labels(data)
    data[1, 2, 3] = 0.5
    assert not is_resampled_as_labels(data)


def test_thin_slab_is_classified_as_intensities():
    data = np.zeros((40, 46, 130), np.uint8)
    data[:, :, 65:67] = T1[:, :, 17:19]
    assert not is_resampled_as_labels(data)


def save_ambiguous_image(path, intent="none"):
    """Write layers of equal voxels, which could be either labels or a quantised gradient."""
    file = nib.Nifti1Image(np.broadcast_to(np.arange(120, dtype=np.uint8) // 4, (10, 10, 120)), np.eye(4))
    file.header.set_intent(intent)
    path.parent.mkdir(parents=True)
    file.to_filename(path)
    return path


@pytest.mark.parametrize(
    ("name", "intent", "expected"),
    [
        ("a.nii", "label", True),
        ("sub-01_T1w_dseg.nii", "none", True),
        ("labelsTr/case_1.nii", "none", True),
        ("labels/sub-01_T1w.nii", "none", False),
    ],
)
def test_ambiguous_content_is_classified_by_intent_code_or_path(tmp_path, name, intent, expected):
    assert is_resampled_as_labels(save_ambiguous_image(tmp_path / "data" / name, intent)) == expected


def test_ambiguous_content_requires_an_explicit_interpolation(tmp_path):
    path = save_ambiguous_image(tmp_path / "data/a.nii")
    with pytest.raises(InputError, match='`interpolation="label"`'):
        apply_on_own_grid(path)
    assert apply_on_own_grid(path, Affine(np.eye(4)), interpolation="nearest").data.dtype == np.uint8


def test_unambiguous_content_takes_precedence_over_the_file_name(tmp_path):
    assert not is_resampled_as_labels(save_image(Image(T1, GRID), tmp_path / "t1_mask.nii"))
    assert is_resampled_as_labels(save_image(HEAD_LABELS, tmp_path / "t1.nii"))


@pytest.mark.filterwarnings("ignore::voxwarp.InputWarning")
@pytest.mark.parametrize("name", ["mindboggle_oasis20", "lpba40", "acdc", "hippocampus", "oasis2d"])
def test_real_images_and_label_maps_are_classified_correctly(data, name):
    for directory_name in ("images", "labels"):
        voxels = read_image(min((data / name / directory_name).iterdir())).data
        assert is_resampled_as_labels(voxels) == (directory_name == "labels")
        assert is_resampled_as_labels(voxels[::3, ::3, ::3]) == (directory_name == "labels")


@pytest.mark.parametrize("second_volume", [T1, HEAD.data], ids=["integer", "float"])
@pytest.mark.parametrize("first_volume", [0 * HEAD.data, HEAD.data > 0], ids=["blank", "mask"])
def test_series_is_not_classified_by_its_first_volume(tmp_path, second_volume, first_volume):
    series = np.stack([first_volume.astype(second_volume.dtype), second_volume], -1)
    nib.Nifti1Image(series, GRID.affine).to_filename(tmp_path / "a.nii")
    voxwarp.apply(tmp_path / "a.nii", ROTATION, tmp_path / "b.nii", reference=GRID)
    expected = apply_on_own_grid(second_volume, interpolation="linear").data
    assert_allclose(nib.load(tmp_path / "b.nii").dataobj[..., 1], expected)


def test_series_of_label_maps_keeps_its_labels(tmp_path):
    nib.Nifti1Image(np.stack([0 * HEAD_LABELS.data, HEAD_LABELS.data], -1), GRID.affine).to_filename(tmp_path / "a.nii")
    voxwarp.apply(tmp_path / "a.nii", ROTATION, tmp_path / "b.nii", reference=GRID)
    assert_array_equal(np.unique(nib.load(tmp_path / "b.nii").dataobj), np.unique(HEAD_LABELS.data))


@pytest.mark.parametrize("values", [np.arange(1, 28), np.ones(27)], ids=["distinct", "binary"])
@pytest.mark.parametrize("transform", [ROTATION, ROTATION.on(GRID)], ids=["matrix", "field"])
def test_single_voxel_labels_are_transformed_like_points(values, transform):
    landmarks = np.zeros(GRID.shape, np.uint8)
    landmarks[12:27:7, 12:33:10, 10:25:7] = values.reshape(3, 3, 3)
    targets = np.rint(GRID.to_voxels(ROTATION.inverse(compute_voxel_centres(GRID)[landmarks > 0]))).astype(int)
    expected = np.zeros_like(landmarks)
    expected[tuple(targets.T)] = values
    assert_array_equal(apply_on_own_grid(landmarks, transform).data, expected)


def test_small_label_inside_another_is_kept_at_a_coarser_spacing():
    labels = HEAD_LABELS.data.copy()
    labels[20:22, 23, 18] = 999
    moved = apply_on_own_grid(labels, spacing=6).data
    assert np.count_nonzero(moved == 999) == 1


@pytest.mark.parametrize("interpolation", ["auto", "nearest"])
def test_labels_outside_the_output_grid_are_named_in_a_warning(interpolation):
    labels = HEAD_LABELS.data.copy()
    labels[1:3, 1:3, 1:3] = 999
    with pytest.warns(InputWarning, match=r"lacks \d+ of its labels .*999"):
        apply_on_own_grid(labels, TRANSLATION, interpolation=interpolation)


@pytest.mark.parametrize(
    ("data", "expected", "tolerance"),
    [
        (CT, -1000, 10),
        (CT[6:-6, 8:-8, 6:-6], -1000, 10),
        (np.where(HEAD.data > 0, 1000, -1000).astype(np.int16), -1000, 0),
        ((HEAD.data - 0.2) / 0.3, -2 / 3, 1e-6),
        (255 - T1, 255, 0),
        (np.hypot(T1, 3 * NOISE), 0, 0),
        (T1[12:-12, 14:-14, 12:-12], 0, 0),
        (NOISE, 0, 0),
        (np.ones(GRID.shape), 0, 0),
        (1.0 * (HEAD.data == 0), 0, 0),
    ],
    ids=["ct", "cropped_ct", "binary_ct", "z_scores", "bright", "magnitude", "cropped", "signed", "ones", "mask"],
)
@pytest.mark.parametrize("interpolation", ["auto", "cubic"])
def test_default_fill_is_the_background(data, expected, tolerance, interpolation):
    moved = apply_on_own_grid(make_image(data, GRID.affine), TRANSLATION, interpolation=interpolation)
    assert_allclose(moved.data[-10:], expected, atol=tolerance)


@pytest.mark.parametrize(
    ("interpolation", "fill"), [("linear", "nan"), ("cubic", "-7.5"), ("nearest", "-1"), ("label", "300")]
)
@pytest.mark.filterwarnings("ignore:.*lacks")
def test_fill_sets_only_the_voxels_outside_the_input(run_cli, tmp_path, interpolation, fill):
    source = save_image(HEAD_LABELS, tmp_path / "a.nii", np.uint8)
    np.savetxt(matrix_path := tmp_path / "m.txt", TRANSLATION.matrix)
    options = ["--reference", source, "--interpolation", interpolation, "--fill", fill]
    assert run_cli("apply", source, f"ras:{matrix_path}", "-o", tmp_path / "b.nii", *options)[0] == 0
    moved = read_image(tmp_path / "b.nii").data
    assert_array_equal(moved[-10:], float(fill))
    assert_array_equal(moved[:-10], apply_on_own_grid(source, TRANSLATION, interpolation=interpolation).data[:-10])


@pytest.mark.parametrize("fill", [0.5, np.nan, 1e39, "0"])
def test_fill_that_labels_cannot_hold_is_rejected(fill):
    with pytest.raises(InputError, match="`fill`"):
        apply_on_own_grid(HEAD_LABELS, fill=fill)


@pytest.mark.parametrize(("fill", "expected"), [(None, [250, 240, 230]), (0, [0, 0, 0])])
def test_raster_image_is_filled_with_its_border_colour(tmp_path, fill, expected):
    Pillow.fromarray((np.array([250, 240, 230]) - T1[:, :, 18, None] // 2).astype(np.uint8)).save(tmp_path / "a.png")
    assert apply_on_own_grid(tmp_path / "a.png", TRANSLATION, fill=fill).pixels[0, 0].tolist() == expected


def test_register_pads_a_ct_with_air():
    moving = make_image(CT[:-6, :, 18], GRID.affine)
    result = voxwarp.register(make_image(CT[:, :, 18], GRID.affine), moving, transform="rigid")
    assert_allclose(result.moved.data[-3:], -1000, atol=10)
    assert_array_equal(result.moved.data[-3:], result.summary["found"]["fill_value"])
