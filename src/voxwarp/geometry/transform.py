"""The two elementary transforms, a matrix and a displacement field, and the factored form that converts them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from voxwarp.arguments import require_type, to_real_array
from voxwarp.errors import ArgumentError, InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.fields import compute_grid_points, fit_affine_matrix
from voxwarp.geometry.grid import Grid, apply_matrix, require_regular_grid, to_affine_matrix, to_points
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, BoundaryMode, DeviceArray, FloatArray, SamplingMap

_QUANTIZATION_STEPS_PER_VOXEL = 256


def build_point_map(matrix: FloatArray) -> SamplingMap:
    """Return the map that applies a 4×4 `matrix` to the vectors of a field, which then stand for points."""
    return SamplingMap(matrix[:3] * [0, 0, 0, 1], matrix[:3, :3])


@dataclass(frozen=True, eq=False)
class Affine(Transform):
    """An affine transform.

    Attributes:
        matrix: The read-only 4×4 matrix from the fixed to the moving space, in RAS mm.
    """

    matrix: FloatArray

    def __post_init__(self) -> None:
        object.__setattr__(self, "matrix", to_affine_matrix("Affine matrix", self.matrix))

    @property
    def linear(self) -> "Affine":
        """The linear part, which is the transform itself."""
        return self

    @property
    def inverse(self) -> "Affine":
        """The transform from the moving to the fixed space."""
        try:
            return Affine(np.linalg.inv(self.matrix))
        except (np.linalg.LinAlgError, ArgumentError) as error:
            raise ArgumentError("Affine matrix: is singular or not finite, so it has no inverse. Check it.") from error

    def __call__(self, points: ArrayLike) -> FloatArray:
        """Map (..., 3) points in RAS mm from the fixed to the moving space, in float64."""
        return apply_matrix(self.matrix, to_points("points", points))

    def transform_points(self, points: DeviceArray, backend: Backend = cpu) -> DeviceArray:
        transformed = backend.empty(points.shape)
        backend.compute_positions(points, build_point_map(self.matrix), 0, transformed)
        return transformed

    def get_sampling_map(
        self, grid: Grid, source: Grid, backend: Backend = cpu
    ) -> tuple[DeviceArray | None, SamplingMap]:
        return None, SamplingMap.from_matrix(grid.get_index_map(source, self.matrix))

    def on(self, grid: Grid, backend: Backend = cpu) -> "Dense":
        """Return this transform as a displacement field on `grid`."""
        require_regular_grid("grid", grid)
        return AffineAndField(grid, None, self).on(grid, backend)


@dataclass(frozen=True, eq=False, repr=False)
class Dense(Transform):
    """A displacement field transform: T(x) = x + displacement(x), and linear(x) more than half a voxel outside `grid`.

    Build one with `Dense.from_displacement`, since the constructor takes the memory layout of the kernels.

    Attributes:
        grid: The grid of the fixed space on which the displacement is sampled.
        volume: The (3, Z, Y, X) displacement in RAS mm, on any device. It includes the linear part.
        linear: The linear part.
    """

    grid: Grid
    volume: DeviceArray
    linear: Affine

    def __post_init__(self) -> None:
        require_type("Dense grid", self.grid, Grid, "a Grid, such as image.grid")
        require_type("Dense linear", self.linear, Affine, "an Affine")
        expected_shape = (3, *self.grid.array_shape)
        if (shape := tuple(getattr(self.volume, "shape", ()))) != expected_shape:
            raise ArgumentError(
                f"Dense volume: has shape {shape}, but the (3, Z, Y, X) layout of its grid is {expected_shape}. "
                "For an (X, Y, Z, 3) array, use Dense.from_displacement(displacement, grid)."
            )
        if isinstance(self.volume, np.ndarray):
            object.__setattr__(self, "volume", cpu.to_device(to_real_array("Dense volume", self.volume)))

    @classmethod
    def from_displacement(cls, displacement: ArrayLike, grid: Grid, linear: Affine | None = None) -> "Dense":
        """Return the transform T(x) = x + displacement(x).

        Args:
            displacement: An (X, Y, Z, 3) array or tensor in RAS mm, or (X, Y, 3) on a 2-D grid. It is copied.
            grid: The grid of the fixed space on which `displacement` is sampled.
            linear: The transform outside `grid`. By default, the least-squares affine fit to `displacement`.
        """
        require_regular_grid("grid", grid)
        array = to_real_array("displacement", displacement)
        if array.shape != (*grid.shape, 3) and (grid.shape[2] > 1 or array.shape != (*grid.shape[:2], 3)):
            raise ArgumentError(
                f"displacement: has shape {array.shape}, but the grid has {grid}. Give {(*grid.shape, 3)}, in RAS mm."
            )
        with np.errstate(over="ignore"):
            vectors = np.array(array.reshape(*grid.shape, 3).T, np.float32, order="C")
        if not np.isfinite(vectors).all():
            raise ArgumentError("displacement: has values that are not finite. Give every voxel a vector.")
        return cls.from_vectors(grid, vectors, "displacement") if linear is None else cls(grid, vectors, linear)

    @classmethod
    def from_vectors(cls, grid: Grid, vectors: FloatArray, name: str) -> "Dense":
        """Return the transform of (3, Z, Y, X) `vectors`, with their least-squares affine fit as its linear part.

        Raises:
            InputError: If a vector is not finite. The message starts with `name`.
        """
        if not np.isfinite(vectors).all():
            raise InputError(f"{name}: is corrupt: some displacements are not finite. Export it again.")
        return cls(grid, vectors, Affine(fit_affine_matrix(vectors, grid)))

    @cached_property
    def vectors(self) -> FloatArray:
        """The (3, Z, Y, X) displacement in RAS mm, as a NumPy array."""
        return cpu.to_device(self.volume)

    @property
    def displacement(self) -> FloatArray:
        """The (X, Y, Z, 3) displacement in RAS mm, as a view of `vectors`."""
        return self.vectors.T

    def to(self, backend: Backend) -> "Dense":
        """Return this transform with its `volume` on the device of `backend`."""
        return Dense(self.grid, self.vectors if backend is cpu else backend.to_device(self.volume), self.linear)

    def transform_points(self, points: DeviceArray, backend: Backend = cpu) -> DeviceArray:
        transformed = backend.empty(points.shape)
        to_indices = build_point_map(np.linalg.inv(self.grid.array_affine))
        backend.warp(self.to(backend).volume, points, to_indices, BoundaryMode.MISSING, transformed)
        transformed += points
        is_outside = transformed != transformed  # NaN, on any backend
        backend.copy_where(transformed, self.linear.transform_points(points, backend), is_outside)
        return transformed

    def on(self, grid: Grid, backend: Backend = cpu) -> "Dense":
        """Return this transform as a displacement field on `grid`, by linear interpolation."""
        require_type("grid", grid, Grid, "a Grid, such as image.grid")
        on_device = self.to(backend)
        if grid.matches(self.grid):
            return on_device
        require_regular_grid("grid", grid)
        vectors = backend.empty((3, *grid.array_shape))
        index_map = SamplingMap.from_matrix(grid.get_index_map(self.grid))
        backend.warp(on_device.volume, None, index_map, BoundaryMode.MISSING, vectors)
        is_outside = vectors != vectors  # NaN, on any backend
        backend.copy_where(vectors, self.linear.on(grid, backend).volume, is_outside)
        return Dense(grid, vectors, self.linear)

    def to_affine_and_field(self, backend: Backend = cpu) -> "AffineAndField":
        """Return this transform factored into its linear part and a residual field."""
        volume, sampling_map = self.get_sampling_map(self.grid, self.grid.apply_affine(self.linear.matrix), backend)
        to_residual = SamplingMap(sampling_map.points - np.eye(3, 4), sampling_map.vectors)
        residual_field = backend.empty(self.volume.shape)
        backend.compute_positions(volume, to_residual, 0, residual_field)
        return AffineAndField(self.grid, residual_field, self.linear)

    def __repr__(self) -> str:
        return f"Dense({self.grid})"


class LazyTransform(Transform):
    """A transform that stores no field of its own, and computes one by transforming the points of a grid."""

    def on(self, grid: Grid, backend: Backend = cpu) -> Dense:
        """Return this transform as a displacement field on `grid`."""
        require_regular_grid("grid", grid)
        vectors = self.transform_points(compute_grid_points(grid, backend), backend)
        subtract_points = SamplingMap(-grid.array_affine[:3], np.eye(3))
        backend.compute_positions(vectors, subtract_points, 0, vectors)
        return Dense(grid, vectors, self.linear)


@dataclass(frozen=True, eq=False, repr=False)
class AffineAndField:
    """The parameters that registration estimates: T(x) = linear(x + u(x)). `on` turns them into a `Transform`.

    Attributes:
        grid: The grid of the field u. Outside it, u repeats its edge values.
        field: u as (3, Z, Y, X), in voxels along the array axes, or None for zero.
        linear: The affine transform that follows the field.
    """

    grid: Grid
    field: DeviceArray
    linear: Affine

    def resample_field(self, grid: Grid, backend: Backend = cpu) -> DeviceArray:
        """Return u as a new array on `grid`, in voxels of `grid`."""
        if self.field is None:
            return backend.zeros((3, *grid.array_shape))
        to_new_voxels = SamplingMap(np.zeros((3, 4)), self.grid.get_index_map(grid)[:3, :3])
        return self._convert_field(grid, to_new_voxels, 0, backend)

    def on(self, grid: Grid, backend: Backend = cpu, is_quantized: bool = True) -> Dense:
        """Return the transform as a displacement field on `grid`.

        If `is_quantized`, vectors are rounded to a power of two of at most 1/256 voxel, because they then compress
        threefold. Rounding here makes a saved result give exactly the same output as the one in memory.
        """
        to_displacement = SamplingMap(
            ((self.linear.matrix - np.eye(4)) @ grid.array_affine)[:3],
            (self.linear.matrix @ self.grid.array_affine)[:3, :3],
        )
        # The offset keeps a spacing that a header has rounded to just below a power of two from halving the step.
        step_mm = 2 ** np.floor(np.log2(grid.finest_spacing / _QUANTIZATION_STEPS_PER_VOXEL) + 1e-3)
        return Dense(grid, self._convert_field(grid, to_displacement, step_mm * is_quantized, backend), self.linear)

    def _convert_field(
        self, grid: Grid, conversion: SamplingMap, quantization_step: float, backend: Backend
    ) -> DeviceArray:
        """Return u interpolated on `grid` and mapped by `conversion`. A `quantization_step` of 0 does not round."""
        output = backend.empty((3, *grid.array_shape))
        field = self.field
        if field is not None and not grid.matches(self.grid):
            index_map = SamplingMap.from_matrix(grid.get_index_map(self.grid))
            backend.warp(field, None, index_map, BoundaryMode.EDGE, output)
            field = output
        backend.compute_positions(field, conversion, quantization_step, output)
        return output
