"""Interpolation, composition and inversion, against the reference implementations and SciPy."""

import numpy as np
import pytest
import torch
from kernel_checks import assert_matches_reference, make_noise, parametrize_shapes
from kernel_checks import provide_fused_backend as provide_fused_backend
from numpy.testing import assert_allclose
from scipy import ndimage

from voxwarp.kernels import cpu, reference
from voxwarp.kernels.backend import IDENTITY_MAP, BoundaryMode, SamplingMap

AFFINE_MAP = SamplingMap.from_matrix(
    np.array([[1.03, 0.02, 0.01, -0.21], [0.03, 0.9, -0.02, 0.33], [-0.05, 0.1, 1.1, -0.7]])
)


@parametrize_shapes
@pytest.mark.parametrize("border", [BoundaryMode.ZERO, BoundaryMode.EDGE, BoundaryMode.ITK, BoundaryMode.MISSING])
def test_warp_with_field_matches_reference(backend, shape, border):
    assert_matches_reference(
        backend,
        "warp",
        make_noise(2, shape),
        make_noise(3, (4, 7, 19), 1),
        AFFINE_MAP,
        border,
        make_noise(2, (4, 7, 19)),
    )


@parametrize_shapes
@pytest.mark.parametrize("border", [BoundaryMode.ZERO, BoundaryMode.EDGE, BoundaryMode.ITK, BoundaryMode.MISSING])
def test_warp_without_field_matches_reference(backend, shape, border):
    assert_matches_reference(backend, "warp", make_noise(1, shape), None, AFFINE_MAP, border, make_noise(1, shape))


@pytest.mark.parametrize(("border", "mode"), [(BoundaryMode.ZERO, "grid-constant"), (BoundaryMode.EDGE, "nearest")])
def test_warp_matches_scipy_linear_interpolation(border, mode):
    source = make_noise(1, (9, 10, 11))
    field = 2 * make_noise(3, (9, 10, 11), 1)
    out = np.empty_like(source)
    cpu.warp(source, field, IDENTITY_MAP, border, out)
    assert_allclose(
        out[0], ndimage.map_coordinates(source[0], np.indices(out.shape[1:]) + field, order=1, mode=mode), atol=1e-5
    )


@parametrize_shapes
def test_cubic_warp_matches_reference(backend, shape):
    assert_matches_reference(
        backend, "warp_cubic", make_noise(1, shape), make_noise(3, shape, 1), AFFINE_MAP, make_noise(1, shape)
    )


@parametrize_shapes
@pytest.mark.parametrize("vote", [False, True])
def test_label_warp_matches_reference(backend, shape, vote):
    labels = np.rint(make_noise(1, shape)) * 7
    assert_matches_reference(
        backend, "warp_labels", labels, make_noise(3, shape, 1), AFFINE_MAP, vote, make_noise(1, shape)
    )


@parametrize_shapes
def test_positions_match_reference(backend, shape):
    assert_matches_reference(
        backend, "compute_positions", make_noise(3, shape, 1), AFFINE_MAP, 0.0, make_noise(3, shape)
    )


@parametrize_shapes
def test_quantized_positions_match_reference(backend, shape):
    assert_matches_reference(backend, "compute_positions", None, IDENTITY_MAP, 2.0, make_noise(3, shape))


@parametrize_shapes
def test_composition_matches_reference(backend, shape):
    assert_matches_reference(backend, "compose", make_noise(3, shape), make_noise(3, shape, 1), make_noise(3, shape))


@parametrize_shapes
def test_inversion_matches_reference(backend, shape):
    assert_matches_reference(
        backend, "invert", 0.08 * make_noise(3, shape) + 1, 3 * make_noise(3, shape, 1), make_noise(3, shape), atol=1e-3
    )


def test_inversion_recovers_a_fivefold_stretch(backend):
    x = np.arange(24, dtype=np.float32)
    field = np.zeros((3, 1, 2, 24), np.float32)
    field[2] = np.interp(x, [0, 9, 12, 23], [0, 3, 18, 23]) - x
    targets = np.indices((1, 2, 24), np.float32)
    assert_matches_reference(backend, "invert", field, targets, targets, atol=2e-3)
    actual = reference.invert(torch.from_numpy(field), torch.from_numpy(targets))
    assert_allclose(actual[2, 0, 0], np.interp(x, [0, 3, 18, 23], [0, 9, 12, 23]), atol=2e-3)
