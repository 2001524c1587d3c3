"""Synthetic images agree with their label maps."""

import numpy as np
import pytest
from phantoms import make_grid, make_head_phantom

from voxwarp import Affine
from voxwarp.geometry.resample import resample
from voxwarp.kernels import cpu
from voxwarp.preprocessing.pyramid import PyramidLevel
from voxwarp.training.dataset import encode_labels
from voxwarp.training.synthesis.label_scheme import LabelScheme
from voxwarp.training.synthesis.synthesizer import ImageSynthesizer

OBLIQUE_GRID = make_grid((30, 34, 26), 3, (10, -20, 15))


def build_synthesizer(labels):
    scheme = LabelScheme(np.setdiff1d(labels.data, 0).tolist())
    label_indices = encode_labels(labels.array, scheme.label_values[1:])
    base_image = PyramidLevel(cpu.to_device(scheme.get_canonical_intensities()[label_indices]), labels.grid)
    return ImageSynthesizer.from_base_image(base_image, cpu.to_device(label_indices), scheme, cpu)


@pytest.fixture(scope="module")
def head_labels():
    return make_head_phantom(make_grid((40, 44, 36), 3))[1]


@pytest.fixture(scope="module")
def samples(head_labels):
    """Twenty synthetic images on `OBLIQUE_GRID`, each with its label values."""
    synthesizer = build_synthesizer(head_labels)
    scheme = synthesizer.label_scheme
    rngs = map(np.random.default_rng, range(20))
    results = [synthesizer.synthesize_image(OBLIQUE_GRID, None, scheme.classes, rng) for rng in rngs]
    return [(image, np.take(scheme.class_labels, classes.astype(int))) for image, classes in results]


def test_synthetic_labels_equal_the_resampled_label_map(head_labels, samples):
    expected = resample(head_labels, Affine(np.eye(4)), OBLIQUE_GRID, "label").array
    assert min(np.mean(labels == expected) for _, labels in samples) > 0.999


def test_synthetic_intensities_are_in_the_normalised_range(samples):
    for image, _ in samples:
        assert 0 <= image.min() < image.max() <= 1.5


def test_labels_explain_a_synthetic_image_best_without_a_shift(samples):
    def compute_correlation_ratio(image, labels):
        indices = labels.ravel()
        means = np.bincount(indices, image.ravel()) / np.bincount(indices).clip(1)
        return np.var(means[indices]) / image.var()

    unshifted, *shifted = (
        np.mean([compute_correlation_ratio(image, np.roll(labels, shift, 3)) for image, labels in samples])
        for shift in (0, 1, -1)
    )
    assert unshifted > max(0.6, *np.add(shifted, 0.05))
