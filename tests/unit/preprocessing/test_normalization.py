"""Intensity ranges, against NumPy's percentiles, for arrays and for tensors."""

import numpy as np
import pytest
import torch

from voxwarp.preprocessing.normalization import compute_intensity_range, find_padding_value, sample_intensities

array_types = pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])


def make_object(background, low, high):
    data = np.full((1, 30, 40, 50), background, np.float32)
    data[:, 5:25, 5:35, 5:45] = np.random.default_rng(0).uniform(low, high, (20, 30, 40))
    return data


def compute_range(data, has_missing_voxels=False):
    return compute_intensity_range(data, sample_intensities(data), has_missing_voxels, "image")


@array_types
def test_range_spans_the_background_and_the_brightest_tissue(convert):
    data = make_object(-1000, -100, 300)
    assert compute_range(convert(data)) == pytest.approx((-1000, np.percentile(data[data > -1000], 99.5)))


@array_types
def test_bright_background_reverses_the_range(convert):
    data = make_object(255, 20, 200)
    assert compute_range(convert(data)) == pytest.approx((255, np.percentile(data[data < 255], 0.5)))


@array_types
def test_missing_voxels_are_ignored(convert):
    data = make_object(0, 1, 2)
    data[:, :10] = np.nan
    data[:, 10:12] = np.inf
    expected = np.percentile(data[np.isfinite(data) & (data > 0)], 99.5)
    assert compute_range(convert(data), has_missing_voxels=True) == pytest.approx((0, expected))


@array_types
def test_object_that_the_sample_misses_is_found(convert):
    data = np.zeros((1, 100, 100, 100), np.float32)
    data[0, 50, 50, 51] = 7
    assert not sample_intensities(data).any()
    assert compute_range(convert(data)) == (0, 7)


@pytest.mark.parametrize(("background", "expected"), [(-3024, -3024), (-1024, None)])
def test_padding_is_a_value_far_below_air(background, expected):
    assert find_padding_value(sample_intensities(make_object(background, -1000, 300))) == expected
