"""SimpleITK as the independent reader of the transforms that voxwarp writes."""

import numpy as np
import SimpleITK as sitk
from phantoms import LPS

SAMPLE_POINTS = np.random.default_rng(0).uniform(-25, 25, (40, 3))  # RAS mm, inside the head phantom


def read_itk_field(path):
    return sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))


def transform_with_itk(transform, points):
    """Return (n, 3) `points` in RAS mm, mapped through a SimpleITK `transform`."""
    return LPS * np.array([transform.TransformPoint(point) for point in (LPS * points).tolist()])


def resample_with_itk(moving_path, result_directory):
    """Return the array of the moving image, resampled through the result's displacement field."""
    field = sitk.ReadImage(result_directory / "warp.nii.gz", sitk.sitkVectorFloat64)
    image = sitk.ReadImage(moving_path, sitk.sitkFloat32)
    if image.GetDimension() > field.GetDimension():
        image = image[:, :, 0]
    return sitk.GetArrayFromImage(sitk.Resample(image, sitk.Image(field), sitk.DisplacementFieldTransform(field))).T
