"""Synthesis of an image of random contrast and quality from a label map (after Billot et al. 2023).

Lengths are in voxels of the grid's finest axis, and intensities are fractions of that of the brightest tissue.
A constant that ends in `_RANGE` gives the bounds of a uniform distribution.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from voxwarp.geometry.grid import Grid
from voxwarp.kernels.backend import MAX_INTENSITY, Backend, BoundaryMode, DeviceArray, FloatArray, SamplingMap
from voxwarp.preprocessing.pyramid import PyramidLevel
from voxwarp.training.augmentation import sample_smooth_noise
from voxwarp.training.synthesis import artifacts
from voxwarp.training.synthesis.label_scheme import LabelScheme

_SKULL_STRIPPING_PROBABILITY = 0.6
_CEREBRUM_ONLY_PROBABILITY = 0.06  # Among the skull-stripped brains
# This percentile of the labels approximates the 99.5th of the voxels, which small structures do not affect.
_NORMALIZATION_PERCENTILE = 92
_NORMALIZATION_FACTOR_RANGE = (0.95, 1.3)

_LABEL_MEAN_STRIDE = 7
_BASE_TEXTURE_GAIN_RANGE = (-1, 1)
_BRAIN_TEXTURE_GAIN_RANGE = (0, 1.1)  # Relative to the contrast of white and grey matter
_CROP_MARGIN = 10  # It covers the displacement of a patch.

_MAX_FOREGROUND_TEXTURE = 0.035
_MAX_BACKGROUND_TEXTURE = 0.2  # Relative to the label's own intensity
_TEXTURE_SD_RANGE = (0, 1.4)
_TEXTURE_KNOT_SPACING_RANGES = ((1.5, 3), (4, 12))


@dataclass(frozen=True, eq=False)
class ImageSynthesizer:
    """A label map and its base image, whose variation within each structure is a real image's texture, or zero."""

    base_image: PyramidLevel
    labels: DeviceArray  # The label indices of `label_scheme`, on the grid of `base_image`
    label_scheme: LabelScheme
    backend: Backend
    label_means: FloatArray  # The mean of `base_image` in each label

    @classmethod
    def from_base_image(
        cls, base_image: PyramidLevel, labels: DeviceArray, label_scheme: LabelScheme, backend: Backend
    ) -> Self:
        """Return a synthesizer whose `label_means` are estimated from a subsample of the voxels."""
        label_indices = backend.to_host(labels).ravel()[::_LABEL_MEAN_STRIDE].astype(int)
        intensities = backend.to_host(base_image.volume).ravel()[::_LABEL_MEAN_STRIDE]
        label_means = compute_label_means(label_indices, intensities, len(label_scheme.label_values))
        return cls(base_image, labels, label_scheme, backend, label_means)

    def synthesize_image(
        self, grid: Grid, field: DeviceArray | None, classes: np.ndarray, rng: np.random.Generator
    ) -> tuple[DeviceArray, DeviceArray]:
        """Return a random image on `grid`, displaced by `field`, and its labels mapped through `classes`."""
        backend = self.backend
        scheme = self.label_scheme
        intensities = scheme.sample_intensities(rng)
        is_foreground = scheme.is_foreground
        is_stripped = rng.random() < _SKULL_STRIPPING_PROBABILITY
        if is_stripped and scheme.is_brain and rng.random() < _CEREBRUM_ONLY_PROBABILITY:
            is_foreground = is_foreground & ~scheme.is_hindbrain
            classes = classes * ~scheme.is_hindbrain
        visible_intensities = intensities[is_foreground] if is_stripped else intensities
        scale = float(np.percentile(visible_intensities, _NORMALIZATION_PERCENTILE))
        intensities /= scale * rng.uniform(*_NORMALIZATION_FACTOR_RANGE)
        max_intensity = float(intensities[is_foreground].max())

        label_indices = self._warp_labels(grid, field)
        image = self._render_intensities(intensities, grid, field, rng)
        image += self._sample_texture(intensities, max_intensity, label_indices, grid, rng)
        image = artifacts.add_blur_and_noise(image, grid, max_intensity, rng, backend)
        if is_stripped:
            image *= artifacts.sample_stripping_mask(self._map_labels(is_foreground, label_indices), grid, rng, backend)
        image = artifacts.remap_intensities(image, rng, backend)
        image *= artifacts.sample_bias_field(grid, rng, backend)
        image = artifacts.reduce_resolution(image, grid, rng, backend)
        artifacts.truncate_field_of_view(image, rng)
        return image.clip(max=MAX_INTENSITY), self._map_labels(classes, label_indices)

    def _warp_labels(self, grid: Grid, field: DeviceArray | None) -> DeviceArray:
        """Return the integer label indices on `grid`, displaced by `field`."""
        labels = self.backend.empty((1, *grid.array_shape))
        sampling_map = SamplingMap.from_matrix(grid.get_index_map(self.base_image.grid))
        self.backend.warp_labels(self.labels, field, sampling_map, True, labels)
        return artifacts.to_indices(labels, self.backend)

    def _map_labels(self, table: np.ndarray, label_indices: DeviceArray) -> DeviceArray:
        return artifacts.apply_lookup_table(table, label_indices, self.labels, self.backend)

    def _render_intensities(
        self, intensities: FloatArray, grid: Grid, field: DeviceArray | None, rng: np.random.Generator
    ) -> DeviceArray:
        """Return the image with the mean `intensities` by label, and with the texture of the base image.

        It is rendered on the grid of the label map and then interpolated, which simulates partial volumes.
        """
        backend = self.backend
        scheme = self.label_scheme
        gain = rng.uniform(*_BASE_TEXTURE_GAIN_RANGE)
        if scheme.is_brain:
            contrast = rng.uniform(*_BRAIN_TEXTURE_GAIN_RANGE) * scheme.compute_tissue_contrast(intensities)
            gain = contrast / scheme.compute_tissue_contrast(self.label_means)
        start, stop = self.base_image.grid.find_bounds(grid.corners, _CROP_MARGIN)
        region = (slice(None), *map(slice, start[::-1], stop[::-1]))
        label_indices = artifacts.to_indices(self.labels[region], backend)
        source = self._map_labels(intensities - gain * self.label_means, label_indices)
        source += gain * self.base_image.volume[region]
        sampling_map = SamplingMap.from_matrix(grid.get_index_map(self.base_image.grid.crop_to_bounds(start, stop)))
        image = backend.empty((1, *grid.array_shape))
        backend.warp(backend.to_device(source), field, sampling_map, BoundaryMode.EDGE, image)
        return image

    def _sample_texture(
        self,
        intensities: FloatArray,
        max_intensity: float,
        label_indices: DeviceArray,
        grid: Grid,
        rng: np.random.Generator,
    ) -> DeviceArray:
        """Return smooth noise at two scales, with a random amplitude in each label."""
        max_amplitudes = np.where(
            self.label_scheme.is_foreground,
            _MAX_FOREGROUND_TEXTURE * max_intensity,
            _MAX_BACKGROUND_TEXTURE * intensities,
        )
        amplitudes = max_amplitudes * rng.random(len(intensities))
        noise = sum(
            sample_smooth_noise(grid, rng.uniform(*_TEXTURE_SD_RANGE, 1), rng.uniform(*bounds), rng, self.backend)
            for bounds in _TEXTURE_KNOT_SPACING_RANGES
        )
        return self._map_labels(amplitudes, label_indices) * noise


def compute_label_means(label_indices: np.ndarray, values: FloatArray, label_count: int) -> FloatArray:
    """Return the mean of `values` for each of `label_count` label indices, or 0 for one that does not occur."""
    sums = np.bincount(label_indices.ravel(), values.ravel(), label_count)
    return sums / np.bincount(label_indices.ravel(), None, label_count).clip(1)
