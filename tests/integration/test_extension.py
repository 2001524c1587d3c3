"""A similarity metric and a regulariser that are defined outside the package."""

import numpy as np
import pytest
from phantoms import compute_mean_error_mm, make_grid, make_head_phantom, make_smooth_deformation
from scipy import ndimage

import voxwarp
from voxwarp import Image, Regularizer, SimilarityMetric
from voxwarp.preprocessing.pyramid import PyramidLevel

GRID = make_grid((60, 70), 2)
DEFORMATION = make_smooth_deformation(4, flat=True)
FIXED = make_head_phantom(GRID, DEFORMATION)[0]
MOVING = make_head_phantom(GRID)[0]


class CharbonnierLoss(SimilarityMetric):
    """A smooth absolute difference."""

    name = "charbonnier"
    typical_gradient = 0.02

    def compute_loss_and_gradient(self, fixed, moved, gradient, context):
        difference = np.nan_to_num(moved - fixed)
        magnitude = np.sqrt(difference**2 + 0.03**2)
        gradient[:] = difference / magnitude
        return magnitude.sum()


class GradientMagnitudeLoss(CharbonnierLoss):
    """The same loss on edge maps, which do not change when a contrast is inverted."""

    name = "gradient_magnitude"

    def prepare_level(self, fixed, moving, context):
        return tuple(
            PyramidLevel(4 * ndimage.gaussian_gradient_magnitude(level.volume, 1), level.grid)
            for level in (fixed, moving)
        )


class BoxRegularizer(Regularizer):
    """Moving averages in place of Gaussians."""

    name = "box"

    def smooth_update(self, gradient, out, context):
        ndimage.uniform_filter(gradient, (1, *self._get_sizes(context.update_sigmas)), out, "nearest")

    def smooth_field(self, field, out, context):
        ndimage.uniform_filter(field, (1, *self._get_sizes(context.field_sigmas)), out, "nearest")

    def _get_sizes(self, sigmas):
        return 2 * np.rint(sigmas).astype(int) + 1


class TranslationRegularizer(BoxRegularizer):
    """Replaces the field by its mean."""

    name = "translation"

    def smooth_field(self, field, out, context):
        out[:] = field.mean((1, 2, 3), keepdims=True)


def compute_relative_error(result):
    """Return the error of `result` as a fraction of the error without registration."""
    unregistered = compute_mean_error_mm(lambda points: points, DEFORMATION, FIXED)
    return compute_mean_error_mm(result.transform, DEFORMATION, FIXED) / unregistered


def test_custom_metric_registers_a_pair():
    result = voxwarp.register(FIXED, MOVING, metric=CharbonnierLoss())
    assert compute_relative_error(result) < 0.3
    assert result.summary["found"]["metric_used"] == "charbonnier"


def test_custom_metric_compares_its_prepared_levels():
    inverted = Image(np.where(MOVING.data > 0, 1.2 - MOVING.data, 0), GRID)
    edge_error, intensity_error = (
        compute_relative_error(voxwarp.register(FIXED, inverted, aligned=True, metric=metric))
        for metric in (GradientMagnitudeLoss(), CharbonnierLoss())
    )
    assert edge_error < 0.6 < intensity_error


def test_custom_regularizer_registers_a_pair():
    assert compute_relative_error(voxwarp.register(FIXED, MOVING, regularizer=BoxRegularizer())) < 0.3


@pytest.mark.parametrize("same_subject", [False, True])
def test_custom_regularizer_constrains_the_field(same_subject):
    options = {"regularizer": TranslationRegularizer(), "same_subject": same_subject}
    assert voxwarp.register(FIXED, MOVING, aligned=True, **options).summary["sd_log_j"] < 0.01


def test_result_with_custom_components_is_stored_by_their_names(tmp_path):
    voxwarp.register(FIXED, MOVING, metric=CharbonnierLoss(), regularizer=BoxRegularizer()).save(tmp_path / "result")
    settings = voxwarp.load_result(tmp_path / "result").summary["settings"]
    assert (settings["metric"], settings["regularizer"]) == ("charbonnier", "box")


def test_prepared_level_of_the_wrong_shape_is_rejected():
    class CroppingLoss(CharbonnierLoss):
        def prepare_level(self, fixed, moving, context):
            return PyramidLevel(fixed.volume[..., 1:], fixed.grid), moving

    with pytest.raises(ValueError, match="prepare_level returned shapes"):
        voxwarp.register(FIXED, MOVING, metric=CroppingLoss())
