"""The selection of a model's default refinement, and its comparison with the baselines."""

import pytest

from voxwarp.training.schema import ValidationMetrics
from voxwarp.training.selection import NETWORK_ONLY, is_better_on_most_pairs, select_refinement


def make_metrics(dice=None, loss=-0.5, sd_log_j=0.3):
    return ValidationMetrics(dice, 0.5, loss, 0, sd_log_j)


@pytest.mark.parametrize(
    ("network", "refined", "expected"),
    [
        (make_metrics(0.8), make_metrics(0.802), NETWORK_ONLY),
        (make_metrics(0.8), make_metrics(0.804), "refined"),
        (make_metrics(loss=-0.5), make_metrics(loss=-0.501), NETWORK_ONLY),
        (make_metrics(loss=-0.5), make_metrics(loss=-0.502), "refined"),
    ],
)
def test_refinement_is_selected_only_for_a_clear_gain(network, refined, expected):
    assert select_refinement({NETWORK_ONLY: network, "refined": refined}) == expected


@pytest.mark.parametrize(("network_sd_log_j", "expected"), [(0.3, NETWORK_ONLY), (1.2, "refined")])
def test_irregular_field_is_selected_only_if_all_are_irregular(network_sd_log_j, expected):
    metrics = {NETWORK_ONLY: make_metrics(0.8, sd_log_j=network_sd_log_j), "refined": make_metrics(0.9, sd_log_j=1.5)}
    assert select_refinement(metrics) == expected


@pytest.mark.parametrize(
    ("dice_values", "expected"), [([0.75, 0.75, 0.1], True), ([1, 0.65, 0.65], False), ([0.75, 0.65], False)]
)
def test_model_must_beat_every_baseline_on_most_pairs(dice_values, expected):
    baselines = [make_metrics(0.6), make_metrics(0.7)]
    assert is_better_on_most_pairs((make_metrics(dice), baselines) for dice in dice_values) == expected
