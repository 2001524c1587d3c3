"""An additional term of the objective: the squared difference of a network's feature maps."""

from dataclasses import dataclass

import numpy as np

from voxwarp.geometry.grid import Grid
from voxwarp.kernels.backend import BoundaryMode, DeviceArray, FloatArray, SamplingMap
from voxwarp.preprocessing.pyramid import ImagePyramid
from voxwarp.similarity.mse import MSE
from voxwarp.similarity.terms import SimilarityTerm


@dataclass(frozen=True)
class FeatureMaps:
    """Multi-channel features of both images, on any grids, and the weight of their term relative to LNCC."""

    fixed: ImagePyramid
    moving: ImagePyramid
    weight: float


class FeatureTerm:
    """The term of `maps` for a field on `grid`. It is evaluated on the features' own grid, which may be coarser.

    Each evaluation writes `gradient`, (3, Z, Y, X) on `grid`: the weighted derivative of the term by the field.
    """

    def __init__(self, maps: FeatureMaps, matrix: FloatArray, grid: Grid, spacing: float, weight: float) -> None:
        self._term = SimilarityTerm.from_pyramids(maps.fixed, maps.moving, MSE, matrix, spacing, 0)
        self._sampling_map = self._term.get_sampling_map(matrix)
        feature_grid = self._term.grid
        index_map = grid.get_index_map(feature_grid)
        self._field_sampling = SamplingMap.from_matrix(feature_grid.get_index_map(grid))
        self._gradient_sampling = SamplingMap.from_matrix(index_map)
        # Displacements change their basis by the index map, and gradients by its transpose.
        self._field_basis_change = SamplingMap(np.zeros((3, 4)), index_map[:3, :3])
        self._gradient_basis_change = SamplingMap(np.zeros((3, 4)), weight * maps.weight * index_map[:3, :3].T)
        self._field = self._term.backend.empty((3, *feature_grid.array_shape))
        self.gradient = self._term.backend.empty((3, *grid.array_shape))

    def evaluate(self, field: DeviceArray) -> None:
        """Update `gradient` for `field`."""
        backend = self._term.backend
        backend.warp(field, None, self._field_sampling, BoundaryMode.EDGE, self._field)
        backend.compute_positions(self._field, self._field_basis_change, 0, self._field)
        self._term.evaluate(self._sampling_map, self._field)
        feature_gradient = self._term.displacement_gradient
        backend.compute_positions(feature_gradient, self._gradient_basis_change, 0, feature_gradient)
        backend.warp(feature_gradient, None, self._gradient_sampling, BoundaryMode.ITK, self.gradient)
