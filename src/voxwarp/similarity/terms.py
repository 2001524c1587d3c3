"""The similarity term of the objective (eq. 1) on one pyramid level, and its gradient by the transform."""

import math
from typing import Self

import numpy as np

from voxwarp.geometry.grid import Grid
from voxwarp.kernels.backend import Backend, BoundaryMode, DeviceArray, FloatArray, SamplingMap, Scalar
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel
from voxwarp.similarity.metric import MetricContext, SimilarityMetric

_MIN_WINDOW_VOXELS = 25  # Fewer correlate by chance.


def compute_window_radii(grid: Grid, radius_mm: float) -> tuple[int, ...]:
    """Return the radii in voxels along (Z, Y, X). A window that lies within one slice is at least 5 × 5 voxels."""
    radii = np.rint(grid.mm_to_voxels(radius_mm))
    if (2 * radii + 1).prod() < _MIN_WINDOW_VOXELS:
        radii = np.rint(grid.mm_to_voxels(2 * grid.finest_spacing))
    return tuple(np.minimum(radii, np.array(grid.array_shape) - 1).astype(int))


class SimilarityTerm:
    """A metric between a fixed and a warped moving level, with the buffers that every evaluation reuses.

    Each evaluation writes `displacement_gradient`, (3, Z, Y, X): the derivative of the loss by a small displacement
    of each voxel of `grid`, applied before the transform.
    """

    def __init__(
        self,
        fixed: PyramidLevel,
        moving: PyramidLevel,
        metric: SimilarityMetric,
        initial_affine: FloatArray,
        window_radius_mm: float,
        backend: Backend,
    ) -> None:
        self.grid = fixed.grid
        self.metric = metric
        self.backend = backend
        self.displacement_gradient = backend.empty((3, *self.grid.array_shape))
        radii = compute_window_radii(self.grid, window_radius_mm)
        self._context = MetricContext(backend, radii, initial_affine, self.displacement_gradient)
        self._fixed, self._moving = metric.prepare_level(fixed, moving, self._context)
        _check_prepared_levels(metric, self.grid.array_shape, self._fixed, self._moving)
        self._target = self._fixed.volume  # What `_moved` was last compared with
        self._moved = backend.empty(self._target.shape)
        self._intensity_gradient = backend.empty(self._target.shape)
        self._world_from_fixed = self.grid.array_affine
        self._moving_from_world = np.linalg.inv(self._moving.grid.array_affine)

    @classmethod
    def from_pyramids(
        cls,
        fixed: ImagePyramid,
        moving: ImagePyramid,
        metric: SimilarityMetric,
        initial_affine: FloatArray,
        spacing: float,
        window_radius_mm: float,
    ) -> Self:
        """Return the term on the foreground of `fixed`, with voxels of about `spacing` mm."""
        levels = fixed.get_foreground_level(spacing), moving.get_level(spacing)
        return cls(*levels, metric, initial_affine, window_radius_mm, fixed.backend)

    def get_sampling_map(self, matrix: FloatArray) -> SamplingMap:
        """Return the map from fixed to moving array indices for a `matrix` in RAS mm."""
        return SamplingMap.from_matrix(self._moving_from_world @ matrix @ self._world_from_fixed)

    def evaluate(self, sampling_map: SamplingMap, field: DeviceArray | None) -> Scalar:
        """Return the loss of the transform p → sampling_map(p + field(p)), and update `displacement_gradient`."""
        self.backend.warp(self._moving.volume, field, sampling_map, BoundaryMode.MISSING, self._moved)
        return self._compare_volumes(self._target, self._moved)

    def compute_affine_gradient_and_loss(self, sampling_map: SamplingMap) -> DeviceArray:
        """Return the 12 elements of the gradient by a 3×4 matrix, then the loss, so that one transfer fetches both."""
        xp = self.backend.xp
        loss = self.evaluate(sampling_map, None)
        affine_gradient = self.backend.compute_affine_gradient(self.displacement_gradient)
        return xp.concatenate([affine_gradient.ravel(), xp.asarray(loss).ravel()])

    def compute_rms_difference(self) -> float:
        """Return the root mean square difference of the two images in the last evaluation."""
        return math.sqrt(float(self.backend.mse(self._target, self._moved, None, None)) / self.grid.size)

    def _compare_volumes(self, target: DeviceArray, moved: DeviceArray) -> Scalar:
        loss = self.metric.compute_loss_and_gradient(target, moved, self._intensity_gradient, self._context)
        self.backend.compute_displacement_gradient(moved, self._intensity_gradient, self.displacement_gradient)
        return loss


class SymmetricSimilarityTerm(SimilarityTerm):
    """The term for two levels on one midway grid. The field warps the moving level, and its negative the fixed one."""

    def __init__(
        self,
        fixed: PyramidLevel,
        moving: PyramidLevel,
        metric: SimilarityMetric,
        window_radius_mm: float,
        backend: Backend,
    ) -> None:
        super().__init__(fixed, moving, metric, np.eye(4), window_radius_mm, backend)
        self._target = backend.empty(self._moved.shape)
        self._fixed_side_gradient = backend.empty(self.displacement_gradient.shape)

    def evaluate(self, sampling_map: SamplingMap, field: DeviceArray | None) -> Scalar:
        """Return the loss of `field`. Both levels are already aligned, so `sampling_map` is the identity."""
        for level, sign, warped in ((self._fixed, -1, self._target), (self._moving, 1, self._moved)):
            signed_map = SamplingMap(np.eye(3, 4), sign * np.eye(3))
            self.backend.warp(level.volume, field, signed_map, BoundaryMode.MISSING, warped)
        self._compare_volumes(self._moved, self._target)
        self._fixed_side_gradient[:] = self.displacement_gradient
        loss = self._compare_volumes(self._target, self._moved)
        self.displacement_gradient -= self._fixed_side_gradient
        self.displacement_gradient *= 0.25  # The mean of both sides, each of which covers half the displacement
        return loss


def _check_prepared_levels(
    metric: SimilarityMetric, fixed_shape: tuple[int, ...], fixed: PyramidLevel, moving: PyramidLevel
) -> None:
    """Raise ValueError unless the shapes that a metric returned fit. The kernels do not check their bounds."""
    shapes = [tuple(level.volume.shape) for level in (fixed, moving)]
    expected_shapes = [(len(fixed.volume), *shape) for shape in (fixed_shape, moving.grid.array_shape)]
    if shapes != expected_shapes:
        raise ValueError(f"{metric.name}: prepare_level returned shapes {shapes}, but {expected_shapes} are expected.")
