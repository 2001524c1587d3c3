"""Label fusion by weighted voting, in which each atlas is weighted by its local similarity to the image."""

from dataclasses import dataclass

import numpy as np

from voxwarp.geometry.grid import Grid
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import BoundaryMode, FloatArray, build_gaussian_kernel
from voxwarp.runtime.threads import map_in_threads

_PATCH_SIGMA_VOXELS = 3.0
_VARIANCE_FLOOR = 1e-4
_RESIDUAL_SCALE = 0.1  # A typical residual, as a fraction of the intensity of the brightest tissue
_CORRELATION_POLE = 1.05  # Above 1, so that the weight of a perfectly correlated patch is finite
_CHUNK_VOXEL_COUNT = 20_000


@dataclass(frozen=True)
class WeightedLabelMap:
    """The labels of one atlas on the image's grid, and their voting weights."""

    labels: np.ndarray  # (1, Z, Y, X)
    weights: np.ndarray  # The same shape; 0 outside the atlas's field of view


def compute_local_weights(fixed: FloatArray, moved: FloatArray, grid: Grid) -> np.ndarray:
    """Return the float16 voting weight 1 / ((1.05 - r²)² (1 + e²)) of an atlas at each voxel.

    `fixed` is regressed linearly on `moved` in a Gaussian window, so the images may have different contrasts. r is the
    correlation in the window, and e is the voxel's own residual in units of `_RESIDUAL_SCALE`.

    Args:
        fixed: (1, Z, Y, X) normalised intensities of the image.
        moved: Those of the registered atlas. Its NaN voxels get the weight 0.
        grid: The grid of both.
    """
    valid_mask = ~np.isnan(moved)
    fixed, moved = np.fmax(fixed, 0), np.fmax(moved, 0)
    kernel = build_gaussian_kernel(grid.mm_to_voxels(_PATCH_SIGMA_VOXELS * grid.finest_spacing))
    moments = cpu.empty((5, *grid.array_shape))
    cpu.convolve(
        np.concatenate([fixed, moved, fixed * fixed, moved * moved, fixed * moved]), kernel, BoundaryMode.EDGE, moments
    )
    fixed_mean, moved_mean, fixed_square_mean, moved_square_mean, product_mean = moments
    covariance = product_mean - fixed_mean * moved_mean
    fixed_variance = fixed_square_mean - fixed_mean * fixed_mean + _VARIANCE_FLOOR
    moved_variance = moved_square_mean - moved_mean * moved_mean + _VARIANCE_FLOOR
    slope = covariance / moved_variance
    squared_correlation = np.clip(slope * covariance / fixed_variance, 0, 1)
    residual = (fixed - fixed_mean - slope * (moved - moved_mean)) / _RESIDUAL_SCALE
    return (valid_mask / ((_CORRELATION_POLE - squared_correlation) ** 2 * (1 + residual**2))).astype(np.float16)


def fuse_labels(atlases: list[WeightedLabelMap]) -> np.ndarray:
    """Return the label with the largest total weight at each voxel. The cost is independent of the label count."""
    labels = [atlas.labels.ravel() for atlas in atlases]
    weights = [atlas.weights.ravel() for atlas in atlases]
    fused = labels[0].astype(np.result_type(*labels))
    disagreement_mask = np.zeros(len(fused), bool)
    for atlas_labels in labels[1:]:
        disagreement_mask |= atlas_labels != fused

    def fuse_chunk(indices: np.ndarray) -> None:
        votes = np.array([atlas_labels[indices] for atlas_labels in labels])
        vote_weights = np.array([atlas_weights[indices] for atlas_weights in weights], np.float32)
        total_weights = [(vote_weights * (votes == vote)).sum(0) for vote in votes]
        fused[indices] = np.take_along_axis(votes, np.argmax(total_weights, 0)[None], 0)[0]

    indices = np.flatnonzero(disagreement_mask)
    map_in_threads(fuse_chunk, np.array_split(indices, len(indices) // _CHUNK_VOXEL_COUNT + 1))
    return fused.reshape(atlases[0].labels.shape)
