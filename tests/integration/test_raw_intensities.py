"""Shading, outliers, signed values, padded slabs, masks and label maps register as well as a clean image."""

import numpy as np
import pytest
from phantoms import (
    compute_mean_error_mm,
    compute_voxel_centres,
    make_affine,
    make_grid,
    make_head_phantom,
    make_smooth_deformation,
)
from scipy import ndimage

from voxwarp import Affine, Image, register

GRID = make_grid()
POINTS = compute_voxel_centres(GRID)
DEFORMATION = make_smooth_deformation()
FIXED, FIXED_LABELS = make_head_phantom(GRID, DEFORMATION)
MOVING, MOVING_LABELS = make_head_phantom(GRID)
IS_TISSUE = MOVING.data > 0


def add_shading(data):
    return data * np.exp(POINTS @ [0.008, 0, 0.016])


def add_outliers(data):
    rng = np.random.default_rng(0)
    is_outlier = IS_TISSUE & ~ndimage.binary_erosion(IS_TISSUE) & (rng.random(data.shape) < 0.2)
    return np.where(is_outlier, 10 ** rng.uniform(1, 3, data.shape), data)


def standardize_tissue(data):
    return np.where(IS_TISSUE, (data - data[IS_TISSUE].mean()) / data[IS_TISSUE].std(), 0)


@pytest.fixture(scope="module")
def clean_error_mm():
    return compute_mean_error_mm(register(FIXED, MOVING).transform, DEFORMATION, FIXED)


@pytest.mark.parametrize("corrupt", [add_shading, add_outliers, standardize_tissue])
def test_corrupted_intensities_cost_little_accuracy(clean_error_mm, corrupt):
    result = register(FIXED, Image(corrupt(MOVING.data), GRID))
    assert compute_mean_error_mm(result.transform, DEFORMATION, FIXED) < clean_error_mm + 0.3


@pytest.mark.parametrize("normal", [(0, 0, 1), (0.28, 0, 0.96)], ids=["axial", "oblique"])
def test_zeros_around_a_slab_are_not_aligned_to_the_outline(normal):
    heights = POINTS @ normal
    result = register(FIXED, Image(MOVING.data * (abs(heights) < 18), GRID))
    covered = Image(FIXED.data * (abs(heights) < 14), GRID)
    assert compute_mean_error_mm(result.transform, DEFORMATION, covered) < 1.2


def test_masks_are_aligned_by_their_distance_maps():
    def make_bent_rod(points):
        return (np.hypot(points[..., 1] - 0.012 * points[..., 0] ** 2, points[..., 2]) < 6) & (abs(points[..., 0]) < 36)

    motion = Affine(make_affine((0, 0, 15), (8, 10, -6), [1.15, 0.6, 1]))
    fixed, moving = (
        Image(make_bent_rod(points).astype("u1"), GRID) for points in (POINTS, motion(DEFORMATION(POINTS)))
    )
    result = register(fixed, moving, labels=(fixed, moving))
    assert (result.summary["found"]["metric_used"], result.verdict != "failed") == ("mse", True)
    assert result.summary["dice"]["after"] > 0.9


def test_label_maps_are_aligned_label_by_label():
    result = register(FIXED_LABELS, MOVING_LABELS, labels=(FIXED_LABELS, MOVING_LABELS))
    assert result.summary["found"]["metric_used"] == "mse"
    assert result.summary["dice"]["after"] > 0.9
    assert result.summary["folded_percent"] == 0
