"""Scores of an exported displacement field, computed with SimpleITK and NumPy and without voxwarp's code."""

from typing import NamedTuple

import numpy as np
import SimpleITK as sitk


class FieldScores(NamedTuple):
    """The overlap after registration, and the regularity of the field over the labelled voxels."""

    dice: float
    folded_percent: float  # det J ≤ 0 by central differences
    folded_strict_percent: float  # det J ≤ 0 by forward or by backward differences
    sd_log_j: float


def read_label_map(path):
    """Return the label map at `path` as a SimpleITK image."""
    return sitk.ReadImage(path, sitk.sitkUInt32)


def compute_mean_dice(fixed, moved, moving=None):
    """Return the mean Dice of `fixed` and `moved`, over the labels of `fixed` that `moving`, if given, also has."""
    overlap = sitk.LabelOverlapMeasuresImageFilter()
    overlap.Execute(fixed, moved)
    labels = np.intersect1d(*map(sitk.GetArrayViewFromImage, (fixed, fixed if moving is None else moving)))
    return np.mean([overlap.GetDiceCoefficient(int(label)) for label in labels if label])


def score_field(pair, field_path):
    """Return the `FieldScores` of the ITK displacement field between a `pair` of fixed and moving subject."""
    fixed, moving = (read_label_map(subject.labels) for subject in pair)
    field = sitk.ReadImage(field_path, sitk.sitkVectorFloat64)
    if field.GetDimension() < fixed.GetDimension():
        fixed, moving = fixed[:, :, 0], moving[:, :, 0]
    regularity = _compute_regularity(field, sitk.GetArrayViewFromImage(fixed) > 0)
    # The transform takes over the field's buffer, so it is built last.
    moved = sitk.Resample(moving, fixed, sitk.DisplacementFieldTransform(field), sitk.sitkNearestNeighbor)
    return FieldScores(compute_mean_dice(fixed, moved, moving), *regularity)


def score_landmarks(pair, field_path):
    """Return the mean landmark error, followed by the regularity of `FieldScores` within the landmarks' bounds."""
    fixed_points, moving_points = (np.loadtxt(subject.landmarks, skiprows=2) for subject in pair)
    field = sitk.ReadImage(field_path, sitk.sitkVectorFloat64)
    indices = np.array([field.TransformPhysicalPointToIndex(point) for point in fixed_points])[:, ::-1]
    mask = np.zeros(field.GetSize()[::-1], bool)
    mask[tuple(map(slice, indices.min(0).clip(0), indices.max(0) + 1))] = True
    regularity = _compute_regularity(field, mask)
    mapped_points = list(map(sitk.DisplacementFieldTransform(field).TransformPoint, fixed_points))
    return np.linalg.norm(mapped_points - moving_points, axis=1).mean(), *regularity


def _compute_regularity(field, mask):
    forward, backward, central = _compute_determinants(field, mask)
    strict_fraction = np.mean(np.minimum(forward, backward) <= 0)
    return 100 * np.mean(central <= 0), 100 * strict_fraction, np.log(central[central > 0]).std()


def average_scores(scores):
    """Return the mean of several `FieldScores`."""
    return FieldScores(*np.mean(scores, 0))


def _compute_determinants(field, mask):
    """Return det J by forward, backward and central differences, at the voxels of `mask` that are not on the border."""
    ndim = field.GetDimension()
    voxel_axes = np.reshape(field.GetDirection(), (ndim, ndim)) * field.GetSpacing()
    displacement = (sitk.GetArrayFromImage(field) @ np.linalg.inv(voxel_axes).T)[..., ::-1].astype(np.float32)
    interior = (slice(1, -1),) * ndim

    def compute_differences(sign):
        columns = [
            sign * (np.roll(displacement, -sign, axis) - displacement)[interior][mask[interior]] for axis in range(ndim)
        ]
        return np.stack(columns, -1)

    forward, backward = compute_differences(1), compute_differences(-1)
    return [np.linalg.det(np.eye(ndim) + gradient) for gradient in (forward, backward, (forward + backward) / 2)]
