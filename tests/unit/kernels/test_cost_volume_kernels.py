"""The kernels of the discrete search, against direct NumPy."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from voxwarp.kernels.cpu.cost_volume import compute_correlation_volume, select_displacements

CASES = [((3, 4, 5), (2, 1, 2), (1, 2, 7)), ((1, 3, 4), (1, 2, 2), (0, 3, 2))]  # Cell counts, cell shape, radii


@pytest.mark.parametrize(("cell_counts", "cell_shape", "radii"), CASES)
def test_correlation_volume_and_its_penalised_maxima(cell_counts, cell_shape, radii):
    rng = np.random.default_rng(0)
    shape = np.multiply(cell_counts, cell_shape)
    fixed = rng.standard_normal((2, *shape), np.float32)
    moving = rng.standard_normal((2, *(shape + 2 * np.array(radii))), np.float32)
    shifts = np.array(list(itertools.product(*(range(2 * radius + 1) for radius in radii))))
    products = np.stack([(fixed * moving[:, *map(slice, shift, shift + shape)]).sum(0) for shift in shifts], -1)
    expected = products.reshape(*np.ravel([cell_counts, cell_shape], "F"), -1).sum((1, 3, 5))
    volume = compute_correlation_volume(fixed, moving, cell_shape)
    assert_allclose(volume[..., : 2 * radii[2] + 1].reshape(expected.shape), expected, atol=1e-5)

    targets = rng.standard_normal((3, *cell_counts), np.float32)
    weights = np.array([0.3, 0.1, 0.2])
    penalties = (shifts - radii - np.moveaxis(targets, 0, -1)[..., None, :]) ** 2 @ weights
    expected_displacements = np.moveaxis((shifts - radii)[(expected - penalties).argmax(-1)], -1, 0)
    assert_array_equal(select_displacements(volume, radii[2], targets, weights), expected_displacements)
