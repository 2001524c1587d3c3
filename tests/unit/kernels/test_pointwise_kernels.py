"""Pointwise kernels, against the reference implementations."""

import numpy as np
from kernel_checks import assert_matches_reference, make_noise, parametrize_shapes
from kernel_checks import provide_fused_backend as provide_fused_backend

from voxwarp.kernels.backend import AdamStep


@parametrize_shapes
def test_affine_gradient_matches_reference(backend, shape):
    assert_matches_reference(backend, "compute_affine_gradient", make_noise(3, shape), atol=1e-3)


@parametrize_shapes
def test_rescale_matches_reference(backend, shape):
    assert_matches_reference(
        backend, "rescale", make_noise(1, shape, has_nans=True), -0.5, 0.5, 1.5, make_noise(1, shape)
    )


@parametrize_shapes
def test_adam_step_matches_reference(backend, shape):
    step = AdamStep(
        step_number=np.array([3]), learning_rate=1.5, epsilon=0.2, beta1=0.6, beta2=0.9, axis_scales=(0.0, 0.5, 1.0)
    )
    assert_matches_reference(
        backend, "apply_adam", make_noise(3, shape), make_noise(3, shape, 1), np.abs(make_noise(1, shape, 2)), step
    )
