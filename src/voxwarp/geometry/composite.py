"""Inverse and composite transforms, which are evaluated only at the points where they are used."""

import operator
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import cast

import numpy as np
from numpy.typing import NDArray

from voxwarp.arguments import require_type
from voxwarp.geometry.base import Transform
from voxwarp.geometry.grid import Grid
from voxwarp.geometry.spline import SplineTransform
from voxwarp.geometry.transform import Affine, AffineAndField, Dense, LazyTransform
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, DeviceArray, FloatArray, SamplingMap

_SPLINE_CORRECTION_COUNT = 3


@dataclass(frozen=True, eq=False)
class InverseTransform(LazyTransform):
    """The inverse of the displacement field `inverse`, solved to 0.001 voxel wherever that field does not fold."""

    inverse: Dense

    @property
    def linear(self) -> Affine:
        return self.inverse.linear.inverse

    @cached_property
    def _host_factors(self) -> AffineAndField:
        return self.inverse.to_affine_and_field()

    def transform_points(self, points: DeviceArray, backend: Backend = cpu) -> DeviceArray:
        grid = self.inverse.grid
        factors = self._host_factors if backend is cpu else self.inverse.to_affine_and_field(backend)
        targets = Affine(np.linalg.solve(grid.array_affine, self.linear.matrix)).transform_points(points, backend)
        solutions = backend.empty(targets.shape)
        backend.invert(factors.field, targets, solutions)
        # Outside the grid the transform is linear, so a point that starts and ends there has no residual displacement.
        backend.copy_where(solutions, targets, _is_outside(targets, grid) & _is_outside(solutions, grid))
        return Affine(grid.array_affine).transform_points(solutions, backend)


@dataclass(frozen=True, eq=False)
class InverseSpline(LazyTransform):
    """The inverse of the B-spline `inverse`: that of its sampled field, corrected by the residual of the spline."""

    inverse: SplineTransform

    @property
    def linear(self) -> Affine:
        return self.inverse.linear.inverse

    @cached_property
    def _approximation(self) -> InverseTransform:
        return InverseTransform(self.inverse.on(self.inverse.sampling_grid))

    def transform_points(self, points: DeviceArray, backend: Backend = cpu) -> DeviceArray:
        targets = points
        for _ in range(_SPLINE_CORRECTION_COUNT):
            solutions = self._approximation.transform_points(targets, backend)
            targets = targets + points - self.inverse.transform_points(solutions, backend)
        return self._approximation.transform_points(targets, backend)


@dataclass(frozen=True, eq=False)
class CompositeTransform(LazyTransform):
    """The composition of `steps`, which are listed in the order in which they act on a point."""

    steps: tuple[Transform, ...]

    @property
    def linear(self) -> Affine:
        matrix = np.eye(4)
        for step in self.steps:
            matrix = step.linear.matrix @ matrix
        return Affine(matrix)

    def transform_points(self, points: DeviceArray, backend: Backend = cpu) -> DeviceArray:
        for step in self.steps:
            points = step.transform_points(points, backend)
        return points

    def get_sampling_map(
        self, grid: Grid, source: Grid, backend: Backend = cpu
    ) -> tuple[DeviceArray | None, SamplingMap]:
        """Fold a final affine step into the map, so that a field before it is used as it is."""
        *first_steps, last_step = self.steps
        if not first_steps or not isinstance(last_step, Affine):
            return super().get_sampling_map(grid, source, backend)
        moved_source = source.apply_affine(last_step.inverse.matrix)
        return compose_transforms(*first_steps).get_sampling_map(grid, moved_source, backend)


def compose_transforms(*steps: Transform) -> Transform:
    """Return the transform that applies `steps` to a point in this order. Affine steps alone give an `Affine`."""
    if len(steps) == 1:
        return steps[0]
    composite = CompositeTransform(steps)
    return composite.linear if all(isinstance(step, Affine) for step in steps) else composite


def list_steps(transform: Transform) -> list[Transform]:
    """Return the elementary transforms of a possibly nested composite, in the order in which they act on a point."""
    if isinstance(transform, CompositeTransform):
        return [elementary for step in transform.steps for elementary in list_steps(step)]
    return [transform]


def invert(transform: Transform) -> Transform:
    """Return the inverse of `transform`. That of a displacement field is solved wherever it is evaluated."""
    require_type("transform", transform, Transform, "a Transform, such as result.transform")
    if isinstance(transform, CompositeTransform):
        return CompositeTransform(tuple(map(invert, transform.steps[::-1])))
    if isinstance(transform, Dense):
        return InverseTransform(transform)
    if isinstance(transform, SplineTransform):
        return InverseSpline(transform)
    return cast(Affine, transform).inverse  # Every other transform has this attribute too.


def trace_points(transform: Transform, points: FloatArray) -> tuple[FloatArray, NDArray[np.bool_]]:
    """Return the transformed (n, 3) `points`, and the mask of those that fall outside the grid of some field.

    Such a field contributes only its linear part to those points.
    """
    if isinstance(transform, CompositeTransform):
        outside_mask = np.zeros(len(points), bool)
        for step in transform.steps:
            points, step_outside_mask = trace_points(step, points)
            outside_mask |= step_outside_mask
        return points, outside_mask
    transformed = transform(points)
    if isinstance(transform, Dense):
        return transformed, _is_point_outside(points, transform.grid)
    if isinstance(transform, InverseTransform):
        return transformed, _is_point_outside(transformed, transform.inverse.grid)
    if isinstance(transform, SplineTransform):
        return transformed, _is_point_outside(points, transform.sampling_grid)
    if isinstance(transform, InverseSpline):
        return transformed, _is_point_outside(transformed, transform.inverse.sampling_grid)
    return transformed, np.zeros(len(points), bool)


def compute_inverse_consistency_error(
    inverse: Transform, points: FloatArray, transformed: FloatArray, outside_mask: NDArray[np.bool_]
) -> FloatArray:
    """Return the distances in mm from `points` to `inverse(transformed)`.

    `transformed` and `outside_mask` are what `trace_points` returned for `points`. Points that fall outside a field in
    either direction are omitted.
    """
    restored, inverse_outside_mask = trace_points(inverse, transformed)
    return np.linalg.norm(restored - points, axis=1)[~outside_mask & ~inverse_outside_mask]


def _is_point_outside(points: FloatArray, grid: Grid) -> NDArray[np.bool_]:
    return _is_outside(grid.to_voxels(points).T[::-1], grid)


def _is_outside(indices: DeviceArray, grid: Grid) -> DeviceArray:
    """Return the mask of the (3, ...) array `indices` that lie more than half a voxel outside `grid`."""
    axis_masks = ((index < -0.5) | (index >= size - 0.5) for index, size in zip(indices, grid.array_shape, strict=True))
    return reduce(operator.or_, axis_masks)
