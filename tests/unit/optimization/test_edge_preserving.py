"""The edge-preserving regulariser keeps a jump of the field at an image edge, and smooths everything else."""

import numpy as np
from phantoms import make_grid

from voxwarp import Image
from voxwarp.kernels import cpu
from voxwarp.optimization.edge_preserving import EdgePreservingRegularizer
from voxwarp.optimization.regularizer import GAUSSIAN_REGULARIZER, RegularizerContext
from voxwarp.preprocessing.pyramid import preprocess_image


def test_only_the_jump_at_the_image_edge_survives():
    grid = make_grid((24, 24, 8), 1)
    z, y, x = np.indices(grid.array_shape)
    image = preprocess_image(Image(np.float32(x >= 12).T, grid))
    context = RegularizerContext(cpu, grid, np.ones(3), np.full(3, 1.5))
    jumps = []
    for regularizer in (GAUSSIAN_REGULARIZER, EdgePreservingRegularizer(image)):
        smoothed = cpu.empty((3, *grid.array_shape))
        regularizer.smooth_field(np.float32([x >= 12, y >= 12, z >= 0]), smoothed, context)
        np.testing.assert_allclose(smoothed[2], 1, atol=1e-5)
        jumps.append((smoothed[0, 4, 4, 12] - smoothed[0, 4, 4, 11], smoothed[1, 4, 12, 4] - smoothed[1, 4, 11, 4]))
    (gaussian_at_edge, gaussian_elsewhere), (at_edge, elsewhere) = jumps
    assert at_edge > 3 * gaussian_at_edge
    assert abs(elsewhere - gaussian_elsewhere) < 1e-5
