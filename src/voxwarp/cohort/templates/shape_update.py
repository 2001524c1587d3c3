"""The average of an iteration's moved images, and the shape update that warps it to the mean shape of the inputs.

Each transform is decomposed as T = R ∘ S, a rigid transform after a change of shape. The next template is located at
mean(R) ∘ mean(S). So it has no single image's size or shape, and rotations between the images do not shrink it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxwarp.cohort.templates.archive import read_header, read_moved_image, read_transform
from voxwarp.cohort.templates.schema import RegistrationHeader, TransformHeader
from voxwarp.geometry.alignment import compute_header_affine
from voxwarp.geometry.fields import invert_field
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.image import Image
from voxwarp.geometry.resample import resample
from voxwarp.geometry.transform import Affine, AffineAndField
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import FloatArray, SamplingMap
from voxwarp.preprocessing.pyramid import FOREGROUND_THRESHOLD

_MARGIN_FRACTION = 0.05  # Of the foreground's extent, around a template whose inputs have different grids
_MIN_COVERAGE = 0.4  # The fraction of the images whose field of view must contain a voxel of the template
_THICK_SLICE_RATIO = 2  # Of the largest to the smallest voxel size
_FOREGROUND_SAMPLES_PER_AXIS = 64


@dataclass(frozen=True)
class TemplateUpdate:
    """The next template, and its relation to the previous one."""

    image: Image  # In the inputs' median intensity range, with NaN where the coverage is below `_MIN_COVERAGE`
    background_intensity: float
    is_on_input_grid: bool
    shape_update: AffineAndField  # From the next template's space to the previous one's, on the previous one's grid


def compute_template_update(archive_paths: list[Path]) -> TemplateUpdate:
    """Return the next template from the archived registrations of the images to the previous one."""
    headers = [read_header(path, RegistrationHeader) for path in archive_paths]
    grid = Grid.from_json(read_header(archive_paths[0], TransformHeader).grid)
    mean_image, coverage = _compute_mean_image(archive_paths, grid)
    mean_rigid, mean_shape = _compute_mean_transform(map(read_transform, archive_paths), grid)
    mean_affine = Affine(mean_rigid @ mean_shape.linear.matrix)
    shape_update = AffineAndField(grid, invert_field(mean_shape.field), mean_affine.inverse)

    is_on_input_grid = all(header.has_template_grid for header in headers)
    next_grid = grid if is_on_input_grid else _build_enclosing_grid(mean_image, grid, mean_rigid, mean_affine)
    identity = AffineAndField(grid, None, Affine(np.eye(4)))
    transform = compose_shape_update(identity, shape_update, next_grid).on(next_grid)
    cubic = resample(Image.from_array(mean_image, grid), transform, next_grid, "cubic").array
    linear = resample(Image.from_array(mean_image, grid), transform, next_grid, "linear").array
    next_coverage = resample(Image.from_array(coverage, grid), transform, next_grid).array

    low, high = np.median([header.intensity_range for header in headers], 0).tolist()
    # Cubic interpolation preserves sharpness, and the linear one masks its ringing in the background.
    intensities = low + (high - low) * np.maximum(cubic, 0) * (linear > 0)
    intensities[next_coverage < _MIN_COVERAGE] = np.nan
    return TemplateUpdate(Image.from_array(intensities, next_grid, "template"), low, is_on_input_grid, shape_update)


def compose_shape_update(transform: AffineAndField, shape_update: AffineAndField, grid: Grid) -> AffineAndField:
    """Convert a `transform` from the previous template to one from the next template, which has `grid`."""
    field = shape_update.field
    if transform.field is not None:
        field = cpu.empty(transform.field.shape)
        cpu.compose(transform.field, shape_update.field, field)
    sampling_grid = grid.apply_affine(shape_update.linear.matrix)
    field = AffineAndField(transform.grid, field, transform.linear).resample_field(sampling_grid)
    return AffineAndField(grid, field, Affine(transform.linear.matrix @ shape_update.linear.matrix))


def _compute_mean_image(archive_paths: list[Path], grid: Grid) -> tuple[FloatArray, FloatArray]:
    """Return the mean of the moved images, and the fraction of them whose field of view contains each voxel."""
    total = cpu.zeros((1, *grid.array_shape))
    count = cpu.zeros((1, *grid.array_shape))
    for path in archive_paths:
        moved = read_moved_image(path)
        count += ~np.isnan(moved)
        total += np.fmax(moved, 0)
    image_count = len(archive_paths)
    # The threshold is lower than the final one, so that interpolation has values at the template's boundary.
    mean_image = np.where(count >= _MIN_COVERAGE / 2 * image_count, total / np.maximum(count, 1), np.nan)
    return mean_image, count / image_count


def _find_nearest_rotation(matrix: FloatArray) -> FloatArray:
    left, _, right = np.linalg.svd(matrix)
    return left * [1, 1, np.linalg.det(left @ right)] @ right


def _multiply_vectors_in_place(field: FloatArray, matrix: FloatArray, grid: Grid) -> FloatArray:
    """Multiply each displacement of `field`, in voxels of `grid`, by a 3×3 `matrix` in RAS. Return `field`."""
    voxel_matrix = grid.get_index_map(grid, build_affine(matrix))[:3, :3]
    cpu.compute_positions(field, SamplingMap(np.zeros((3, 4)), voxel_matrix), 0, field)
    return field


def _compute_mean_transform(transforms: Iterable[AffineAndField], grid: Grid) -> tuple[FloatArray, AffineAndField]:
    """Return mean(R) as a 4×4 matrix, and mean(S). The polar decomposition splits each linear part."""
    rotations = []
    stretches = []
    centres = []
    field_sum = cpu.zeros((3, *grid.array_shape))
    for transform in transforms:
        matrix = transform.linear.matrix[:3, :3]
        rotation = _find_nearest_rotation(matrix)
        stretch = rotation.T @ matrix
        rotations.append(rotation)
        stretches.append(stretch)
        centres.append(transform.linear(grid.centre))
        if transform.field is not None:
            field_sum += _multiply_vectors_in_place(transform.field, stretch, grid)
    mean_rotation = _find_nearest_rotation(np.mean(rotations, 0))
    mean_stretch = np.mean(stretches, 0)
    mean_field = _multiply_vectors_in_place(field_sum, np.linalg.inv(mean_stretch) / len(rotations), grid)
    shape_affine = Affine(build_affine(mean_stretch, grid.centre - mean_stretch @ grid.centre))
    mean_rigid = build_affine(mean_rotation, np.mean(centres, 0) - mean_rotation @ grid.centre)
    return mean_rigid, AffineAndField(grid, mean_field, shape_affine)


def _build_enclosing_grid(mean_image: FloatArray, grid: Grid, mean_rigid: FloatArray, mean_affine: Affine) -> Grid:
    """Return a grid with the voxel size of `grid` that encloses the foreground after `mean_affine`.

    Its axes are those of RAS, except that 2-D images and thick slices keep their mean orientation.
    """
    if grid.ndim == 2:
        lattice = grid.apply_affine(compute_header_affine(grid, grid.apply_affine(mean_rigid)))
    elif grid.spacing.max() > _THICK_SLICE_RATIO * grid.finest_spacing:
        lattice = grid.apply_affine(mean_rigid)
    else:
        lattice = Grid(grid.shape, build_affine(np.diag(grid.reorient(np.eye(3)).spacing)))
    stride = max(round(grid.size ** (1 / grid.ndim) / _FOREGROUND_SAMPLES_PER_AXIS), 1)
    foreground_indices = np.argwhere(mean_image[0, ::stride, ::stride, ::stride].T > FOREGROUND_THRESHOLD) * stride
    positions = lattice.to_voxels(mean_affine(grid.to_world(foreground_indices)))
    margin = _MARGIN_FRACTION * np.ptp(positions, axis=0) + stride
    start = np.floor(positions.min(0) - margin)
    stop = np.ceil(positions.max(0) + margin) + 1
    is_flat_axis = ~grid.spatial_axis_mask if grid.ndim == 2 else np.zeros(3, bool)
    cropped = lattice.crop_to_bounds(np.where(is_flat_axis, 0, start), np.where(is_flat_axis, 1, stop))
    return Grid(cropped.shape, cropped.affine, grid.is_flat)
