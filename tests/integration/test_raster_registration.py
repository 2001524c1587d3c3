"""Registration of colour raster images on a white background, which are rotated by 165 degrees."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from phantoms import make_affine, make_grid, make_head_phantom, make_smooth_deformation
from PIL import Image as Pillow

from voxwarp import Affine, load_result
from voxwarp.cli import run

SPACING_MM = 0.02


def render_stained_section(transform):
    stain = make_head_phantom(make_grid((220, 200), 0.7), transform)[0].data.clip(0, 1).T[..., None]
    return Pillow.fromarray((250 - stain * [90, 220, 120]).astype(np.uint8))


@pytest.fixture(scope="module", params=[".png", ".tif"])
def moving_path(request, tmp_path_factory):
    """The moving image. The fixed image, and the result directory of their registration, are beside it."""
    directory = tmp_path_factory.mktemp("raster")
    fixed = directory / f"fixed{request.param}"
    moving = directory / f"moving{request.param}"
    rigid = Affine(make_affine((0, 0, 165), (5, -4, 0)))
    deformation = make_smooth_deformation(2, flat=True)
    render_stained_section(lambda points: rigid(deformation(points))).save(fixed)
    render_stained_section(lambda points: points).save(moving)
    assert run(["register", *map(str, [fixed, moving, "-o", directory / "result", "--spacing", SPACING_MM])]) == 0
    return moving


def test_moved_image_has_the_colours_of_the_fixed_image(moving_path):
    moved = np.asarray(Pillow.open(moving_path.parent / "result/moved.png"), int)
    assert np.abs(moved - Pillow.open(moving_path.with_stem("fixed"))).mean() < 1.5


def test_result_has_the_given_spacing(moving_path):
    assert_allclose(load_result(moving_path.parent / "result").fixed_grid.spacing[:2], SPACING_MM)


def test_apply_reproduces_the_moved_image(run_cli, moving_path, tmp_path):
    result_directory = moving_path.parent / "result"
    run_cli("apply", moving_path, result_directory, "-o", tmp_path / "applied.png")
    assert_array_equal(Pillow.open(tmp_path / "applied.png"), Pillow.open(result_directory / "moved.png"))
