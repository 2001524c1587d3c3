"""Which pairs `model="auto"` gives to the brain model."""

import numpy as np
import pytest
from brains import IDENTITY, add_scalp, read_brain
from phantoms import compute_voxel_centres, make_affine, make_grid
from scipy import ndimage

import voxwarp
from voxwarp import Image
from voxwarp.geometry.resample import resample
from voxwarp.preprocessing.pyramid import preprocess_image
from voxwarp.registration.config import RegistrationConfig
from voxwarp.registration.model_selection import compute_tissue_diameters, iterate_automatic_models


def scale_image(image, scale):
    return Image(image.data, image.grid.apply_affine(make_affine(scale=scale)))


def crop_slices(image, start, stop):
    return resample(image, IDENTITY, image.grid.crop_to_bounds([0, 0, start], [*image.grid.shape[:2], stop]))


def list_candidates(fixed, moving, **options):
    models = iterate_automatic_models(*map(preprocess_image, (fixed, moving)), RegistrationConfig(**options), None)
    return [model.name for model in models]


def test_diameters_are_those_of_an_oblique_ellipsoid():
    grid = make_grid((70, 60, 50), [3, 3.5, 4], (20, 10, -30))
    is_inside = ((compute_voxel_centres(grid) / [70, 40, 55]) ** 2).sum(-1) < 1
    actual = compute_tissue_diameters(preprocess_image(Image(np.float32(is_inside), grid)))
    assert actual == pytest.approx([80, 110, 140], rel=0.06)


@pytest.mark.parametrize("convert", [lambda brain: brain, lambda brain: add_scalp(brain)[0]], ids=["brain", "head"])
def test_human_brain_is_a_candidate(convert):
    assert list_candidates(read_brain(), convert(read_brain())) == ["brain"]


OTHER_IMAGES = {
    "mouse": lambda brain: scale_image(brain, 0.1),
    "torso": lambda brain: scale_image(brain, 2),
    "slab": lambda brain: crop_slices(brain, 35, 55),
    "CT": lambda brain: Image(np.where(brain.data > 0.05, 40 * brain.data, -1000), brain.grid),
}


@pytest.mark.parametrize("name", OTHER_IMAGES)
@pytest.mark.parametrize("order", [1, -1])
def test_pair_with_another_image_has_no_candidate(name, order):
    assert list_candidates(*[read_brain(), OTHER_IMAGES[name](read_brain())][::order]) == []


@pytest.mark.parametrize("options", [{"model": None}, {"same_subject": True}], ids=str)
def test_options_that_exclude_a_network_give_no_candidate(options):
    assert list_candidates(read_brain(), read_brain(), **options) == []


def test_other_anatomy_of_a_brains_size_gives_the_result_without_a_model():
    grid = make_grid((36, 40, 34), 4)
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=grid.shape), 2).clip(0)
    images = Image(texture, grid), Image(np.roll(texture, 1, 0), grid)
    assert list_candidates(*images) == ["brain"]
    actual, expected = (voxwarp.register(*images, model=model) for model in ("auto", "none"))
    assert "model_used" not in actual.summary["found"]
    np.testing.assert_array_equal(actual.moved.data, expected.moved.data)
