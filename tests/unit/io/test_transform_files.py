"""Transform files: SimpleITK is the oracle for the ones that voxwarp writes, and corrupt ones are rejected."""

from pathlib import Path
from tempfile import TemporaryDirectory

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from grid_strategies import make_dense_transform, make_noise_image, oblique_grids
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from phantoms import LPS

from voxwarp import Affine, InputError, write_image
from voxwarp.geometry.resample import resample
from voxwarp.io.transforms import itk
from voxwarp.io.transforms.readers import read_transform
from voxwarp.io.transforms.writers import select_transform_writer

ITK_INTERPOLATORS = {"linear": sitk.sitkLinear, "cubic": sitk.sitkBSpline, "nearest": sitk.sitkNearestNeighbor}


@given(fixed=oblique_grids(), moving=oblique_grids(), interpolation=st.sampled_from(list(ITK_INTERPOLATORS)))
def test_resampling_through_a_written_field_matches_simpleitk(fixed, moving, interpolation):
    transform = make_dense_transform(fixed)
    image = make_noise_image(moving)
    with TemporaryDirectory() as directory:
        itk.write_field(transform, field_path := Path(directory, "warp.nii.gz"))
        write_image(image, image_path := Path(directory, "image.nii"))
        field = sitk.ReadImage(field_path, sitk.sitkVectorFloat64)
        itk_image = sitk.ReadImage(image_path)
    reference = sitk.Image(field)
    itk_moved = sitk.Resample(
        itk_image, reference, sitk.DisplacementFieldTransform(field), ITK_INTERPOLATORS[interpolation]
    )
    differences = np.abs(resample(image, transform, fixed, interpolation).data - sitk.GetArrayFromImage(itk_moved).T)
    assert np.mean(differences > 1e-3) < 0.003


@given(grid=oblique_grids(), name=st.sampled_from(["linear.mat", "linear.tfm"]))
def test_written_affine_maps_points_as_in_simpleitk(grid, name):
    transform = Affine(grid.affine)
    point = np.array([12.0, -7, 30])
    with TemporaryDirectory() as directory:
        itk.write_affine(transform, path := Path(directory, name))
        assert_allclose(transform(point), LPS * sitk.ReadTransform(path).TransformPoint(LPS * point), atol=1e-8)


def test_matlab_file_with_an_unknown_type_code_is_rejected(tmp_path):
    itk.write_affine(Affine(np.eye(4)), path := tmp_path / "a.mat")
    path.write_bytes(b"\0\0nan" + path.read_bytes()[2:])
    with pytest.raises(InputError, match="vectors of numbers"):
        read_transform(path)


def test_field_that_overflows_float32_is_rejected(tmp_path):
    field = nib.Nifti1Image(np.full((4, 4, 4, 1, 3), 1e300), np.eye(4))
    field.header.set_intent("vector")
    field.to_filename(path := tmp_path / "warp.nii")
    with pytest.raises(InputError, match="corrupt"):
        read_transform(path)


def test_suffix_of_another_convention_is_rejected_with_the_supported_ones():
    with pytest.raises(InputError, match=r"a\.lta: .*\.nii, \.nii\.gz, \.mat, \.fsl, \.txt"):
        select_transform_writer(Path("a.lta"), "fsl")
