"""The levels and spacings of the presets."""

import numpy as np
import pytest
from phantoms import make_grid

from voxwarp.kernels import cpu
from voxwarp.optimization import schedule
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel

BRAIN = make_grid((150, 170, 150), 1)
SLICE = make_grid((100, 120), 1)


def make_empty_pyramid(grid):
    return ImagePyramid(PyramidLevel(None, grid), grid, False, cpu, "image")


def list_shrink_factors(levels):
    return [level.shrink_factor for level in levels]


@pytest.mark.parametrize(("preset", "expected"), [("fast", [4, 2, 1.5]), ("default", [4, 2, 1]), ("best", [4, 2, 1])])
def test_preset_levels_of_a_brain(preset, expected):
    assert list_shrink_factors(schedule.build_schedule(BRAIN, 1, preset, 1)) == expected


def test_large_image_gets_coarser_levels():
    levels = schedule.build_schedule(make_grid((1000, 1000), 1), 1, "default", 1)
    assert list_shrink_factors(levels) == [16, 8, 4, 2, 1]


def test_fast_preset_equals_default_on_a_small_image():
    assert schedule.build_schedule(SLICE, 1, "fast", 1) == schedule.build_schedule(SLICE, 1, "default", 1)


@pytest.mark.parametrize(
    ("grid", "preset", "expected"), [(BRAIN, "default", 1.5), (BRAIN, "best", 1), (SLICE, "default", 1)]
)
def test_costly_metric_coarsens_only_large_images_below_the_best_preset(grid, preset, expected):
    assert schedule.build_schedule(grid, 1, preset, 1, min_shrink_factor=1.5)[-1].shrink_factor == expected


def test_smoothness_multiplies_the_variance_of_the_field_kernel_only():
    pairs = zip(*(schedule.build_schedule(BRAIN, 1, "default", smoothness) for smoothness in (1, 4)), strict=True)
    for default, smooth in pairs:
        assert (smooth.field_sigma, smooth.update_sigma) == (2 * default.field_sigma, default.update_sigma)


def test_fine_tuning_smooths_less_with_damped_updates():
    levels = schedule.build_schedule(BRAIN, 1, "default", 1)
    for default, tuned in zip(levels, schedule.build_fine_tuning_schedule(levels), strict=True):
        assert tuned.field_sigma < default.field_sigma
        assert tuned.epsilon_scale > default.epsilon_scale


def test_shortening_changes_only_the_finest_level():
    levels = schedule.build_schedule(BRAIN, 1, "default", 1)
    assert [level.iteration_count for level in schedule.shorten_finest_level(levels)] == [30, 15, 5]


def test_progress_is_proportional_to_the_voxels_processed():
    fractions = list(schedule.iterate_progress_fractions(schedule.build_schedule(BRAIN, 1, "default", 1), 3))
    increments = np.diff(fractions, prepend=0)
    assert len(fractions) == 30 + 15 + 8
    assert fractions[-1] == pytest.approx(1)
    assert increments[-1] == pytest.approx(64 * increments[0])


@pytest.mark.parametrize(("moving_spacing", "expected"), [(0.5, 1), (2, 1), (4.5, 3)])
def test_working_spacing_follows_only_a_much_coarser_moving_image(moving_spacing, expected):
    moving = make_empty_pyramid(make_grid((40, 40, 40), moving_spacing))
    assert schedule.compute_working_spacing(make_empty_pyramid(BRAIN), moving, "default") == pytest.approx(expected)


def test_working_spacing_limits_the_voxel_count():
    image = make_empty_pyramid(make_grid((512, 512, 400), 1))
    voxel_count = image.grid.size / schedule.compute_working_spacing(image, image, "default") ** 3
    assert 12e6 / 1.2**3 < voxel_count <= 12e6


@pytest.mark.parametrize(("preset", "expected"), [("fast", 4), ("default", 2), ("best", 1)])
def test_affine_spacing_of_a_brain(preset, expected):
    assert schedule.compute_affine_spacing(make_empty_pyramid(BRAIN), 1, preset) == expected
