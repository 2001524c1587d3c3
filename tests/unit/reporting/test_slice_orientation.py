"""The slices of a report show anatomy in one orientation."""

import numpy as np
import pytest
from phantoms import make_grid

from voxwarp import Image
from voxwarp.reporting.slices import SliceView

RIGHT_ANTERIOR_SUPERIOR_MM = [14, 14, 14]


@pytest.mark.parametrize(
    ("spacing", "degrees"), [([2, 2, 4], (0, 0, 0)), ([-2, 4, 2], (90, 0, 0)), ([4, 2, -2], (0, 90, 90))]
)
def test_sphere_appears_round_and_top_left_for_any_storage_order(spacing, degrees):
    grid = make_grid(tuple(120 // np.abs(spacing)), spacing, degrees)
    offsets = grid.to_world(np.moveaxis(np.indices(grid.shape), 0, -1)) - RIGHT_ANTERIOR_SUPERIOR_MM
    image = Image((np.linalg.norm(offsets, axis=-1) < 30).astype(np.float32), grid)
    for plane in SliceView.from_image(image).sample_values(image):
        rows, columns = np.nonzero(plane > 0.5)
        assert max(rows.mean(), columns.mean()) < 150
        assert np.ptp(rows) == pytest.approx(np.ptp(columns), rel=0.08)
