"""Rigid and affine registration of volumes to one reference.

Most volumes have the reference's contrast and have barely moved, so a few patches at full resolution suffice. Only
if these fail to explain a volume is it fitted from coarse to fine, with more patches and a nonlinear intensity model.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.alignment import compute_mean_extent
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.image import Image
from voxwarp.geometry.transform import Affine, Dense
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import FloatArray
from voxwarp.motion.estimator import VolumeFit
from voxwarp.motion.interpolation import has_missing_voxels
from voxwarp.motion.patches import LinearMotion, PatchConfig, ReferencePatches, SmoothedVolume
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel

_SPARSE_PATCHES = PatchConfig(patch_count=500, point_spacing=1.75)
# Small, sharp patches hold few tissues, so that the intensity model fits across contrasts.
_DENSE_PATCHES = PatchConfig(patch_count=1500, point_spacing=0.75, smoothing_sigma=0, is_nonlinear=True)
_COARSE_PATCHES = PatchConfig(patch_count=300)
_MIN_COARSEST_VOXELS_ACROSS = 10
# These two are fractions of a volume's local variance that the reference explains.
_MIN_SAME_CONTRAST_FRACTION = 0.9
_MIN_ALIGNED_FRACTION = 0.3  # Pure noise reaches about half of this.


@dataclass(frozen=True, kw_only=True)
class _StoppingRule:
    tolerance_voxels: float  # The length of the last step. The remaining error is a fraction of it.
    max_iteration_count: int


_SPARSE_RULE = _StoppingRule(tolerance_voxels=0.02, max_iteration_count=6)
_DENSE_RULE = _StoppingRule(tolerance_voxels=0.004, max_iteration_count=20)
_COARSE_RULE = _StoppingRule(tolerance_voxels=0.03, max_iteration_count=20)


@dataclass(frozen=True)
class _Solution:
    matrix: FloatArray
    explained_fraction: float = 0  # It stays 0 if the patches have no contrast in the volume.
    has_converged: bool = False


class LinearEstimator:
    """A `MotionEstimator` for volumes on `series_grid`, with patches centred in `mask`."""

    def __init__(self, reference: Image, mask: Image, series_grid: Grid, motion: LinearMotion) -> None:
        self._reference = _build_pyramid(reference)
        self._mask = mask
        self._motion = motion
        self._spacing_mm = max(reference.grid.finest_spacing, series_grid.finest_spacing)
        self._sparse_patches = self._select_patches(self._spacing_mm, _SPARSE_PATCHES)
        if self._sparse_patches is None:
            raise InputError(
                f"{reference.name}: has no contrast to align to in the region of {mask.name}. "
                "Choose another `reference`, or a larger `mask`."
            )

    def fit_volume(self, volume: Image, initial: Affine | Dense) -> VolumeFit:
        """Implement `MotionEstimator.fit_volume`."""
        pyramid = _build_pyramid(volume)
        smoothed = SmoothedVolume.from_pyramid(pyramid, self._spacing_mm, _SPARSE_PATCHES)
        solution = _optimize(self._sparse_patches, smoothed, initial.linear.matrix, _SPARSE_RULE)
        if solution.has_converged and solution.explained_fraction >= _MIN_SAME_CONTRAST_FRACTION:
            return VolumeFit(Affine(solution.matrix))
        coarse_solution = self._fit_coarse_levels(pyramid, initial.linear.matrix)
        smoothed = SmoothedVolume.from_pyramid(pyramid, self._spacing_mm, _DENSE_PATCHES)
        matrix = _select_best(self._dense_patches, smoothed, [solution.matrix, coarse_solution.matrix])
        solution = _optimize(self._dense_patches, smoothed, matrix, _DENSE_RULE)
        # Noise lowers the fraction on the finest level, and a thin slab or a small mask that on the coarse levels.
        if max(solution.explained_fraction, coarse_solution.explained_fraction) < _MIN_ALIGNED_FRACTION:
            return VolumeFit(initial, is_aligned=False)
        return VolumeFit(Affine(solution.matrix))

    def _fit_coarse_levels(self, pyramid: ImagePyramid, initial: FloatArray) -> _Solution:
        """Return the better fit from `initial` and from the alignment of both centres of mass."""
        translation = build_affine(np.eye(3), self._locate_centre(pyramid) - self._reference_centre)
        solutions = [_Solution(initial), _Solution(translation)]
        for spacing_mm, patches in self._coarse_patches.items():
            volume = SmoothedVolume.from_pyramid(pyramid, spacing_mm, _COARSE_PATCHES)
            solutions = [_optimize(patches, volume, solution.matrix, _COARSE_RULE) for solution in solutions]
            solutions = [max(solutions, key=lambda solution: solution.explained_fraction)]
        return solutions[0]

    def _locate_centre(self, pyramid: ImagePyramid) -> FloatArray:
        level = pyramid.get_level(2 * self._spacing_mm)
        return compute_centre_of_mass(Image.from_array(level.volume, level.grid))

    @cached_property
    def _reference_centre(self) -> FloatArray:
        return self._locate_centre(self._reference)

    @cached_property
    def _dense_patches(self) -> ReferencePatches | None:
        return self._select_patches(self._spacing_mm, _DENSE_PATCHES)

    @cached_property
    def _coarse_patches(self) -> dict[float, ReferencePatches | None]:
        """The patches of the coarse levels by spacing in mm, from the coarsest."""
        max_spacing_mm = compute_mean_extent(self._reference.grid) / _MIN_COARSEST_VOXELS_ACROSS
        level_count = max(int(math.log2(max_spacing_mm / self._spacing_mm)), 1)
        spacings = [self._spacing_mm * 2**level for level in range(level_count, 0, -1)]
        return {spacing_mm: self._select_patches(spacing_mm, _COARSE_PATCHES) for spacing_mm in spacings}

    def _select_patches(self, spacing_mm: float, config: PatchConfig) -> ReferencePatches | None:
        reference = SmoothedVolume.from_pyramid(self._reference, spacing_mm, config)
        return ReferencePatches.from_reference(reference, self._mask, self._motion, config)


def compute_centre_of_mass(image: Image) -> FloatArray:
    """Return the centre in RAS mm of the voxels that are at least as bright as the mean."""
    array = np.nan_to_num(image.array[0])
    indices = np.nonzero(array >= min(array.mean(), array.max()))
    return image.grid.to_world([axis_indices.mean() for axis_indices in indices[::-1]])


def _build_pyramid(image: Image) -> ImagePyramid:
    """Return the pyramid of `image` in its own units, on which the metric does not depend."""
    volume = cpu.to_device(image.array)
    if is_incomplete := has_missing_voxels(image):
        volume = np.where(np.isfinite(volume), volume, np.float32(np.nan))
    return ImagePyramid(PyramidLevel(volume, image.grid), image.grid, is_incomplete, cpu, image.name)


def _optimize(
    patches: ReferencePatches | None, volume: SmoothedVolume, initial: FloatArray, rule: _StoppingRule
) -> _Solution:
    solution = _Solution(initial)
    for _ in range(rule.max_iteration_count):
        step = patches.compute_step(volume, solution.matrix) if patches else None
        if step is None:
            return _Solution(initial)
        has_converged = step.length_mm < rule.tolerance_voxels * volume.spacing_mm
        solution = _Solution(step.matrix, step.explained_fraction, has_converged)
        if has_converged:
            break
    return solution


def _select_best(patches: ReferencePatches | None, volume: SmoothedVolume, matrices: list[FloatArray]) -> FloatArray:
    """Return the result of one step from the best of `matrices`."""
    rule = _StoppingRule(tolerance_voxels=0, max_iteration_count=1)
    solutions = (_optimize(patches, volume, matrix, rule) for matrix in matrices)
    return max(solutions, key=lambda solution: solution.explained_fraction).matrix
