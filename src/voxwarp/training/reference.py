"""The input space of a new model: its grid, and the reference to which every image is affinely aligned."""

import numpy as np

from voxwarp.errors import ArgumentError, InputError
from voxwarp.geometry.alignment import compute_header_affine, compute_mean_extent
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.image import Image
from voxwarp.io.subjects import Subject
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import FloatArray
from voxwarp.models.input_space import MAX_INPUT_VOXELS, ModelInputSpace
from voxwarp.optimization.affine import optimize_affine
from voxwarp.preprocessing.pyramid import FOREGROUND_THRESHOLD, ImagePyramid
from voxwarp.runtime.threads import map_in_threads
from voxwarp.similarity.lncc import LNCC
from voxwarp.training.dataset import read_pyramid

_RAS_GRID = Grid((2, 2, 2), np.eye(4))

_MAX_AVERAGED_IMAGES = 16
# The number of the reference's voxels across the foreground is a constant plus a term for each averaged image.
_REFERENCE_BASE_SIZE = 8
_REFERENCE_SIZE_PER_IMAGE = 2
_MIN_REFERENCE_DOWNSAMPLING = 2
_REFERENCE_EXTENT_FACTOR = 1.5
_MIN_IMAGES_PER_VOXEL = 2

_MAX_DEFAULT_VOXELS = 4e5  # In a given CPU time, whole images at 2 mm train better than patches at 1 mm.
_COARSENING_FACTOR = 1.1
_THICK_SLICE_RATIO = 2
_MIN_AXIS_SIZE = 4


def build_input_space(
    subjects: list[Subject], bounds: list[Grid], spacing: float | None, aligned: bool, intensity_scale: float
) -> ModelInputSpace:
    """Return the space of the image of median size, with a grid around the average of several images.

    `bounds` are the foregrounds of `subjects`. Without `spacing`, it is derived from `bounds`.
    """
    median_index = int(np.argsort([compute_mean_extent(grid) for grid in bounds], kind="stable")[len(bounds) // 2])
    target = read_pyramid(subjects[median_index], _RAS_GRID)
    voxel_size = _select_voxel_size(target.foreground_bounds, bounds, spacing)
    reference = _build_reference(subjects, target, aligned)
    foreground_points = reference.grid.to_world(np.argwhere(reference.data > FOREGROUND_THRESHOLD))
    if not len(foreground_points):
        raise InputError(
            f"{target.name}: does not overlap the other images, so they are not aligned. Leave out `aligned=True`."
        )
    foreground = reference.grid.crop_to_bounds(*reference.grid.find_bounds(foreground_points))
    grid = _build_centred_grid(foreground, voxel_size, foreground.extent)
    is_too_small = (np.array(grid.shape)[foreground.spatial_axis_mask] < _MIN_AXIS_SIZE).any()
    if grid.size > MAX_INPUT_VOXELS or is_too_small or grid.ndim != target.grid.ndim:
        raise ArgumentError(f"`spacing`: would give the network {grid}. Give a spacing nearer to that of the images.")
    # The origin is a voxel centre of `target`, so that resampling does not blur images that share its grid.
    origin = target.grid.to_world(np.rint(target.grid.to_voxels(grid.to_world([0, 0, 0]))))
    return ModelInputSpace(Grid(grid.shape, build_affine(grid.affine[:3, :3], origin)), intensity_scale, reference)


def _build_reference(subjects: list[Subject], target: ImagePyramid, aligned: bool) -> Image:
    """Return the average of some of `subjects`, aligned to `target`.

    The reference is stored in the model file, so it must disclose no image. The fewer images it averages, the coarser
    it is: from 12 voxels across for two images to 40 for sixteen, and never at the images' own resolution.
    """
    indices = np.unique(np.linspace(0, len(subjects) - 1, _MAX_AVERAGED_IMAGES).round().astype(int))
    bounds = target.foreground_bounds
    size = _REFERENCE_BASE_SIZE + _REFERENCE_SIZE_PER_IMAGE * len(indices)
    spacing = max(compute_mean_extent(bounds) / size, _MIN_REFERENCE_DOWNSAMPLING * target.grid.finest_spacing)
    grid = _build_centred_grid(bounds, np.maximum(bounds.spacing, spacing), _REFERENCE_EXTENT_FACTOR * bounds.extent)

    def align_subject(subject: Subject) -> FloatArray:
        image = read_pyramid(subject, target.grid)
        if aligned:
            affine = compute_header_affine(target.grid, image.grid)
        else:
            affine = optimize_affine(target, image, "affine", LNCC, spacing).matrix
        return image.get_level(spacing).resample(grid.apply_affine(affine), cpu).volume

    volumes = np.array(map_in_threads(align_subject, [subjects[index] for index in indices]))
    counts = np.isfinite(volumes).sum(0)
    is_covered = counts >= max(len(indices) / 3, _MIN_IMAGES_PER_VOXEL)
    average = np.where(is_covered, np.nansum(volumes, 0) / np.maximum(counts, 1), np.nan)
    return Image.from_array(average.astype(np.float32), grid, "the model's reference")


def _select_voxel_size(target: Grid, bounds: list[Grid], spacing: float | None) -> FloatArray:
    """Return `spacing`, or the median spacing of `bounds`, along the axes of `target`. Thick slices stay thick."""
    sizes = target.spacing
    axis_mask = target.spatial_axis_mask
    axis_order = np.flatnonzero(axis_mask)[np.argsort(sizes[axis_mask], kind="stable")]
    sizes[axis_order] = np.median([np.sort(grid.spacing[grid.spatial_axis_mask]) for grid in bounds], 0)
    min_size = sizes[axis_mask].min()
    if spacing is not None:
        return np.where(sizes > _THICK_SLICE_RATIO * min_size, np.maximum(sizes, spacing), spacing)
    while np.prod((target.extent / np.maximum(sizes, min_size))[axis_mask]) > _MAX_DEFAULT_VOXELS:
        min_size *= _COARSENING_FACTOR
    return np.maximum(sizes, min_size)


def _build_centred_grid(bounds: Grid, spacing: FloatArray, extent: FloatArray) -> Grid:
    """Return a grid with the centre and the axes of `bounds`, which covers `extent` at `spacing`."""
    shape = np.where(bounds.spatial_axis_mask, np.maximum(np.ceil(extent / spacing - 1e-3), 2), 1)
    axes = bounds.directions * np.where(bounds.spatial_axis_mask, spacing, bounds.spacing)
    return Grid(tuple(shape), build_affine(axes, bounds.centre - axes @ (shape - 1) / 2))
