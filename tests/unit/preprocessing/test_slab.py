"""Only zeros beyond a planar cut are marked as missing."""

import numpy as np
import pytest
from phantoms import compute_voxel_centres, make_grid, make_head_phantom

from voxwarp import Image
from voxwarp.preprocessing.pyramid import preprocess_image
from voxwarp.preprocessing.slab import mask_slab_padding


@pytest.mark.parametrize("slice_thickness", [2.5, 4, 5, 5.5, 6, 6.5, 7, 8, 10])
def test_rounded_object_is_unchanged_at_any_slice_thickness(slice_thickness):
    grid = make_grid((40, 48, int(110 / slice_thickness)), [3, 3, slice_thickness])
    image = preprocess_image(make_head_phantom(grid)[0])
    assert mask_slab_padding(image) is image


@pytest.mark.parametrize("normal", [(0, 0, 1), (1, 0, 0), (0.28, 0, 0.96)])
def test_both_sides_of_a_slab_are_missing(normal):
    grid = make_grid()
    distances = abs(compute_voxel_centres(grid) @ normal)
    slab = Image(make_head_phantom(grid)[0].data * (distances < 18), grid)
    is_missing = np.isnan(mask_slab_padding(preprocess_image(slab)).finest_level.volume[0].T)
    assert is_missing[distances > 20].all()
    assert not is_missing[distances < 14].any()
