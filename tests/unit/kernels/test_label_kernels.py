"""The kernels that turn class probabilities into labels and masks, against SciPy."""

import numpy as np
import pytest
from scipy import ndimage

from voxwarp.geometry.grid import apply_matrix, build_affine
from voxwarp.kernels.cpu.classification import classify_voxels, select_candidates
from voxwarp.kernels.cpu.components import fill_holes, select_largest_component


def test_candidates_are_the_most_probable_classes():
    probabilities = np.random.default_rng(0).uniform(0.02, 1, (9, 3, 4, 5)).astype(np.float32)
    classes, _ = select_candidates(probabilities)
    assert np.array_equal(np.moveaxis(classes, -1, 0), np.argsort(-probabilities, 0)[:4])


@pytest.mark.parametrize("depth", [1, 5])
def test_classification_matches_dense_interpolation(depth):
    rng = np.random.default_rng(0)
    probabilities = rng.uniform(0.02, 1, (4, depth, 6, 7)).astype(np.float32)
    bins = rng.integers(0, 8, (2 * depth + 1, 15, 17), np.uint8)
    log_likelihoods = rng.normal(size=(4, 8)).astype(np.float32)
    index_map = build_affine(0.5 * np.eye(3) + rng.normal(0, 0.02, (3, 3)), [-0.3, -0.9, -0.7])
    points = apply_matrix(index_map, np.moveaxis(np.indices(bins.shape), 0, -1))
    is_inside = ((points >= -0.5) & (points < np.array(probabilities.shape[1:]) - 0.5)).all(-1)
    coordinates = np.moveaxis(points, -1, 0)
    priors = [ndimage.map_coordinates(np.log(row), coordinates, order=1, mode="nearest") for row in probabilities]
    expected = (priors + log_likelihoods[:, bins]).argmax(0) * is_inside
    assert np.array_equal(classify_voxels(select_candidates(probabilities), index_map, bins, log_likelihoods), expected)


def test_largest_component_matches_scipy():
    mask = np.random.default_rng(0).random((9, 11, 13)).T < 0.35
    components, _ = ndimage.label(mask)
    assert np.array_equal(select_largest_component(mask), components == np.bincount(components[mask]).argmax())


def test_empty_mask_has_no_component():
    assert not select_largest_component(np.zeros((2, 3, 4), bool)).any()


def test_filled_holes_match_scipy():
    mask = np.random.default_rng(0).random((9, 11, 13)) < 0.7
    assert np.array_equal(fill_holes(mask), ndimage.binary_fill_holes(mask))
