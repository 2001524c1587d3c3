"""Voting weights and weighted voting."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from phantoms import make_grid

from voxwarp.operations.label_fusion import WeightedLabelMap, compute_local_weights, fuse_labels


def test_fuse_labels_returns_the_weighted_mode():
    rng = np.random.default_rng(0)
    shape = (7, 1, 3, 9, 11)
    labels = rng.choice([0, 3, 70_000], shape)
    weights = rng.random(shape)
    expected = []
    for voxel_labels, voxel_weights in zip(labels.reshape(7, -1).T, weights.reshape(7, -1).T, strict=True):
        total_weights = Counter()
        for label, weight in zip(voxel_labels, voxel_weights, strict=True):
            total_weights[label] += weight
        expected.append(total_weights.most_common(1)[0][0])
    assert_array_equal(fuse_labels(list(map(WeightedLabelMap, labels, weights))).ravel(), expected)


@pytest.fixture(scope="module")
def weights():
    """The weights of an atlas that is correlated with the image for x < 20, unrelated for x < 40, and then missing."""
    fixed, noise = np.random.default_rng(0).random((2, 1, 1, 40, 60), np.float32)
    x = np.arange(60)
    moved = np.where(x < 20, fixed / 2, np.where(x < 40, noise, np.float32(np.nan)))
    return compute_local_weights(fixed, moved, make_grid((60, 40), 1)).astype(float)


def test_weights_are_higher_where_the_atlas_is_correlated(weights):
    assert weights[..., :10].min() > 5 * weights[..., 30:34].max()


def test_weights_are_zero_where_the_atlas_is_missing(weights):
    assert not weights[..., 40:].any()
