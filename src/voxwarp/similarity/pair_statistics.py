"""Statistics of an aligned pair on a coarse grid, which select the metric and judge the alignment."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voxwarp.geometry.alignment import compute_mean_extent
from voxwarp.geometry.transform import Affine, AffineAndField
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import (
    BoundaryMode,
    FloatArray,
    LocalCCParameters,
    SamplingMap,
    build_box_kernel,
    build_gaussian_kernel,
)
from voxwarp.preprocessing.pyramid import FOREGROUND_THRESHOLD, TISSUE_THRESHOLD, ImagePyramid
from voxwarp.preprocessing.shading import correct_shading
from voxwarp.similarity.lncc import VARIANCE_FLOOR

_MAX_VOXELS_ACROSS = {2: 140, 3: 63}  # Of the smaller foreground, by the number of dimensions
_MIN_SAMPLE_COUNT = 100
_BINS_PER_UNIT_INTENSITY = 16
_WINDOW_RADIUS = 2  # Voxels
_LOCAL_SIGMA = 1.5  # Voxels


def compute_coarse_spacing(fixed: ImagePyramid, moving: ImagePyramid, spacing: float) -> float:
    """Return `spacing`, doubled until the statistics of the pair take a few milliseconds."""
    extent = min(compute_mean_extent(image.foreground_bounds) for image in (fixed, moving))
    while extent / spacing > _MAX_VOXELS_ACROSS[fixed.grid.ndim]:
        spacing *= 2
    return spacing


@dataclass(frozen=True, eq=False)
class PairStatistics:
    """The fixed and the moved image on one grid, on the host. Each statistic is computed on first use."""

    fixed: FloatArray
    moved: FloatArray
    axis_scales: FloatArray  # The nominal spacing, in voxels of each array axis

    @classmethod
    def from_pair(
        cls, fixed: ImagePyramid, moving: ImagePyramid, transform: AffineAndField | Affine, spacing: float
    ) -> "PairStatistics":
        """Return the statistics under `transform`, on the foreground of `fixed` with voxels of about `spacing` mm."""
        backend = fixed.backend
        level = fixed.get_foreground_level(spacing)
        source = moving.get_level(spacing)
        field = transform.resample_field(level.grid, backend) if isinstance(transform, AffineAndField) else None
        sampling_map = SamplingMap.from_matrix(level.grid.get_index_map(source.grid, transform.linear.matrix))
        moved = backend.empty(level.volume.shape)
        backend.warp(source.volume, field, sampling_map, BoundaryMode.MISSING, moved)
        return cls(backend.to_host(level.volume), backend.to_host(moved), level.grid.mm_to_voxels(spacing))

    @cached_property
    def overlap_mask(self) -> np.ndarray:
        """The voxels that are foreground in both images."""
        return (self.fixed > FOREGROUND_THRESHOLD) & (self.moved > FOREGROUND_THRESHOLD)

    @cached_property
    def _overlap_values(self) -> tuple[FloatArray, FloatArray]:
        """The intensities in `overlap_mask`, without the shading of either image."""
        fixed, moved = (
            correct_shading(np.where(self.overlap_mask, image, 0), cpu) for image in (self.fixed, self.moved)
        )
        return fixed[self.overlap_mask], moved[self.overlap_mask]

    def compute_mean_lncc(self, mask: np.ndarray) -> float:
        """Return the mean LNCC over `mask`, from 0 to 1. Voxels outside the moving image count as 0."""
        radii = tuple(np.rint(_WINDOW_RADIUS * self.axis_scales).astype(int))
        parameters = LocalCCParameters(radii=radii, variance_floor=VARIANCE_FLOOR)
        scratch = cpu.empty((3, *mask.shape[1:]))
        loss = cpu.local_cc(self.fixed, self.moved, cpu.to_device(mask), parameters, None, scratch)
        return 0 - loss / max(int(mask.sum()), 1)

    @cached_property
    def correlation(self) -> float:
        """The Pearson correlation of the intensities in `overlap_mask`, without their shading."""
        return _compute_correlation(*self._overlap_values)

    @property
    def shaded_correlation(self) -> float:
        """The same with the shading."""
        return _compute_correlation(self.fixed[self.overlap_mask], self.moved[self.overlap_mask])

    @property
    def mean_squared_error(self) -> float:
        """The mean squared difference over the voxels that neither image misses."""
        return cpu.mse(self.fixed, self.moved, None, None) / max(int(np.isfinite(self.fixed + self.moved).sum()), 1)

    @cached_property
    def correlation_ratio(self) -> float:
        """The fraction of one image's variance that a function of the other explains, in the better direction."""
        fixed, moved = self._overlap_values
        if len(fixed) <= _MIN_SAMPLE_COUNT:
            return 0.0
        return max(_compute_correlation_ratio(fixed, moved), _compute_correlation_ratio(moved, fixed))

    @cached_property
    def interior_lncc(self) -> float:
        """The mean LNCC of the high-pass filtered interiors. Any two objects can share an outline, but not that."""
        fixed, moved = self._filter_interiors()
        is_interior = fixed != 0
        if not is_interior.any():
            return 0.0
        covariance = self._smooth_volume(fixed * moved)
        fixed_variance, moved_variance = (self._smooth_volume(detail**2) + VARIANCE_FLOOR for detail in (fixed, moved))
        return float(np.mean((covariance**2 / (fixed_variance * moved_variance))[is_interior]))

    def _filter_interiors(self) -> list[FloatArray]:
        """Return each image minus its local mean, within the tissue of both and away from its boundary."""
        is_background = np.minimum(self.fixed, self.moved) < FOREGROUND_THRESHOLD
        kernel = build_box_kernel(tuple(np.rint(self.axis_scales).clip(max=1).astype(int)))
        background_count = cpu.empty(self.fixed.shape)
        cpu.convolve(cpu.to_device(is_background), kernel, BoundaryMode.EDGE, background_count)
        is_tissue = (self.fixed > TISSUE_THRESHOLD) & (self.moved > TISSUE_THRESHOLD)
        interior = cpu.to_device(is_tissue & (background_count == 0))
        interior_fraction = self._smooth_volume(interior) + 1e-6
        masked_images = (np.nan_to_num(image) * interior for image in (self.fixed, self.moved))
        return [(image - self._smooth_volume(image) / interior_fraction) * interior for image in masked_images]

    def _smooth_volume(self, volume: FloatArray) -> FloatArray:
        smoothed = cpu.empty(volume.shape)
        kernel = build_gaussian_kernel(_LOCAL_SIGMA * self.axis_scales)
        cpu.convolve(cpu.to_device(volume), kernel, BoundaryMode.EDGE, smoothed)
        return smoothed


def _compute_correlation(first: FloatArray, second: FloatArray) -> float:
    if not len(first):
        return 0.0
    return float(np.mean((first - first.mean()) * (second - second.mean())) / (first.std() * second.std() + 1e-12))


def _compute_correlation_ratio(predictor: FloatArray, response: FloatArray) -> float:
    bins = (_BINS_PER_UNIT_INTENSITY * predictor).astype(int)
    bin_means = np.bincount(bins, response) / np.maximum(np.bincount(bins), 1)
    return float(np.var(bin_means[bins]) / (np.var(response) + 1e-12))
