"""The pyramid levels of each preset. Lengths are in voxels of the level, so that they scale with the images."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from voxwarp.geometry.alignment import compute_mean_extent
from voxwarp.geometry.grid import Grid
from voxwarp.preprocessing.pyramid import ImagePyramid

Preset = Literal["fast", "default", "best"]


@dataclass(frozen=True, kw_only=True)
class LevelSchedule:
    """The parameters of the deformable stage on one level."""

    shrink_factor: float  # The level's spacing, relative to the working spacing
    iteration_count: int
    window_radius: int
    update_sigma: float
    field_sigma: float
    learning_rate: float = 1.5  # Voxels
    epsilon_scale: float = 1  # A larger value makes updates follow the gradient's magnitude, not only its direction.
    feature_scale: float = 1  # Multiplies the weight of the feature maps.
    feature_interval: int = 1  # The number of iterations that share one gradient of the feature maps


def _build_levels(iteration_counts: tuple[int, int, int], finest_shrink_factor: float = 1) -> tuple[LevelSchedule, ...]:
    coarse_count, middle_count, fine_count = iteration_counts
    return (
        LevelSchedule(
            shrink_factor=4, iteration_count=coarse_count, window_radius=3, update_sigma=1.2, field_sigma=1.1
        ),
        LevelSchedule(
            shrink_factor=2, iteration_count=middle_count, window_radius=3, update_sigma=1.0, field_sigma=1.1
        ),
        LevelSchedule(
            shrink_factor=finest_shrink_factor,
            iteration_count=fine_count,
            window_radius=4,
            update_sigma=0.8,
            field_sigma=0.87,
        ),
    )


_PRESET_LEVELS = {
    "fast": _build_levels((15, 6, 5), finest_shrink_factor=1.5),
    "default": _build_levels((30, 15, 8)),
    "best": _build_levels((60, 40, 30)),
}
_MAX_DEFORMABLE_VOXELS = {"fast": 12e6, "default": 12e6, "best": 40e6}  # A larger image gets a coarser spacing.
_MAX_AFFINE_VOXELS = {"fast": 0.15e6, "default": 1.2e6, "best": 8e6}
SMALL_IMAGE_VOXELS = 300_000  # Up to this size, every preset and pair can afford the finest level.
_LARGE_IMAGE_VOXELS = 1e6  # Above this size, a costly metric cannot.
_MIN_FINEST_VOXELS_ACROSS = 24
_MAX_COARSEST_VOXELS_ACROSS = 64


def count_voxels(bounds: Grid, spacing: float) -> float:
    """Return the size of `bounds` after downsampling to `spacing` mm."""
    sizes = zip(bounds.shape, bounds.extent / spacing, strict=True)
    return math.prod(min(native_size, max(size, 1)) for native_size, size in sizes)


def compute_working_spacing(fixed: ImagePyramid, moving: ImagePyramid, preset: Preset) -> float:
    """Return the finest useful spacing in mm: that of `fixed`, unless `moving` is much coarser or `fixed` too large."""
    spacing = fixed.grid.finest_spacing
    if moving.grid.finest_spacing > 2 * spacing:
        spacing = moving.grid.finest_spacing / 1.5
    while count_voxels(fixed.foreground_bounds, spacing) > _MAX_DEFORMABLE_VOXELS[preset]:
        spacing *= 1.2
    max_spacing = compute_mean_extent(fixed.foreground_bounds) / _MIN_FINEST_VOXELS_ACROSS
    return min(spacing, max(max_spacing, fixed.grid.finest_spacing))


def compute_affine_spacing(fixed: ImagePyramid, working_spacing: float, preset: Preset) -> float:
    """Return the spacing in mm of the finest level of the affine stage."""
    spacing = working_spacing
    while count_voxels(fixed.foreground_bounds, spacing) > _MAX_AFFINE_VOXELS[preset]:
        spacing *= 2
    return spacing


def build_schedule(
    bounds: Grid, working_spacing: float, preset: Preset, smoothness: float, min_shrink_factor: float = 1
) -> list[LevelSchedule]:
    """Return the levels for a foreground of `bounds`, from coarse to fine.

    `smoothness` multiplies the variance of the field's smoothing. `min_shrink_factor` is that of the metric.
    """
    voxel_count = count_voxels(bounds, working_spacing)
    levels = list(_PRESET_LEVELS["default" if preset == "fast" and voxel_count < SMALL_IMAGE_VOXELS else preset])
    if preset != "best" and voxel_count > _LARGE_IMAGE_VOXELS:
        levels[-1] = replace(levels[-1], shrink_factor=max(levels[-1].shrink_factor, min_shrink_factor))
    while compute_mean_extent(bounds) / (working_spacing * levels[0].shrink_factor) > _MAX_COARSEST_VOXELS_ACROSS:
        levels.insert(0, replace(levels[0], shrink_factor=2 * levels[0].shrink_factor))
    return [replace(level, field_sigma=level.field_sigma * math.sqrt(smoothness)) for level in levels]


def narrow_coarse_windows(schedule: Sequence[LevelSchedule]) -> list[LevelSchedule]:
    """Return `schedule` with the smallest window on all but its finest level.

    There, such a window would follow noise and structures that only one subject has.
    """
    *coarser, finest = schedule
    narrowed = [
        replace(level, window_radius=1, update_sigma=1.2, field_sigma=0.88 * level.field_sigma) for level in coarser
    ]
    return [*narrowed, finest]


def damp_finest_level(schedule: Sequence[LevelSchedule]) -> list[LevelSchedule]:
    """Return `schedule` with shorter steps on its finest level, whose oscillation would roughen a smooth field."""
    *coarser, finest = schedule
    return [*coarser, replace(finest, learning_rate=0.8)]


def build_combined_schedule(schedule: Sequence[LevelSchedule]) -> list[LevelSchedule]:
    """Return `schedule` with small windows on every level, for a metric that has other terms to guide it."""
    first, *finer = (replace(level, window_radius=1, update_sigma=1.2 * level.update_sigma) for level in schedule)
    return [replace(first, window_radius=2), *finer]


def scale_iterations(factor: float, schedule: Sequence[LevelSchedule]) -> list[LevelSchedule]:
    """Return `schedule` with `factor` times as many iterations on each level."""
    return [replace(level, iteration_count=math.ceil(factor * level.iteration_count)) for level in schedule]


def build_texture_schedule(schedule: Sequence[LevelSchedule]) -> list[LevelSchedule]:
    """Return `schedule` for a pair whose finest texture corresponds: smooth updates, and a more flexible field."""
    *coarser, middle, finest = narrow_coarse_windows(schedule)
    (middle,), (finest,) = scale_iterations(2, [middle]), scale_iterations(1.85, [finest])
    return [
        *coarser,
        replace(middle, update_sigma=1.5, field_sigma=0.65 * middle.field_sigma, epsilon_scale=2),
        replace(finest, window_radius=1, update_sigma=1.9, field_sigma=0.63 * finest.field_sigma, epsilon_scale=1.5),
    ]


def reuse_feature_gradients(schedule: Sequence[LevelSchedule]) -> list[LevelSchedule]:
    """Return `schedule` with fewer evaluations of the feature maps, which change slowly near a network's field.

    A finer level makes smaller updates, so more of its iterations share one evaluation.
    """
    *coarser, finest = schedule
    coarser = [replace(level, feature_interval=3 if level is coarser[-1] else 2) for level in coarser]
    return [*coarser, replace(finest, feature_interval=4)]


def build_fine_tuning_schedule(schedule: Sequence[LevelSchedule]) -> list[LevelSchedule]:
    """Return `schedule` with damped updates and less smoothing, which add detail to a nearly correct field."""
    *coarser, finest = (replace(level, field_sigma=0.47 * level.field_sigma, epsilon_scale=6) for level in schedule)
    finest = replace(
        finest,
        window_radius=finest.window_radius + 1,
        update_sigma=0.55 * finest.update_sigma,
        learning_rate=1.8,
        epsilon_scale=8.5,
        feature_scale=0.7,
    )
    return [*coarser, finest]


def shorten_finest_level(schedule: Sequence[LevelSchedule]) -> list[LevelSchedule]:
    """Return `schedule` with fewer iterations on its finest level, for a plan that optimises that level twice."""
    *coarser, finest = schedule
    return [*coarser, replace(finest, iteration_count=math.ceil(0.6 * finest.iteration_count))]


def select_finest_level(schedule: Sequence[LevelSchedule]) -> list[LevelSchedule]:
    """Return `schedule` without its coarser levels."""
    return [schedule[-1]]


def iterate_progress_fractions(schedule: Sequence[LevelSchedule], ndim: int) -> Iterator[float]:
    """Yield the fraction of the total work that is complete after each iteration."""
    costs = [1 / level.shrink_factor**ndim for level in schedule for _ in range(level.iteration_count)]
    total_cost = sum(costs)
    return (cost / total_cost for cost in itertools.accumulate(costs))
