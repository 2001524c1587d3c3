"""The preprocessing of a network's input. Training and registration share it, so they cannot diverge."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.alignment import compute_header_affine
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.image import Image
from voxwarp.geometry.transform import Affine
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, BoundaryMode, DeviceArray, SamplingMap
from voxwarp.optimization.affine_initialization import estimate_affine
from voxwarp.preprocessing.pyramid import TISSUE_THRESHOLD, ImagePyramid, PyramidLevel, preprocess_image
from voxwarp.similarity.lncc import LNCC
from voxwarp.similarity.pair_statistics import PairStatistics

MAX_INPUT_VOXELS = 320**3
PAPER_INTENSITY_SCALE = 110 / 255  # FreeSurfer's white matter

_MIN_ALIGNED_LNCC = 0.48  # With the reference. Below it, the alignment is repeated with a global search.
_MARGIN = 2  # Voxels around the foreground
_MIN_DOWNSAMPLING_FACTOR = 1.5


@dataclass(frozen=True, eq=False)
class ModelInputSpace:
    """The grid, the intensity scale and, optionally, the affine reference of a network's input."""

    grid: Grid  # Without a reference, only its axes and spacing are used.
    intensity_scale: float = 1.0  # The value of an image's 99.5th percentile. The background is 0.
    reference: Image | None = None  # A coarse average of training images, to which each image is affinely aligned
    _reference_pyramids: dict[Backend, ImagePyramid] = dataclasses.field(default_factory=dict, init=False, repr=False)

    def check_dimensions(self, image: ImagePyramid) -> None:
        """Raise `InputError` unless `image` has the network's number of dimensions."""
        if image.grid.ndim != self.grid.ndim:
            raise InputError(
                f"{image.name}: is {image.grid.ndim}-D, but the model is {self.grid.ndim}-D. "
                f"Use a {image.grid.ndim}-D model."
            )

    def align_image(self, image: ImagePyramid, initial: Affine | None = None) -> Affine:
        """Return the affine from this space to that of `image`.

        Most images converge once their centres are aligned, so the global search runs only if that fails.
        """
        reference = self._get_reference_pyramid(image.backend)
        spacing = reference.grid.finest_spacing
        if initial is None:
            rotation = compute_header_affine(reference.grid, image.grid)[:3, :3]
            translation = image.foreground_bounds.centre - rotation @ reference.foreground_bounds.centre
            centred = Affine(build_affine(rotation, translation))
            affine = estimate_affine(reference, image, "affine", LNCC, spacing, centred).linear
            statistics = PairStatistics.from_pair(reference, image, affine, spacing)
            if statistics.compute_mean_lncc(statistics.fixed > TISSUE_THRESHOLD) > _MIN_ALIGNED_LNCC:
                return affine
        return estimate_affine(reference, image, "affine", LNCC, spacing, initial).linear

    def align_grid(self, image: ImagePyramid, initial_grid: Grid | None = None) -> Grid:
        """Return `grid` in the space of `image`, optimised from `initial_grid` if that is given."""
        initial = Affine(initial_grid.affine @ np.linalg.inv(self.grid.affine)) if initial_grid else None
        return self.grid.apply_affine(self.align_image(image, initial).matrix)

    def build_grid_around(self, image: ImagePyramid, size_multiple: tuple[int, ...]) -> Grid:
        """Return a grid with this space's spacing around the foreground of `image`, along the image's own axes.

        If the spacings are equal, its voxels coincide with those of the image.
        """
        bounds = image.foreground_bounds.reorient(self.grid.directions)
        spacing = np.where(bounds.spatial_axis_mask, self.grid.spacing, bounds.spacing)
        multiple = np.array((*size_multiple[::-1], 1)[:3])
        padded_sizes = np.ceil((bounds.extent / spacing + 2 * _MARGIN) / multiple) * multiple
        shape = np.where(self.grid.spatial_axis_mask, padded_sizes, 1)
        if shape.prod() > MAX_INPUT_VOXELS:
            raise InputError(
                f"{image.name}: is too large for this model's spacing of {spacing[0]:.3g} mm. "
                "Check the spacing in its header, or leave out `model`."
            )
        axes = bounds.directions * spacing
        leading_margin = np.floor((shape - bounds.extent / spacing) / 2 + 1e-3)
        return Grid(tuple(shape), build_affine(axes, bounds.to_world([0, 0, 0]) - axes @ leading_margin))

    def select_level(self, image: ImagePyramid) -> PyramidLevel:
        """Return the level of `image` to resample from: a downsampled one if it is much finer than `grid`."""
        spacing = self.grid.finest_spacing
        is_finer = spacing > _MIN_DOWNSAMPLING_FACTOR * image.grid.finest_spacing
        return image.get_level(spacing) if is_finer else image.finest_level

    def resample_input(
        self, level: PyramidLevel, grid: Grid, field: DeviceArray | None = None, backend: Backend = cpu
    ) -> DeviceArray:
        """Return the network's (1, Z, Y, X) input: `level` on `grid`, displaced by `field`, with 0 where missing."""
        volume = backend.empty((1, *grid.array_shape))
        sampling_map = SamplingMap.from_matrix(grid.get_index_map(level.grid))
        backend.warp(level.volume, field, sampling_map, BoundaryMode.ITK, volume)
        volume[volume != volume] = 0
        volume *= self.intensity_scale
        return volume

    def _get_reference_pyramid(self, backend: Backend) -> ImagePyramid:
        assert self.reference is not None
        if backend not in self._reference_pyramids:
            self._reference_pyramids[backend] = preprocess_image(self.reference, self.grid, backend)
        return self._reference_pyramids[backend]
