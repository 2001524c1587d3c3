"""Registration gives a finite result for any grids and values. Only a constant image is rejected."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from phantoms import make_grid, make_head_phantom

import voxwarp

OPTIONS = [{}, {"aligned": True}, {"same_subject": True}, {"metric": "mind"}, {"metric": "mi"}, {"transform": "rigid"}]


def sample_image(rng, singleton_axis):
    """Return a tiny anisotropic image: a phantom, noise or a sparse mask, with missing voxels or in any data type."""
    shape = rng.choice([2, 3, 5, 17, 30], 3)
    if singleton_axis is not None:
        shape[singleton_axis] = 1
    spacing = rng.uniform(60, 140, 3) / shape * rng.choice([-1, 1], 3)
    grid = make_grid(tuple(shape), spacing, rng.normal(0, 20, 3))
    phantom = make_head_phantom(grid)[0].data
    candidates = [phantom, rng.random(shape), rng.random(shape) > 0.9, -phantom]
    data = 200 * candidates[rng.integers(len(candidates))]
    if rng.random() < 0.3:
        return voxwarp.make_image(np.where(rng.random(shape) < 0.3, np.nan, data), grid.affine)
    return voxwarp.make_image(np.abs(data).astype(rng.choice(["u1", ">i2", "f2", "i8", "f8"])), grid.affine)


def is_constant(image):
    return len(np.unique(image.data[np.isfinite(image.data)])) < 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*the output lacks")  # A grid of 2×2×2 voxels cannot hold every label.
@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6), singleton_axis=st.sampled_from([None, None, 0, 1, 2]), options=st.sampled_from(OPTIONS)
)
def test_degenerate_pair_gives_a_finite_result_unless_an_image_is_constant(seed, singleton_axis, options):
    rng = np.random.default_rng(seed)
    fixed = sample_image(rng, singleton_axis)
    moving = sample_image(rng, singleton_axis)
    if is_constant(fixed) or is_constant(moving):
        with pytest.raises(voxwarp.InputError, match="same value"):
            voxwarp.register(fixed, moving, **options)
        return
    result = voxwarp.register(fixed, moving, **options)
    with TemporaryDirectory() as directory:
        result.save(directory)
        assert "NaN" not in Path(directory, "summary.json").read_text()
        assert np.isfinite(voxwarp.apply(fixed, directory, inverse=True, force=True).data).all()
    assert np.isfinite(result.transform.on(fixed.grid).vectors).all()
