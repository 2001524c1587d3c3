"""Similarity metrics and their gradients, against the reference implementations and closed forms."""

import numpy as np
import pytest
import torch
from kernel_checks import assert_matches_reference, make_noise, parametrize_shapes
from kernel_checks import provide_fused_backend as provide_fused_backend
from numpy.testing import assert_allclose

from voxwarp.kernels import cpu, reference
from voxwarp.kernels.backend import LocalCCParameters, build_gaussian_kernel

WINDOWS = [
    LocalCCParameters(radii=(1, 2, 3), variance_floor=1e-3),
    LocalCCParameters(radii=(4, 4, 4), product_floor=1e-5, zero_padded=True),
]


def make_monomodal_inputs(shape, has_nans, is_weighted):
    fixed = make_noise(1, shape, 0, has_nans)
    moved = make_noise(1, shape, 1, has_nans) + make_noise(1, shape, 0)
    return fixed, moved, np.abs(make_noise(1, shape, 2)) if is_weighted else None


@parametrize_shapes
@pytest.mark.parametrize("has_nans", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_mse_matches_reference(backend, shape, has_nans, is_weighted):
    assert_matches_reference(backend, "mse", *make_monomodal_inputs(shape, has_nans, is_weighted), make_noise(1, shape))


@parametrize_shapes
@pytest.mark.parametrize("has_nans", [False, True])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("window", WINDOWS)
def test_lncc_matches_reference(backend, shape, has_nans, is_weighted, window):
    inputs = make_monomodal_inputs(shape, has_nans, is_weighted)
    assert_matches_reference(
        backend, "local_cc", *inputs, window, make_noise(1, shape), make_noise(3, shape), atol=2e-4
    )


def test_lncc_is_the_squared_correlation_in_a_window():
    fixed, moved = make_noise(1, (9, 9, 9)), make_noise(1, (9, 9, 9)) + make_noise(1, (9, 9, 9), 1)
    centre = np.zeros_like(fixed)
    centre[0, 4, 4, 4] = 1
    loss = reference.local_cc(*map(torch.from_numpy, (fixed, moved, centre)), LocalCCParameters(radii=(4, 4, 4)))
    assert_allclose(-loss, np.corrcoef(fixed.ravel(), moved.ravel())[0, 1] ** 2, rtol=1e-5)


@pytest.mark.parametrize("intensity", [0.7, 1000.0])
def test_lncc_is_bounded_in_constant_windows(intensity):
    fixed, moved = make_noise(1, (20, 20, 20)), make_noise(1, (20, 20, 20), 1)
    fixed[:, 2:18, 2:18, 2:18] = moved[:, 2:18, 2:18, 2:18] = intensity
    grad = np.empty_like(fixed)
    loss = cpu.local_cc(
        fixed, moved, None, LocalCCParameters(radii=(2, 2, 2), product_floor=1e-9), grad, make_noise(3, (20, 20, 20))
    )
    assert -1 <= loss / fixed.size <= 0
    assert np.isfinite(grad).all()


@parametrize_shapes
@pytest.mark.parametrize("has_nans", [False, True])
def test_mutual_information_matches_reference(backend, shape, has_nans):
    fixed = 0.7 + 0.15 * make_noise(1, shape, 0, has_nans)
    moved = 1.4 - fixed + 0.05 * make_noise(1, shape, 1)
    assert_matches_reference(
        backend, "mutual_information", fixed, moved, np.abs(make_noise(1, shape, 2)), make_noise(1, shape), atol=5e-3
    )


def test_mutual_information_of_gaussians_matches_closed_form():
    first, second = 0.15 * make_noise(2, (40, 50, 60))[:, None]
    loss = cpu.mutual_information(0.75 + first, 0.75 - 0.6 * first + 0.8 * second, None, None)
    correlation = 0.6 * 0.15**2 / (0.15**2 + (7 / 6) * (1.5 / 47) ** 2)  # The bins add their own variance.
    assert -loss / first.size == pytest.approx(-0.5 * np.log(1 - correlation**2), rel=0.02)


@parametrize_shapes
@pytest.mark.parametrize("has_nans", [False, True])
def test_mind_descriptor_matches_reference(backend, shape, has_nans):
    image = 0.7 + 0.15 * make_noise(1, shape, 0, has_nans)
    assert_matches_reference(
        backend,
        "compute_mind_descriptor",
        image,
        (0, 1, 2),
        build_gaussian_kernel([0, 0.8, 0.8]),
        1e-3,
        make_noise(12, shape),
    )
