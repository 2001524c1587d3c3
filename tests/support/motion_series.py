"""Series of the head phantom with known motion."""

import nibabel as nib
import numpy as np
from phantoms import apply_matrix, compute_voxel_centres, make_affine, make_grid, make_head_phantom

from voxwarp import Affine

# Oblique and anisotropic, and too short along z for the head
SERIES_GRID = make_grid((34, 40, 18), (3.2, 3.2, 3.8), (5, -8, 12), (2, -3, 4))
NOISE_SD = 8


def make_random_walk(volume_count, step=0.4, seed=0):
    """Return rigid matrices from the first volume to each volume, with steps of about `step` mm and degrees."""
    parameters = np.random.default_rng(seed).normal(0, step, (volume_count, 6)).cumsum(0)
    return [make_affine(row[:3], row[3:]) for row in parameters - parameters[0]]


def make_series(matrices, grid=SERIES_GRID, change_contrast=lambda index, values: values):
    """Return the noisy (X, Y, Z, time) array in which volume i shows the head moved by `matrices[i]`."""
    volumes = [
        change_contrast(index, make_head_phantom(grid, Affine(matrix).inverse)[0].data)
        for index, matrix in enumerate(matrices)
    ]
    series = 1000 * np.stack(volumes, -1)
    return (series + np.random.default_rng(1).normal(0, NOISE_SD, series.shape)).astype(np.float32)


def save_series(series, path, grid=SERIES_GRID):
    """Write `series` with a repetition time of 2.5 s, and return `path`."""
    file = nib.Nifti1Image(series, grid.affine)
    file.set_qform(grid.affine, 1)
    file.header.set_zooms((*grid.spacing, 2.5))
    file.header.set_xyzt_units("mm", "sec")
    file.to_filename(path)
    return path


def compute_errors_mm(transforms, matrices, grid=SERIES_GRID):
    """Return each volume's mean error over the head, with the motion taken relative to the first volume."""
    points = compute_voxel_centres(grid)[np.atleast_3d(make_head_phantom(grid)[1].data) > 0][::7]
    reference_points = transforms[0].inverse(points)
    return np.array(
        [
            np.linalg.norm(transform(reference_points) - apply_matrix(matrix, points), axis=1).mean()
            for transform, matrix in zip(transforms, matrices, strict=True)
        ]
    )
