"""The voxel lattice of an image in world coordinates, and validation of affine matrices and points."""

import itertools
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from voxwarp.arguments import format_value, require_type, to_real_array
from voxwarp.errors import ArgumentError
from voxwarp.kernels.backend import FloatArray

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
MAX_COORDINATE_MM = 1e9
SCANNER_SPACE = 1
MNI152_SPACE = 4
SPACE_CODES = range(6)

_REVERSE_AXES = np.eye(4)[[2, 1, 0, 3]]
_LAST_ROW_TOLERANCE = 1e-4  # Text files round their matrices.
_MIN_DIRECTION_DETERMINANT = 1e-3  # Of the matrix with unit columns
_MATCH_TOLERANCE_VOXELS = 0.01
_BOUNDS_TOLERANCE_VOXELS = 1e-3  # A rounding error must not add a voxel to the bounds.


def build_affine(linear: ArrayLike, translation: ArrayLike = (0, 0, 0)) -> FloatArray:
    """Return the homogeneous 4×4 matrix of a 3×3 matrix followed by a translation."""
    matrix = np.eye(4)
    matrix[:3, :3] = linear
    matrix[:3, 3] = translation
    return matrix


def apply_matrix(matrix: FloatArray, points: ArrayLike) -> FloatArray:
    """Return (..., 3) `points` transformed by a homogeneous 4×4 `matrix`."""
    transformed = np.asarray(points) @ np.ascontiguousarray(matrix[:3, :3].T)
    transformed += matrix[:3, 3]
    return transformed


def is_affine(matrix: ArrayLike) -> bool:
    """Return whether the last row of a 4×4 `matrix` is 0 0 0 1, up to rounding."""
    return bool(np.abs(np.asarray(matrix)[3] - (0, 0, 0, 1)).max() < _LAST_ROW_TOLERANCE)


def is_invertible_affine(matrix: FloatArray) -> bool:
    """Return whether a 4×4 `matrix` is affine and invertible, at a scale that float32 can compute with."""
    if not (np.abs(matrix) < MAX_COORDINATE_MM).all() or not is_affine(matrix):
        return False
    scales = np.linalg.norm(matrix[:3, :3], axis=0)
    if not (scales > 1 / MAX_COORDINATE_MM).all():
        return False
    return bool(abs(np.linalg.det(matrix[:3, :3] / scales)) > _MIN_DIRECTION_DETERMINANT)


def to_affine_matrix(name: str, value: ArrayLike) -> FloatArray:
    """Return a read-only float64 copy of a 4×4 matrix, or raise `ArgumentError` unless its last row is 0 0 0 1."""
    matrix = np.array(to_real_array(name, value), np.float64)
    if matrix.shape != (4, 4):
        raise ArgumentError(f"{name}: has shape {matrix.shape}. Give a 4×4 matrix.")
    if matrix[3].tolist() != [0, 0, 0, 1] and not is_affine(matrix):  # The exact test is the faster one.
        raise ArgumentError(f"{name}: its last row is not 0 0 0 1. Check whether it is transposed.")
    matrix.setflags(write=False)
    return matrix


def to_points(name: str, value: ArrayLike) -> FloatArray:
    """Return `value` as an array of shape (..., 3), or raise `ArgumentError`."""
    points = to_real_array(name, value)
    if points.shape[-1:] != (3,):
        raise ArgumentError(f"{name}: have shape {points.shape}. Give (..., 3) coordinates.")
    return points


def require_regular_grid(name: str, grid: object) -> None:
    """Raise `ArgumentError` unless `grid` is a `Grid` with an invertible affine."""
    require_type(name, grid, Grid, "a Grid, such as image.grid")
    if not grid.is_regular:  # type: ignore[attr-defined]
        raise ArgumentError(f"{name}: its affine is singular or not finite. Give each axis a direction and a spacing.")


@dataclass(frozen=True, eq=False)  # Headers round to float32, so exact equality would mislead.
class Grid:
    """A lattice of voxels in RAS mm.

    Its axes are in the order of an image file, (X, Y, Z). The kernels use the reverse order, which `array_shape` and
    `array_affine` give.

    Attributes:
        shape: The voxel counts (X, Y, Z), with Z = 1 for a 2-D image.
        affine: The read-only 4×4 matrix from voxel indices to the voxel centres in RAS mm.
        is_flat: Whether arrays and files on this grid have only two axes. A `shape` of two sizes implies it.
        space_code: NIfTI's code for the world space, which outputs on this grid are written with: 1 scanner, 2 aligned
            to another image, 3 Talairach, 4 MNI152, 5 another template. 0 marks a header without orientation.
    """

    shape: tuple[int, ...]
    affine: FloatArray
    is_flat: bool = False
    space_code: int = field(default=SCANNER_SPACE, kw_only=True)

    def __post_init__(self) -> None:
        sizes = to_real_array("Grid shape", self.shape)
        if sizes.shape not in ((2,), (3,)) or not all(size >= 1 and size % 1 == 0 for size in sizes.tolist()):
            raise ArgumentError(f"Grid shape: got {format_value(sizes.tolist())}. Give two or three positive integers.")
        object.__setattr__(self, "shape", (*map(int, sizes.tolist()), 1)[:3])
        object.__setattr__(self, "is_flat", bool(self.is_flat) or len(sizes) == 2)
        object.__setattr__(self, "affine", to_affine_matrix("Grid affine", self.affine))
        if self.is_flat and self.shape[2] > 1:
            raise ArgumentError(f"Grid is_flat: is true, but shape {self.shape} has several slices. Give False.")
        if not isinstance(self.space_code, int) or self.space_code not in SPACE_CODES:
            raise ArgumentError(f"Grid space_code: got {format_value(self.space_code)}. Give an integer from 0 to 5.")

    @classmethod
    def from_shape(cls, data_shape: tuple[int, ...], affine: ArrayLike) -> "Grid":
        """Return the grid of an array with two or three axes."""
        return cls((*data_shape, 1)[:3], np.asarray(affine), len(data_shape) == 2)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Grid":
        """Return the grid that `to_json` stored.

        Raises:
            ValueError: If the stored grid is invalid. The caller reports it with the name of its file.
        """
        try:
            space_code = stored.get("space_code", SCANNER_SPACE)
            return cls(tuple(stored["shape"]), np.reshape(stored["affine"], (4, 4)), space_code=space_code)
        except ArgumentError as error:
            raise ValueError("a grid has an invalid shape or affine") from error

    def to_json(self) -> dict[str, Any]:
        """Return the stored form of this grid. A flat grid has a `shape` of two sizes."""
        stored: dict[str, Any] = {"shape": list(self.data_shape), "affine": self.affine.tolist()}
        return stored if self.space_code == SCANNER_SPACE else stored | {"space_code": self.space_code}

    @property
    def size(self) -> int:
        """The number of voxels."""
        return math.prod(self.shape)

    @property
    def data_shape(self) -> tuple[int, ...]:
        """The shape of an image's `data` on this grid: (X, Y) if it is flat, and otherwise (X, Y, Z)."""
        return self.shape[:2] if self.is_flat else self.shape

    @property
    def array_shape(self) -> tuple[int, ...]:
        """The shape in the axis order of the kernels, (Z, Y, X)."""
        return self.shape[::-1]

    @property
    def array_affine(self) -> FloatArray:
        """The 4×4 matrix from (Z, Y, X) array indices to RAS mm."""
        return self.affine @ _REVERSE_AXES

    @property
    def spatial_axis_mask(self) -> NDArray[np.bool_]:
        """The mask of the axes (X, Y, Z) that are longer than one voxel."""
        return np.array(self.shape) > 1

    @property
    def ndim(self) -> int:
        """The number of axes that are longer than one voxel."""
        return int(self.spatial_axis_mask.sum())

    @property
    def spacing(self) -> FloatArray:
        """The voxel size along (X, Y, Z), in mm."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def finest_spacing(self) -> float:
        """The smallest voxel size in mm among the axes that are longer than one voxel."""
        return float(self.spacing[self.spatial_axis_mask].min())

    @property
    def directions(self) -> FloatArray:
        """The 3×3 matrix whose columns are the unit vectors of the axes, in RAS."""
        return self.affine[:3, :3] / self.spacing

    @property
    def is_regular(self) -> bool:
        """Whether `affine` is invertible, at a scale that float32 can compute with."""
        return is_invertible_affine(self.affine)

    @property
    def extent(self) -> FloatArray:
        """The size of the field of view along (X, Y, Z), in mm."""
        return self.spacing * self.shape

    @property
    def centre(self) -> FloatArray:
        """The centre of the field of view, in RAS mm."""
        return self.to_world((np.array(self.shape) - 1) / 2)

    @property
    def corners(self) -> FloatArray:
        """The (8, 3) centres of the corner voxels, in RAS mm."""
        return self.to_world(list(itertools.product(*((0, size - 1) for size in self.shape))))

    def to_world(self, voxels: ArrayLike) -> FloatArray:
        """Map (..., 3) voxel indices to points in RAS mm."""
        return apply_matrix(self.affine, to_points("voxels", voxels))

    def to_voxels(self, points: ArrayLike) -> FloatArray:
        """Map (..., 3) points in RAS mm to fractional voxel indices."""
        return apply_matrix(np.linalg.inv(self.affine), to_points("points", points))

    def mm_to_voxels(self, length_mm: float) -> FloatArray:
        """Return a length in voxels along each array axis (Z, Y, X). It is 0 along the normal of a slice."""
        return (length_mm / self.spacing * self.spatial_axis_mask)[::-1]

    def get_index_map(self, source: "Grid", matrix: FloatArray | None = None) -> FloatArray:
        """Return the 4×4 matrix from this grid's array indices to those of `source`, through `matrix` in RAS mm."""
        to_source_world = self.array_affine if matrix is None else matrix @ self.array_affine
        return np.linalg.solve(source.array_affine, to_source_world)

    def matches(self, other: "Grid") -> bool:
        """Return whether `other` has the same shape and, to 0.01 voxel, the same voxel centres."""
        if self.shape != other.shape:
            return False
        corner_offsets = self.to_voxels(other.corners) - self.to_voxels(self.corners)
        return bool(np.abs(corner_offsets).max() < _MATCH_TOLERANCE_VOXELS)

    def overlaps(self, other: "Grid") -> bool:
        """Return whether the bounding box of `other` intersects this grid. False proves that the two are disjoint."""
        corners = self.to_voxels(other.corners)
        # Half a voxel of each grid, in voxels of this one
        margin = 0.5 + np.abs(np.linalg.solve(self.affine, other.affine)[:3, :3]).sum(1) / 2
        return bool((corners.max(0) > -margin).all() and (corners.min(0) < np.array(self.shape) - 1 + margin).all())

    def crop_to_bounds(self, start: ArrayLike, stop: ArrayLike) -> "Grid":
        """Return the grid of the voxels from index `start` up to `stop`, exclusive. Bounds outside this grid pad it."""
        affine = build_affine(self.affine[:3, :3], self.to_world(start))
        return replace(self, shape=tuple(np.subtract(stop, start)), affine=affine, is_flat=False)

    def find_bounds(self, points: FloatArray, margin: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the `start` and `stop` indices that enclose `points` and `margin` voxels more, clipped to the grid."""
        voxels = self.to_voxels(points)
        first = np.floor(voxels.min(0) - margin + _BOUNDS_TOLERANCE_VOXELS)
        last = np.ceil(voxels.max(0) + margin - _BOUNDS_TOLERANCE_VOXELS)
        start = np.clip(first, 0, np.array(self.shape) - 1).astype(int)
        stop = np.clip(last + 1, start + 1, self.shape).astype(int)
        return start, stop

    def resize(self, shape: ArrayLike) -> "Grid":
        """Return the grid of `shape` voxels that covers the same field of view."""
        scale = np.divide(self.shape, shape)
        affine = self.affine @ build_affine(np.diag(scale), (scale - 1) / 2)
        return replace(self, shape=tuple(np.asarray(shape)), affine=affine)

    def with_spacing(self, spacing: ArrayLike) -> "Grid":
        """Return the grid with exactly `spacing` in mm, the same centre, and about the same field of view."""
        new_spacing = np.where(self.spatial_axis_mask, spacing, self.spacing)
        shape = np.maximum(np.rint(self.extent / new_spacing), 1)
        axes = self.directions * new_spacing
        return replace(self, shape=tuple(shape), affine=build_affine(axes, self.centre - axes @ (shape - 1) / 2))

    def apply_affine(self, matrix: FloatArray) -> "Grid":
        """Return this grid with its voxel centres transformed by a 4×4 `matrix` in RAS mm."""
        return Grid(self.shape, matrix @ self.affine, self.is_flat)

    def reorient(self, directions: FloatArray) -> "Grid":
        """Return the same voxels with their axes permuted and flipped to follow the columns of `directions`.

        An axis of one voxel comes last, whatever its direction.
        """
        cosines = directions.T @ self.directions

        def rank_order(order: list[int]) -> tuple[bool, float]:
            return self.shape[order[2]] == 1, np.abs(cosines[range(3), order]).sum()

        order = max(map(list, itertools.permutations(range(3))), key=rank_order)
        signs = np.where(cosines[range(3), order] < 0, -1, 1)
        signed_permutation = np.eye(3)[:, order] * signs
        shape = np.array(self.shape)[order]
        first_voxel = -signed_permutation @ ((shape - 1) * (signs < 0))
        affine = self.affine @ build_affine(signed_permutation, first_voxel)
        return replace(self, shape=tuple(shape), affine=affine, is_flat=False)

    def __str__(self) -> str:
        spacing = "×".join(f"{size:.3g}" for size in self.spacing[: len(self.data_shape)])
        return f"{'×'.join(map(str, self.data_shape))} voxels of {spacing} mm"
