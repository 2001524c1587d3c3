"""The classes and the intensities of a dataset's labels."""

from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxwarp.training.synthesis.label_scheme import LabelScheme

FREESURFER_LABELS = [2, 3, 4, 10, 11, 12, 17, 24, 25, 41, 42, 43, 49, 50, 51, 53, 511, 515]
BRAIN_SCHEME = LabelScheme(FREESURFER_LABELS)


def get_label_indices(*labels):
    return [1 + FREESURFER_LABELS.index(label) for label in labels]


@pytest.fixture(scope="module")
def intensity_samples():
    return np.array([BRAIN_SCHEME.sample_intensities(np.random.default_rng(seed)) for seed in range(600)])


def test_lesions_are_white_matter_and_extracerebral_labels_are_background():
    classes = BRAIN_SCHEME.classes[get_label_indices(17, 25, 24, 515)]
    assert_array_equal(np.take(BRAIN_SCHEME.class_labels, classes), [17, 2, 0, 0])


def test_mirroring_swaps_left_and_right_classes():
    classes = BRAIN_SCHEME.mirrored_classes[get_label_indices(17, 53, 25, 515)]
    assert_array_equal(np.take(BRAIN_SCHEME.class_labels, classes), [53, 17, 41, 0])


def test_consecutive_labels_are_not_taken_for_freesurfers():
    assert not LabelScheme(list(range(1, 60))).is_brain


def test_background_is_class_zero_beside_negative_labels():
    assert LabelScheme([-5, 7]).class_labels == [0, -5, 7]


def test_brain_contrasts_include_t1_t2_flair_and_every_other_tissue_order(intensity_samples):
    tissue_intensities = intensity_samples[:, get_label_indices(4, 3, 2)]  # CSF, grey matter, white matter
    counts = Counter("".join("cgw"[index] for index in order) for order in np.argsort(tissue_intensities))
    assert 0.45 < counts["cgw"] / len(intensity_samples) < 0.62  # T1
    assert min(counts["wgc"], counts["cwg"]) > 50  # T2 and FLAIR
    assert len(counts) == 6


def test_both_sides_of_a_structure_have_one_intensity(intensity_samples):
    assert_array_equal(*intensity_samples[:, get_label_indices(17, 53)].T)


def test_canonical_brain_is_a_skull_stripped_t1():
    intensities = BRAIN_SCHEME.get_canonical_intensities()[get_label_indices(515, 4, 3, 2)]
    assert_allclose(intensities, [0, 0.25, 0.68, 1])


def test_consecutive_labels_of_other_anatomy_have_distinct_canonical_intensities():
    intensities = LabelScheme(list(range(1, 20))).get_canonical_intensities()
    assert intensities[0] == 0
    assert intensities.max() <= 1
    assert np.abs(np.diff(intensities)).min() > 0.25
