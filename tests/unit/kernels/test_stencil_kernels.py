"""Finite-difference kernels, against the reference implementations and a closed form."""

import numpy as np
from kernel_checks import assert_matches_reference, make_noise, parametrize_shapes
from kernel_checks import provide_fused_backend as provide_fused_backend
from numpy.testing import assert_allclose

from voxwarp.kernels import cpu


@parametrize_shapes
def test_diffusion_matches_reference(backend, shape):
    assert_matches_reference(backend, "diffusion", make_noise(3, shape), (0.5, 1.0, 2.0), make_noise(3, shape))


@parametrize_shapes
def test_displacement_gradient_matches_reference(backend, shape):
    assert_matches_reference(
        backend,
        "compute_displacement_gradient",
        make_noise(2, shape, 1, has_nans=True),
        make_noise(2, shape, 2),
        make_noise(3, shape),
    )


@parametrize_shapes
def test_jacobian_determinants_match_reference(backend, shape):
    assert_matches_reference(backend, "compute_jacobian_determinants", make_noise(3, shape), make_noise(2, shape))


def test_jacobian_of_a_linear_field_is_its_determinant():
    matrix = np.array([[0.1, 0.3, 0], [-0.2, 0.2, 0.1], [0, 0.4, -0.3]])
    out = make_noise(2, (5, 6, 7))
    cpu.compute_jacobian_determinants(cpu.to_device(np.tensordot(matrix, np.indices((5, 6, 7)), 1)), out)
    assert_allclose(out, np.linalg.det(np.eye(3) + matrix), rtol=1e-5)
