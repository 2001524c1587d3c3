"""The upsampling of images with thick slices."""

import pytest
from numpy.testing import assert_allclose
from phantoms import compute_voxel_centres, make_grid

from voxwarp.kernels import cpu
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel


@pytest.fixture
def ramp():
    """An image with slices of 5 mm, whose intensity is the z coordinate."""
    grid = make_grid((20, 22, 8), [1, 1.5, 5], (10, 20, 30))
    return ImagePyramid(
        PyramidLevel(cpu.to_device(compute_voxel_centres(grid)[..., 2].T[None]), grid), grid, False, cpu, "ramp"
    )


def test_only_the_thick_axis_is_upsampled(ramp):
    upsampled = ramp.upsample_thick_slices(1)
    assert upsampled.grid.shape == upsampled.foreground_bounds.shape == (20, 22, 40)


def test_upsampled_intensities_keep_their_world_positions(ramp):
    upsampled = ramp.upsample_thick_slices(1)
    assert_allclose(upsampled.finest_level.volume[0, 11, 5, 7], upsampled.grid.to_world([7, 5, 11])[2], atol=1e-3)


def test_slices_near_the_target_spacing_are_not_upsampled(ramp):
    assert ramp.upsample_thick_slices(3) is ramp
