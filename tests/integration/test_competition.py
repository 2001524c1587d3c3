"""Hypotheses compete: the right one wins, and the summary records them all."""

import itertools

import numpy as np
import pytest
from phantoms import compute_mean_error_mm, make_affine, make_grid, make_head_phantom, make_smooth_deformation
from scipy import ndimage

from voxwarp import Affine, Grid, Image, register

GRID = make_grid()
IDENTITY = Affine(np.eye(4))
MOTION = Affine(make_affine((6, -4, 5), (4, -6, 5)))


@pytest.fixture(scope="module")
def head():
    return make_head_phantom(GRID)[0]


def list_hypotheses(result, competition):
    return [item for item in result.summary["found"]["hypotheses"] if item["competition"] == competition]


def get_winner(result, competition):
    (winner,) = (item for item in list_hypotheses(result, competition) if item["selected"])
    return winner


def test_easy_pair_tries_one_alignment_and_records_its_deformations(head):
    result = register(make_head_phantom(GRID, make_smooth_deformation())[0], head)
    assert [item["name"] for item in list_hypotheses(result, "alignment")] == ["global search"]
    scores = [item["score"] for item in list_hypotheses(result, "deformation")]
    assert len(set(scores)) > 1
    assert get_winner(result, "deformation")["score"] == max(scores)


@pytest.mark.parametrize("blur_sigma", [0, 1.5], ids=["sharp", "blurred like PET"])
def test_another_modality_of_one_subject_is_not_bent(head, blur_sigma):
    uptake = np.interp(head.data, [0, 0.1, 0.45, 0.7, 1.3], [0, 0.6, 1, 0.3, 0.1])
    noise = np.random.default_rng(0).normal(0, 0.03, GRID.shape)
    moving = Image(abs(ndimage.gaussian_filter(uptake, blur_sigma) + noise), GRID.apply_affine(MOTION.matrix))
    result = register(head, moving)
    assert get_winner(result, "deformation")["name"] == "rigid"
    assert compute_mean_error_mm(result.transform, MOTION, head) < 0.5


def test_discrete_search_recovers_motion_beyond_the_reach_of_a_gradient():
    grid = make_grid((128, 128), 1)
    texture = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(168, 128)), 3)
    texture += 1 - texture.min()
    result = register(Image(texture[20:148], grid), Image(texture[2:130], grid), aligned=True)
    assert get_winner(result, "alignment")["name"] == "given, discrete search"
    assert np.median(np.linalg.norm(result.transform.displacement[:110] - [18, 0, 0], axis=-1)) < 0.3


def test_smoothness_scales_the_winner_without_changing_it(head):
    fixed = make_head_phantom(GRID, make_smooth_deformation())[0]
    results = [register(fixed, head, aligned=True, smoothness=smoothness) for smoothness in (1, 8)]
    assert results[0].summary["found"]["hypotheses"] == results[1].summary["found"]["hypotheses"]
    assert results[1].summary["sd_log_j"] < 0.7 * results[0].summary["sd_log_j"]


@pytest.mark.parametrize(
    ("order", "signs"), list(zip(itertools.permutations(range(3)), itertools.product((-1, 1), repeat=3), strict=False))
)
def test_image_registers_to_itself_in_another_axis_order(order, signs):
    grid = make_grid((41, 50, 36), [3, 2.6, 3.2], (5, 8, -6))
    image = make_head_phantom(grid)[0]
    permutation = np.eye(3)[:, order] * signs
    shape = np.array(grid.shape)[list(order)]
    index_map = make_affine(shift=-permutation @ ((shape - 1) * (np.array(signs) < 0)), scale=1)
    index_map[:3, :3] = permutation
    data = image.data.transpose(order)[tuple(slice(None, None, sign) for sign in signs)]
    result = register(image, Image(data, Grid(tuple(shape), grid.affine @ index_map)))
    assert compute_mean_error_mm(result.transform, IDENTITY, image) < 0.05


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_mirrored_rescan_is_flagged(head, is_mirrored):
    symmetric = (head.data + head.data[::-1]) / 2
    fixed = Image(0.6 * symmetric + 0.4 * head.data, GRID)
    moving = Image(fixed.data[::-1] if is_mirrored else fixed.data, GRID.apply_affine(MOTION.matrix))
    reasons = register(fixed, moving, transform="rigid").summary["reasons"]
    assert any("left and right swapped" in reason for reason in reasons) == is_mirrored
