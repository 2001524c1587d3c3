"""`apply` on images, label maps and series, through one transform, its inverse or a composition."""

import logging
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from itk_oracle import SAMPLE_POINTS, read_itk_field, transform_with_itk
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import compute_voxel_centres, make_grid, save_image

import voxwarp
from voxwarp import Affine, Dense, Image, InputError, load_result, read_image

ITK_RIGID = sitk.Euler3DTransform((4, -3, 2), 0.1, -0.05, 0.2, (3, 1, -2))


def compute_sampling_points(moving_grid, transforms, reference):
    """Return the RAS points at which `apply` samples, by resampling three images of their own coordinates."""
    coordinate_images = [
        Image(np.float32(values), moving_grid) for values in np.moveaxis(compute_voxel_centres(moving_grid), -1, 0)
    ]
    return np.stack([voxwarp.apply(image, transforms, reference=reference).data for image in coordinate_images], -1)


def write_series(image, volume_count, path):
    """Write a series with a repetition time of 1500 ms, in which volume i is `image` times i + 1."""
    factors = np.arange(1, volume_count + 1, dtype=np.float32)
    series = nib.Nifti1Image(image.data[..., None] * factors, image.affine)
    series.header["pixdim"][4] = 1500
    series.header.set_xyzt_units("mm", "msec")
    series.to_filename(path)
    return path


def test_inverse_converges_under_strong_compression_and_expansion():
    grid = make_grid((60, 50, 40), 1)
    points = compute_voxel_centres(grid)
    compression = 1 + 3 * np.exp(-np.sum(points**2, -1, keepdims=True) / 9)
    displacement = points / compression + 3 * np.sin(points[..., ::-1] / 9) - points
    field = Dense(grid, np.ascontiguousarray(displacement.T, np.float32), Affine(np.eye(4)))
    assert_allclose(voxwarp.invert(field)(field(SAMPLE_POINTS / 5)), SAMPLE_POINTS / 5, atol=0.01)


def test_label_map_is_detected_and_written_as_integers(run_cli, pair, saved_result, tmp_path):
    labels_path = save_image(read_image(pair.labels[1]), tmp_path / "atlas.nii", np.float32)
    assert "contains a label map" in run_cli("apply", labels_path, saved_result, "-o", tmp_path / "moved.nii.gz")[2]
    moved = np.asanyarray(nib.load(tmp_path / "moved.nii.gz").dataobj)
    assert moved.dtype.kind in "iu"
    assert np.mean(moved == read_image(pair.labels[0]).data) > 0.97


def test_intensities_are_detected_and_resampled_as_by_register(run_cli, pair, saved_result, tmp_path):
    messages = run_cli("apply", pair.moving, saved_result, "-o", tmp_path / "moved.nii.gz")[2]
    assert "contains intensities" in messages
    assert "--interpolation" in messages
    assert_array_equal(read_image(tmp_path / "moved.nii.gz").data, read_image(saved_result / "moved.nii.gz").data)


def test_automatic_fill_value_is_logged(pair, saved_result, caplog):
    moving = read_image(pair.moving)
    caplog.set_level(logging.INFO, "voxwarp")
    voxwarp.apply(Image(2000 * moving.data - 1000, moving.grid), saved_result)
    assert any("background, -1000" in message for message in caplog.messages)


def test_inverse_resamples_fixed_labels_onto_the_moving_grid(run_cli, pair, saved_result, tmp_path):
    assert run_cli("apply", pair.labels[0], saved_result, "--inverse", "-o", tmp_path / "moved.nii")[0] == 0
    assert np.mean(read_image(tmp_path / "moved.nii").data == read_image(pair.labels[1]).data) > 0.97


def test_missing_inverse_flag_is_reported(run_failing_command, pair, saved_result, tmp_path):
    message = run_failing_command("apply", pair.labels[0], saved_result, "-o", tmp_path / "moved.nii")
    assert "Add --inverse" in message
    assert "--force" in message


def test_superfluous_inverse_flag_is_reported(run_failing_command, pair, saved_result, tmp_path):
    message = run_failing_command("apply", pair.labels[1], saved_result, "--inverse", "-o", tmp_path / "moved.nii")
    assert "Omit --inverse" in message


def test_wrong_direction_names_keywords_to_a_python_caller(pair, saved_result):
    with pytest.raises(InputError, match=r"`inverse=True`.*`force=True`"):
        voxwarp.apply(pair.labels[0], saved_result)


def test_force_skips_the_direction_check(run_cli, pair, saved_result, tmp_path):
    assert run_cli("apply", pair.labels[0], saved_result, "--force", "-o", tmp_path / "moved.nii")[0] == 0


@pytest.mark.parametrize("is_composite_file", [False, True], ids=["list", "composite_file"])
def test_composition_matches_itk(saved_result, tmp_path, is_composite_file):
    composite = sitk.CompositeTransform([read_itk_field(saved_result / "warp.nii.gz"), ITK_RIGID])
    if is_composite_file:
        transforms = tmp_path / "composite.h5"
        sitk.WriteTransform(composite, str(transforms))
    else:
        transforms = [saved_result, tmp_path / "rigid.tfm"]
        sitk.WriteTransform(ITK_RIGID, str(transforms[1]))
    reference = make_grid((9, 8, 7), [4, -5, 6], (20, 0, 30))
    expected = transform_with_itk(composite, compute_voxel_centres(reference).reshape(-1, 3)).reshape(
        *reference.shape, 3
    )
    actual = compute_sampling_points(load_result(saved_result).moving_grid, transforms, reference)
    assert_allclose(actual, expected, atol=0.01)


def test_composition_is_resampled_once(saved_result):
    """Resampling twice would blur a checkerboard of single voxels."""
    grid = load_result(saved_result).fixed_grid
    checkerboard = Image(np.indices(grid.shape).sum(0) % 2 * 0.5, grid)
    interior = (slice(15, -15),) * 3
    moved = voxwarp.apply(checkerboard, [f"inv:{saved_result}", saved_result])
    assert_allclose(moved.data[interior], checkerboard.data[interior], atol=0.005)


def test_composition_of_mismatched_spaces_is_rejected(run_failing_command, pair, saved_result, tmp_path):
    message = run_failing_command("apply", pair.moving, saved_result, saved_result, "-o", tmp_path / "moved.nii")
    assert "does not match the target grid" in message


@pytest.mark.parametrize(("spacing", "expected"), [(4, 4), ("native", [2.6, 2.3, 2.5])])
def test_spacing_sets_the_output_voxel_size(pair, saved_result, spacing, expected):
    assert_allclose(voxwarp.apply(pair.moving, saved_result, spacing=spacing).grid.spacing, expected, rtol=1e-5)


def test_spacing_that_exceeds_the_voxel_limit_is_rejected(pair, saved_result):
    with pytest.raises(InputError, match="limit"):
        voxwarp.apply(pair.moving, saved_result, spacing=1e-9)


def test_series_keeps_its_repetition_time(pair, saved_result, tmp_path):
    series_path = write_series(read_image(pair.moving), 3, tmp_path / "series.nii.gz")
    voxwarp.apply(series_path, saved_result, tmp_path / "moved.nii")
    header = nib.load(tmp_path / "moved.nii").header
    assert header.get_zooms()[3] == 1500
    assert header.get_xyzt_units() == ("mm", "msec")


def test_series_is_streamed(pair, saved_result, tmp_path):
    moving = read_image(pair.moving)
    peak_bytes = {}
    for volume_count in (3, 3, 60):  # The first run also allocates caches.
        series_path = write_series(moving, volume_count, tmp_path / "series.nii.gz")
        tracemalloc.start()
        voxwarp.apply(series_path, saved_result, tmp_path / "moved.nii", overwrite=True)
        peak_bytes[volume_count] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    last_volume = nib.load(tmp_path / "moved.nii").dataobj[..., 59]
    assert_allclose(last_volume, 60 * read_image(saved_result / "moved.nii.gz").data, atol=1e-3)
    # Without streaming, the input and the output would each need 57 more volumes.
    assert peak_bytes[60] - peak_bytes[3] < 20 * moving.data.nbytes
