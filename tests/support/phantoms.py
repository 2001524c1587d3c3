"""Analytic head phantoms, which can be sampled on any grid through any known transform."""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
from scipy.spatial.transform import Rotation

from voxwarp import Grid, Image, LabelMap

LPS = np.array([-1.0, -1.0, 1.0])
_RNG = np.random.default_rng(5)
_CENTRES = _RNG.uniform(-1, 1, (14, 3)) * [26, 34, 20] * (np.arange(14) % 2 * 0.9 + 0.1)[:, None] ** [0, 0, 1]
_RADII = _RNG.uniform(7, 13, 14)
_INTENSITIES = _RNG.uniform(0.1, 0.5, 14) * np.resize([1, -0.8, 1], 14)
_WAVE_VECTORS = _RNG.normal(0, 0.16, (10, 3))


def make_affine(degrees=(0, 0, 0), shift=(0, 0, 0), scale=1):
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_rotvec(degrees, degrees=True).as_matrix() * scale
    matrix[:3, 3] = shift
    return matrix


def apply_matrix(matrix, points):
    return points @ matrix[:3, :3].T + matrix[:3, 3]


def make_grid(shape=(48, 56, 44), spacing=2.5, degrees=(0, 0, 0), centre=(0, 0, 0)):
    volume_shape = (*shape, 1)[:3]
    affine = make_affine(degrees, scale=spacing)
    affine[:3, 3] = centre - affine[:3, :3] @ (np.array(volume_shape) - 1) / 2
    return Grid.from_shape(shape, affine)


def compute_voxel_centres(grid):
    return grid.to_world(np.moveaxis(np.indices(grid.shape), 0, -1))


def make_smooth_deformation(size=3.0, seed=0, flat=False):
    """Return a smooth function that displaces points by about `size` mm. With `flat`, z is unchanged."""
    rng = np.random.default_rng(seed)
    wave_vectors = rng.normal(0, 0.045, (3, 3))
    phases = rng.uniform(0, 6, 3)
    return lambda points: points + size * np.sin(points @ wave_vectors + phases) * [1, 1, not flat]


def make_head_phantom(grid, transform=lambda points: points):
    """Return the image and the label map whose value at x is that of the head at `transform(x)`."""
    points = transform(compute_voxel_centres(grid))
    depth = (1 - np.linalg.norm(points / [46, 56, 40], axis=-1)) * 45
    values = 0.5 + 0.025 * np.sin(points @ _WAVE_VECTORS.T).sum(-1)
    labels = (depth > 0).astype(np.int16)
    for index, (centre, radius, intensity) in enumerate(zip(_CENTRES, _RADII, _INTENSITIES, strict=True)):
        blob_depth = radius - np.linalg.norm(points - centre, axis=-1)
        values = values + intensity * np.clip(blob_depth / 3 + 0.5, 0, 1)
        labels[(blob_depth > 0) & (depth > 0)] = 10 * (index + 1)
    values = (np.maximum(values, 0.08) * np.clip(depth / 3 + 0.5, 0, 1)).astype(np.float32)
    return Image(values.reshape(grid.data_shape), grid), LabelMap(labels.reshape(grid.data_shape), grid)


def save_image(image, path, dtype=None):
    """Write `image` with nibabel, independently of voxwarp's writer, and return `path`."""
    file = nib.Nifti1Image(image.data.astype(dtype or image.data.dtype), image.affine)
    file.set_qform(image.affine, 1)
    file.set_sform(image.affine, 1)
    file.to_filename(path)
    return path


def compute_mean_error_mm(transform, truth, fixed):
    """Return the mean distance in mm between `transform` and `truth`, over the foreground of `fixed`."""
    points = compute_voxel_centres(fixed.grid)[np.atleast_3d(fixed.data) > 0.05 * np.nanmax(fixed.data)]
    return np.linalg.norm(transform(points) - truth(points), axis=1).mean()


@dataclass
class Pair:
    """The files of two phantoms, and the true transform between them."""

    fixed: Path
    moving: Path
    labels: tuple[Path, Path]
    truth: object

    @classmethod
    def write(cls, directory):
        matrix = make_affine((12, -8, 15), (20, -30, 12), [1.05, 0.95, 1])
        deformation = make_smooth_deformation()
        fixed = make_head_phantom(make_grid((53, 58, 37), [2.2, 2.4, 3], (8, 5, -10)), deformation)
        grid = make_grid((50, 47, 61), [-2.6, 2.5, 2.3], (80, 10, 0), matrix[:3, 3])
        moving = make_head_phantom(grid, lambda points: apply_matrix(np.linalg.inv(matrix), points))
        names = ["fixed", "fixed_labels", "moving", "moving_labels"]
        paths = [
            save_image(image, directory / f"{name}.nii.gz")
            for image, name in zip([*fixed, *moving], names, strict=True)
        ]
        return cls(paths[0], paths[2], (paths[1], paths[3]), lambda points: apply_matrix(matrix, deformation(points)))
