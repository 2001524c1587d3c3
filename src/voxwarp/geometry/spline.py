"""B-spline transforms, as ITK, elastix, NiftyReg and FNIRT estimate them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voxwarp.geometry.fields import compute_affine_vectors
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.transform import Affine, LazyTransform, build_point_map
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, DeviceArray, FloatArray

_DOMAIN_TOLERANCE = 1e-4  # In knot intervals. A point on the boundary of the domain is inside it.
_MAX_SAMPLES_PER_INTERVAL = 8
_MAX_SAMPLE_COUNT = 2**22


@dataclass(frozen=True, eq=False, repr=False)
class SplineTransform(LazyTransform):
    """T(x) = x + Σ B(x - xₖ) cₖ over the control points xₖ, and linear(x) outside the domain.

    As in ITK, the domain is the region in which all the control points that support a point exist.

    Attributes:
        control_grid: The control points. A 2-D transform has one slice, and does not vary along its normal.
        coefficients: The (3, Z, Y, X) displacements cₖ in RAS mm.
        linear: The transform outside the domain.
        order: The degree of B, from 1 to 3.
    """

    control_grid: Grid
    coefficients: FloatArray
    linear: Affine
    order: int = 3

    def __post_init__(self) -> None:
        if self.order not in (1, 2, 3) or not self.control_grid.is_regular:
            raise ValueError("the spline's order is not 1, 2 or 3, or its grid is singular")
        if min(self.control_grid.shape[:2]) <= self.order or 1 < self.control_grid.shape[2] <= self.order:
            raise ValueError("the spline has too few control points")

    def add_affine(self, affine: Affine) -> "SplineTransform":
        """Return the sum of the displacements of this spline and `affine`. A B-spline represents the latter exactly."""
        coefficients = self.coefficients + compute_affine_vectors(affine.matrix, self.control_grid)
        linear = Affine(self.linear.matrix + affine.matrix - np.eye(4))
        return SplineTransform(self.control_grid, coefficients, linear, self.order)

    @property
    def _margin(self) -> float:
        """The number of knot intervals between the outermost control points and the domain."""
        return (self.order - 1) / 2

    @cached_property
    def sampling_grid(self) -> Grid:
        """A grid that spans the domain, on which linear interpolation approximates the spline."""
        axis_mask = self.control_grid.spatial_axis_mask
        interval_counts = np.where(axis_mask, np.array(self.control_grid.shape) - self.order, 1)
        affordable_density = (_MAX_SAMPLE_COUNT / interval_counts.prod()) ** (1 / axis_mask.sum())
        density = int(np.clip(affordable_density, 1, _MAX_SAMPLES_PER_INTERVAL))
        to_control_indices = build_affine(np.diag(np.where(axis_mask, 1 / density, 1)), self._margin * axis_mask)
        return Grid(tuple(interval_counts * density * axis_mask + 1), self.control_grid.affine @ to_control_indices)

    def transform_points(self, points: DeviceArray, backend: Backend = cpu) -> DeviceArray:
        indices = Affine(np.linalg.inv(self.control_grid.array_affine)).transform_points(points, backend)
        is_inside = indices[0] == indices[0]
        for axis, size in enumerate(self.control_grid.array_shape):
            if size == 1:
                indices[axis] = 0
            else:
                centre = (size - 1) / 2
                is_inside &= abs(indices[axis] - centre) < centre - self._margin + _DOMAIN_TOLERANCE
        transformed = self.linear.transform_points(points, backend)
        backend.copy_where(transformed, points + self._interpolate(indices, backend), is_inside)
        return transformed

    def _interpolate(self, indices: DeviceArray, backend: Backend) -> DeviceArray:
        """Return the displacements at (3, D, H, W) array `indices` of the control grid."""
        if self.order != 3:
            from scipy.ndimage import map_coordinates

            positions = backend.to_host(indices)
            components = [
                map_coordinates(component, positions, order=self.order, mode="nearest", prefilter=False)
                for component in self.coefficients
            ]
            return backend.to_device(np.array(components))
        coefficients = backend.to_device(self.coefficients)
        displacements = backend.empty(indices.shape)
        for axis in range(3):
            component = slice(axis, axis + 1)
            backend.warp_cubic(coefficients[component], indices, build_point_map(np.eye(4)), displacements[component])
        return displacements
