"""Resampling of vector and tensor images, whose values are rotated with the tissue.

The rotation at a voxel is the orthogonal factor of the transform's Jacobian: the finite-strain method of Alexander et
al., IEEE TMI 2001. Unlike the Jacobian itself, it preserves the length of a vector and the eigenvalues of a tensor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from voxwarp.geometry.grid import LPS_TO_RAS, Grid
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.kernels.backend import FloatArray
from voxwarp.runtime.threads import map_in_threads

# The axes of the components: the world's, the image's, or the image's with x reversed on a right-handed grid
VectorFrame = Literal["ras", "lps", "voxel", "fsl"]
TensorOrder = tuple[tuple[int, int], ...]  # The row and the column of each component of a symmetric tensor

UPPER_TRIANGLE: TensorOrder = ((0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2))  # FSL and NRRD
LOWER_TRIANGLE: TensorOrder = ((0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (2, 2))  # NIfTI, ANTs and DIPY
DIAGONAL_FIRST: TensorOrder = ((0, 0), (1, 1), (2, 2), (0, 1), (0, 2), (1, 2))  # MRtrix

_POLAR_TOLERANCE = 1e-3  # Of one Newton step. The error after it is about its square.
_MAX_POLAR_STEPS = 12
_MIN_DETERMINANT = 1e-9
_POWER_STEPS = 8


@dataclass(frozen=True)
class ComponentLayout:
    """The meaning of the volumes of a vector or tensor image.

    Attributes:
        frame: The axes along which the components are measured.
        tensor_order: The components of a tensor, or None if each three volumes are a vector.
        is_direction: Whether the vectors have unit length and an arbitrary sign, as eigenvectors do.
    """

    frame: VectorFrame
    tensor_order: TensorOrder | None = None
    is_direction: bool = False


def is_flipped_by_fsl(grid: Grid) -> bool:
    """Return whether FSL reverses the first axis of `grid`: it has an orientation, and is right-handed."""
    return bool(grid.space_code and np.linalg.det(grid.affine) > 0)


def resample_directions(
    directions: FloatArray, nearest: FloatArray, resample_array: Callable[[FloatArray], FloatArray]
) -> FloatArray:
    """Interpolate (3, Z, Y, X) unit vectors without regard to their sign, so that opposite neighbours do not cancel.

    The result is the principal eigenvector of the interpolated outer products. `nearest` is the nearest-neighbour
    interpolation of `directions`, which gives the signs and the mask.
    """
    mask = nearest.any(0)
    vectors = nearest[:, mask]
    products = np.empty((3, *vectors.shape), np.float32)
    for row, column in UPPER_TRIANGLE:
        products[row, column] = products[column, row] = resample_array(directions[row] * directions[column])[mask]
    for _ in range(_POWER_STEPS):
        vectors = np.einsum("ijn,jn->in", products, vectors)
        vectors /= np.maximum(np.linalg.norm(vectors, axis=0), np.finfo(np.float32).tiny)
    nearest[:, mask] = vectors
    return nearest


def reorient_components(
    components: FloatArray, layout: ComponentLayout, transform: Affine | Dense, source: Grid, target: Grid
) -> None:
    """Rotate in place the (C, Z, Y, X) `components` that were resampled from `source` to `target` by `transform`."""
    from_source = _build_frame_axes(layout.frame, source)
    to_target = _build_frame_axes(layout.frame, target).T
    displacements = transform.vectors if isinstance(transform, Dense) else None

    def reorient_slice(z: int) -> None:
        mask = components[:, z].any(0)
        values = components[:, z, mask]
        jacobians = transform.linear.matrix[:3, :3, None]
        if displacements is not None:
            jacobians = _compute_jacobians(displacements, z, target, transform.linear)[:, :, mask]
        # The transform maps the target to the source, so values turn by the transpose of its rotation.
        rotations = np.einsum("ij,kjn,kl->iln", to_target, _compute_rotations(jacobians), from_source, optimize=True)
        components[:, z, mask] = _rotate_values(values, rotations, layout.tensor_order)

    map_in_threads(reorient_slice, range(target.shape[2]))


def _build_frame_axes(frame: VectorFrame, grid: Grid) -> FloatArray:
    """Return the orthogonal 3×3 matrix from components in `frame` to RAS components."""
    if frame in ("ras", "lps"):
        return LPS_TO_RAS[:3, :3] if frame == "lps" else np.eye(3)
    axes = _compute_rotations(grid.directions[..., None])[..., 0]
    return axes * [-1, 1, 1] if frame == "fsl" and is_flipped_by_fsl(grid) else axes


def _compute_jacobians(displacements: FloatArray, z: int, grid: Grid, linear: Affine) -> FloatArray:
    """Return the (3, 3, Y, X) Jacobians of slice `z` in RAS. Along an axis of one voxel, they are that of `linear`."""
    start = max(z - 1, 0)
    slab = displacements[:, start : z + 2]
    columns = []
    for axis in range(3):
        if grid.shape[axis] > 1:
            columns.append(np.gradient(slab, axis=3 - axis)[:, z - start] + grid.affine[:3, axis, None, None])
        else:
            columns.append(np.zeros_like(slab[:, 0]) + (linear.matrix @ grid.affine)[:3, axis, None, None])
    return np.einsum("aiyx,aj->ijyx", columns, np.linalg.inv(grid.affine[:3, :3]), optimize=True)


def _compute_rotations(matrices: FloatArray) -> FloatArray:
    """Return the orthogonal polar factors of (3, 3, n) `matrices`, by Newton's iteration with determinant scaling."""
    for _ in range(_MAX_POLAR_STEPS):
        cofactors = np.array([np.cross(matrices[row - 2], matrices[row - 1], axis=0) for row in range(3)])
        determinants = (matrices[0] * cofactors[0]).sum(0)
        scales = np.cbrt(np.maximum(np.abs(determinants), _MIN_DETERMINANT))
        previous = matrices / scales
        matrices = (previous + cofactors / np.copysign(scales**2, determinants)) / 2
        if np.abs(matrices - previous).max(initial=0) < _POLAR_TOLERANCE:
            break
    return matrices


def _rotate_values(values: FloatArray, rotations: FloatArray, tensor_order: TensorOrder | None) -> FloatArray:
    """Return (C, n) vector or tensor components after (3, 3, n) `rotations`, or after one (3, 3, 1) rotation."""
    if tensor_order is None:
        vectors = values.reshape(len(values) // 3, 3, -1)
        return np.einsum("ij...,vj...->vi...", rotations, vectors).reshape(values.shape)
    rows, columns = np.transpose(tensor_order)
    tensors = np.empty((3, 3, values.shape[1]))
    tensors[rows, columns] = tensors[columns, rows] = values
    half_rotated = np.einsum("ij...,jk...->ik...", rotations, tensors)
    return np.einsum("ik...,lk...->il...", half_rotated, rotations)[rows, columns]
