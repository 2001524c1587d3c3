"""BFGS from gradients alone, against closed forms and SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize

from voxwarp.optimization.bfgs import minimize_bfgs


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_minimum_of_an_ill_conditioned_quadratic_is_found_at_any_scale(seed, scale):
    rng = np.random.default_rng(seed)
    rotation = np.linalg.qr(rng.normal(size=(6, 6)))[0]
    hessian = scale * rotation @ np.diag(np.geomspace(1, 30, 6)) @ rotation.T
    expected = rng.normal(size=6)
    assert_allclose(minimize_bfgs(lambda x: hessian @ (x - expected), 6, 1e-5), expected, atol=1e-3)


def test_minimum_of_a_non_quadratic_function_matches_scipy():
    centres = np.random.default_rng(0).normal(2, 1, (9, 3))
    expected = optimize.minimize(lambda x: np.sqrt(1 + ((x - centres) ** 2).sum(1)).sum(), np.zeros(3)).x

    def compute_gradient(x):
        return ((x - centres) / np.sqrt(1 + ((x - centres) ** 2).sum(1, keepdims=True))).sum(0)

    assert_allclose(minimize_bfgs(compute_gradient, 3, 1e-5), expected, atol=1e-3)


def test_steps_stay_within_the_trust_radius():
    iterates = []
    minimize_bfgs(lambda x: iterates.append(x) or x - [12, 9], 2, 1e-3)
    assert np.linalg.norm(np.diff(iterates, axis=0), axis=1).max() == pytest.approx(1)
    assert_allclose(iterates[-1], [12, 9], atol=1e-2)


def test_zero_gradient_returns_the_start():
    assert_array_equal(minimize_bfgs(np.zeros_like, 4, 1e-3), np.zeros(4))


def test_unbounded_function_ends_at_a_finite_point():
    assert -41 < minimize_bfgs(np.ones_like, 1, 1e-3)[0] < -30
