"""Dice scores and the comparison of label sets."""

import numpy as np
import pytest
from phantoms import make_affine, make_grid

from voxwarp import Affine, InputError, LabelMap
from voxwarp.evaluation.overlap import compute_dice, find_shared_labels, find_unmatched_labels

GRID = make_grid((10, 1, 4), 1)
LARGE_LABEL = 2**40


def make_label_map(values_along_x):
    return LabelMap(np.broadcast_to(np.reshape(values_along_x, (10, 1, 1)), GRID.shape).astype(np.int64), GRID)


FIXED = make_label_map([LARGE_LABEL] * 4 + [0, 0, 9, 0, 2, 2])
MOVING = make_label_map([0, 0] + [LARGE_LABEL] * 4 + [0, 0, 2, 2])


def test_dice_supports_any_label_value():
    assert compute_dice(FIXED, MOVING, [Affine(np.eye(4))]) == [{2: 1.0, LARGE_LABEL: 0.5}]


def test_dice_resamples_the_moving_labels():
    assert compute_dice(FIXED, MOVING, [Affine(make_affine(shift=(2, 0, 0)))]) == [{2: 0.0, LARGE_LABEL: 1.0}]


def test_unmatched_labels_are_listed_by_role():
    assert find_unmatched_labels(FIXED, MOVING) == {"fixed": [9], "moving": []}


def test_maps_without_a_shared_label_are_rejected():
    with pytest.raises(InputError, match="no label in common"):
        find_shared_labels(FIXED, make_label_map([0] * 5 + [3] * 5))
