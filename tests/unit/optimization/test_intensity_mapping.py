"""Mapping one image of a multimodal pair to the contrast of the other."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from phantoms import make_grid

from voxwarp import Affine
from voxwarp.geometry.transform import AffineAndField
from voxwarp.kernels import cpu
from voxwarp.optimization.intensity_mapping import match_intensities
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel


@pytest.mark.parametrize("source_index", [0, 1])
def test_image_that_predicts_the_other_is_mapped_to_its_intensities(source_index):
    grid = make_grid((40, 44, 36), 3)
    source = np.random.default_rng(0).uniform(0, 1, (1, *grid.array_shape))
    target = np.interp(source, [0, 0.3, 0.6, 1], [0, 0.5, 1, 0.2])  # It is not invertible.
    source[:, :3] = np.nan
    volumes = (source, target) if source_index == 0 else (target, source)
    images = [ImagePyramid(PyramidLevel(cpu.to_device(volume), grid), grid, True, cpu, "image") for volume in volumes]
    actual = match_intensities(*images, AffineAndField(grid, None, Affine(np.eye(4))), 3)
    assert actual[1 - source_index] is images[1 - source_index]
    assert_allclose(actual[source_index].finest_level.volume, np.where(np.isnan(source), np.nan, target), atol=0.04)
