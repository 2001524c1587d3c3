"""Exchange of transforms with other tools: `convert`, and sample files that those tools wrote."""

import nibabel as nib
import nitransforms
import numpy as np
import pytest
import SimpleITK as sitk
from itk_oracle import SAMPLE_POINTS, read_itk_field, transform_with_itk
from numpy.testing import assert_allclose
from scipy import ndimage

import voxwarp
from voxwarp import Affine, InputError, load_result, read_image
from voxwarp.io.transforms.readers import read_transform

MATRIX_FILE_NAMES = {"itk": "matrix.tfm", "fsl": "matrix.fsl", "freesurfer": "matrix.lta"}
NITRANSFORMS_FORMATS = {"itk": "itk", "fsl": "fsl", "freesurfer": "fs"}


@pytest.fixture(scope="module")
def result(saved_result):
    return load_result(saved_result)


def export_matrix(result_directory, convention, output_directory):
    path = output_directory / MATRIX_FILE_NAMES[convention]
    voxwarp.convert(result_directory, path, convention, linear_only=True)
    return path


def test_exported_inverse_undoes_the_transform_in_itk(result, saved_result, tmp_path):
    inverse_path = tmp_path / "inverse.nii.gz"
    voxwarp.convert(saved_result, inverse_path, inverse=True)
    assert read_image(inverse_path, volume=0).grid.matches(result.moving_grid)
    moving_points = transform_with_itk(read_itk_field(saved_result / "warp.nii.gz"), SAMPLE_POINTS)
    restored_points = transform_with_itk(read_itk_field(inverse_path), moving_points)
    assert np.linalg.norm(restored_points - SAMPLE_POINTS, axis=1).mean() < 0.1


def test_command_reports_the_inverse_consistency_error(run_cli, saved_result, tmp_path):
    messages = run_cli("convert", saved_result, "--inverse", "-o", tmp_path / "inverse.nii")[2]
    assert "Inverse-consistency error" in messages


@pytest.mark.parametrize("convention", MATRIX_FILE_NAMES)
def test_deformation_is_not_exported_as_a_matrix(saved_result, tmp_path, convention):
    with pytest.raises(InputError, match="linear_only=True"):
        voxwarp.convert(saved_result, tmp_path / MATRIX_FILE_NAMES[convention], convention)


@pytest.mark.parametrize(("given", "missing"), [("source", "reference"), ("reference", "source")])
def test_missing_grid_is_reported(pair, tmp_path, given, missing):
    with pytest.raises(InputError, match=f"`{missing}`"):
        voxwarp.convert(Affine(np.eye(4)), tmp_path / "matrix.fsl", "fsl", **{given: pair.fixed})


@pytest.mark.parametrize("convention", MATRIX_FILE_NAMES)
def test_nitransforms_reads_the_exported_matrix(pair, result, saved_result, tmp_path, convention):
    path = export_matrix(saved_result, convention, tmp_path)
    loaded = nitransforms.linear.load(
        path, NITRANSFORMS_FORMATS[convention], reference=nib.load(pair.fixed), moving=nib.load(pair.moving)
    )
    assert_allclose(loaded.matrix, result.transform.linear.matrix, atol=1e-3)


@pytest.mark.parametrize("convention", MATRIX_FILE_NAMES)
def test_apply_reads_the_exported_matrix(pair, result, saved_result, tmp_path, convention):
    actual = voxwarp.apply(pair.moving, export_matrix(saved_result, convention, tmp_path), reference=pair.fixed)
    expected = voxwarp.apply(pair.moving, result.transform.linear, reference=pair.fixed)
    assert_allclose(actual.data, expected.data, atol=1e-4)


@pytest.mark.parametrize(("convention", "name"), [("learn2reg", "field.nii.gz"), ("voxelmorph", "field.npz")])
def test_voxel_displacements_reproduce_the_moved_image(pair, result, saved_result, tmp_path, convention, name):
    path = tmp_path / name
    voxwarp.convert(saved_result, path, convention)
    field = np.load(path)["vol"] if path.suffix == ".npz" else nib.load(path).get_fdata()
    positions = np.indices(result.moved.shape) + np.moveaxis(field, -1, 0)
    moved = ndimage.map_coordinates(read_image(pair.moving).data, positions, order=1)
    head_mask = read_image(pair.labels[0]).data > 0
    assert_allclose(moved[head_mask], result.moved.data[head_mask], atol=1e-3)


def test_apply_reads_the_exported_fsl_field(pair, result, saved_result, tmp_path):
    voxwarp.convert(saved_result, tmp_path / "field.nii", "fsl")
    moved = voxwarp.apply(pair.moving, f"fsl:{tmp_path / 'field.nii'}", reference=pair.fixed)
    assert_allclose(moved.data, result.moved.data, atol=1e-3)


def test_fsl_field_of_an_affine_equals_the_inverse_flirt_matrix(result, saved_result, tmp_path):
    for name in ("linear.nii", "linear.mat"):
        voxwarp.convert(saved_result, tmp_path / name, "fsl", linear_only=True)
    first_voxel = [(result.fixed_grid.shape[0] - 1) * result.fixed_grid.spacing[0], 0, 0, 1]  # FSL mirrors x.
    actual = nib.load(tmp_path / "linear.nii").dataobj[0, 0, 0] + first_voxel[:3]
    expected = np.linalg.solve(np.loadtxt(tmp_path / "linear.mat"), first_voxel)[:3]
    assert_allclose(actual, expected, atol=0.01)


def test_matrix_without_a_convention_prefix_is_rejected(pair, saved_result, tmp_path):
    voxwarp.convert(saved_result, tmp_path / "linear.mat", "fsl", linear_only=True)
    with pytest.raises(InputError, match="bare 4×4"):
        voxwarp.apply(pair.moving, tmp_path / "linear.mat", reference=pair.fixed)


def test_sample_files_of_one_transform_are_equivalent(data):
    lta_paths = sorted((data / "formats/transforms").glob("nitransforms/regressions/*image.lta"))
    assert lta_paths
    for lta_path in lta_paths:
        expected = read_transform(lta_path)
        lta_variants = lta_path.parent.glob(f"{lta_path.stem}_type*")
        for path in [lta_path.with_suffix(".tfm"), lta_path.with_suffix(".fsl"), *lta_variants]:
            actual = read_transform(path, None, expected.source, expected.target)
            assert_allclose(actual.transform(SAMPLE_POINTS), expected.transform(SAMPLE_POINTS), atol=0.01)


def test_sample_itk_files_are_read_as_by_simpleitk(data):
    for path in (data / "formats/transforms").rglob("*.*"):
        if path.name.endswith((".nii.gz", ".fsl", ".lta")):
            continue
        loaded = read_transform(path)
        transform = loaded.transform.get_transform(0) if path.name == "itktflist.tfm" else loaded.transform
        points = loaded.target.centre[None] if loaded.target else np.zeros((1, 3))
        assert_allclose(transform(points), transform_with_itk(sitk.ReadTransform(path), points), atol=0.01)
