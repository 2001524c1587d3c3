"""Detection of a large region of extreme volume change, as when a deformation erases or invents a lesion.

Lengths are relative to the fixed foreground, so that the limits hold for any anatomy, in 2-D and in 3-D.
"""

import math
from collections.abc import Iterator

import msgspec
import numpy as np

from voxwarp.geometry.grid import Grid, apply_matrix
from voxwarp.geometry.transform import AffineAndField
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, BoundaryMode, DeviceArray, FloatArray, SamplingMap
from voxwarp.preprocessing.pyramid import PyramidLevel

# A voxel is extreme if det J exceeds both limits, in either direction. The second admits the large differences
# between subjects, such as those of their ventricles.
MIN_VOLUME_RATIO = 8
MIN_ROBUST_Z_SCORE = 6  # Of log det J
MIN_RELATIVE_LENGTH = 0.13  # Of a region: 0.22% of the foreground's volume, or 1.7% of its area

_RELATIVE_SPACING = 1 / 50  # Of the grid on which det J is computed
_MIN_AXIS_SIZE = 8  # Voxels. A thin slab thus keeps its third dimension.
_MIN_DETERMINANT = 0.01  # Folded voxels get this value.
_MAD_TO_SD = 1.4826


class ExtremeRegion(msgspec.Struct, frozen=True, kw_only=True):
    """A connected region of extreme det J. Each `name` is a stored key, which must never change.

    Attributes:
        role: The image in which the region is larger, "fixed" or "moving". The next two are measured in that image.
        centre_mm: The centroid in RAS mm.
        size: The volume in mm³, or the area in mm² if `ndim` is 2.
        volume_ratio: The factor by which it is smaller in the other image, without the linear part.
    """

    role: str = msgspec.field(name="image")
    centre_mm: tuple[float, ...] = msgspec.field(name="centre_mm")
    size: float = msgspec.field(name="size")
    ndim: int = msgspec.field(name="ndim")
    volume_ratio: float = msgspec.field(name="volume_ratio")


def find_extreme_region(
    transform: AffineAndField, foreground: DeviceArray, moving: PyramidLevel, backend: Backend = cpu
) -> ExtremeRegion | None:
    """Return the largest region of extreme det J, or None if none reaches `MIN_RELATIVE_LENGTH`.

    Args:
        foreground: The (Z, Y, X) mask of the fixed foreground on `transform.grid`, without its excluded voxels.
        moving: The moving image. A voxel that maps outside it, or to an excluded (NaN) voxel, does not count.
    """
    xp = backend.xp
    ndim = transform.grid.ndim
    foreground_length_mm = (int(xp.count_nonzero(foreground)) * _compute_voxel_size(transform.grid)) ** (1 / ndim)
    coarse, mask = _subsample_field(transform, foreground, _RELATIVE_SPACING * foreground_length_mm, backend)
    if not (voxel_count := int(xp.count_nonzero(mask))):
        return None
    indices, displacements, determinants = _select_extreme_voxels(coarse, mask, moving, backend)
    weights = np.maximum(determinants, 1)  # A voxel's size in the image in which it is larger
    min_weight = MIN_RELATIVE_LENGTH**ndim * voxel_count
    regions = []
    for role, is_in_role, grid, positions in (
        ("fixed", determinants < 1, coarse.grid, indices),
        ("moving", determinants > 1, coarse.grid.apply_affine(coarse.linear.matrix), indices + displacements),
    ):
        selected = np.flatnonzero(is_in_role)
        for component in _iterate_large_components(indices[selected], weights[selected], min_weight, ndim):
            members = selected[component]
            centre = np.average(positions[members], axis=0, weights=weights[members])
            region = ExtremeRegion(
                role=role,
                centre_mm=tuple(apply_matrix(grid.array_affine, centre).tolist()),
                size=float(weights[members].sum()) * _compute_voxel_size(grid),
                ndim=ndim,
                volume_ratio=float(weights[members].sum() / np.minimum(determinants[members], 1).sum()),
            )
            regions.append(region)
    return max(regions, key=lambda region: region.size, default=None)


def _compute_voxel_size(grid: Grid) -> float:
    return float(np.prod(grid.spacing[grid.spatial_axis_mask]))


def _subsample_field(
    transform: AffineAndField, foreground: DeviceArray, spacing_mm: float, backend: Backend
) -> tuple[AffineAndField, DeviceArray]:
    """Return `transform` and `foreground` at the integer strides that are nearest to `spacing_mm`."""
    grid = transform.grid
    strides = np.minimum(np.rint(spacing_mm / grid.spacing), np.array(grid.shape) // _MIN_AXIS_SIZE).clip(1).astype(int)
    window = tuple(slice(None, None, stride) for stride in strides[::-1].tolist())
    mask = foreground[window]
    field = backend.xp.stack([transform.field[axis][window] / window[axis].step for axis in range(3)])
    coarse_grid = Grid(tuple(mask.shape)[::-1], grid.affine @ np.diag([*strides, 1]))
    return AffineAndField(coarse_grid, field, transform.linear), mask


def _select_extreme_voxels(
    transform: AffineAndField, mask: DeviceArray, moving: PyramidLevel, backend: Backend
) -> tuple[np.ndarray, FloatArray, FloatArray]:
    """Return the (N, 3) array indices, the (N, 3) displacements and det J of the extreme voxels, on the host."""
    xp = backend.xp
    buffer = backend.empty((2, *mask.shape))
    backend.compute_jacobian_determinants(transform.field, buffer)
    determinants = buffer[0].clip(_MIN_DETERMINANT)
    log_determinants = xp.log(determinants)
    samples = log_determinants[mask]
    robust_sd = _MAD_TO_SD * float(xp.median(abs(samples - xp.median(samples))))
    limit = max(math.log(MIN_VOLUME_RATIO), MIN_ROBUST_Z_SCORE * robust_sd)
    moved = backend.empty((len(moving.volume), *mask.shape))
    sampling_map = SamplingMap.from_matrix(transform.grid.get_index_map(moving.grid, transform.linear.matrix))
    backend.warp(moving.volume, transform.field, sampling_map, BoundaryMode.MISSING, moved)
    is_extreme = mask & (abs(log_determinants) > limit) & ~xp.isnan(moved[0])
    return (
        backend.to_host(xp.argwhere(is_extreme)),
        backend.to_host(transform.field[:, is_extreme]).T,
        backend.to_host(determinants[is_extreme]),
    )


def _iterate_large_components(
    indices: np.ndarray, weights: FloatArray, min_weight: float, ndim: int
) -> Iterator[np.ndarray]:
    """Yield a mask over the (N, 3) voxel `indices` for each connected component whose weights sum to `min_weight`."""
    if not len(indices):
        return
    # A compact component touches at most 2^ndim blocks of its own size. This test spares most pairs SciPy's import.
    blocks = (indices // math.ceil(min_weight ** (1 / ndim))).T
    block_weights = np.bincount(np.ravel_multi_index(blocks, blocks.max(axis=1) + 1), weights)
    if weights.sum() < min_weight or block_weights.max() < min_weight / 2**ndim:
        return
    from scipy import ndimage

    mask = np.zeros(indices.max(axis=0) + 1, bool)
    mask[*indices.T] = True
    labels = ndimage.label(mask)[0][*indices.T]
    for label in np.flatnonzero(np.bincount(labels, weights) >= min_weight):
        yield labels == label
