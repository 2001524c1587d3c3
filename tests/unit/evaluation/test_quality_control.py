"""Each rule of the verdict, on both sides of its limits."""

import msgspec
import pytest

from voxwarp.evaluation.quality_control import QualityMetrics, classify_quality

GOOD_METRICS = QualityMetrics(
    overlap_fraction=1.0,
    interior_lncc=0.6,
    baseline_lncc=0.1,
    rotation_degrees=10.0,
    scales=(1.05, 1.0, 0.95),
    affine_gain=1.0,
    affine_scale=1.0,
    folded_percent=0.0,
    sd_log_j=0.3,
)


def classify_with(dice=None, unoriented_roles=(), **metrics):
    return classify_quality(msgspec.structs.replace(GOOD_METRICS, **metrics), dice, unoriented_roles)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"overlap_fraction": 0.5},
        {"interior_lncc": 0.151},
        {"interior_lncc": 0.1, "probe_score": 0.29, "probe_score_gain": 0.06},
        {"interior_lncc": 0.1, "probe_score": 0.29, "scales": (1.5, 1.0, 0.9), "affine_gain": 2.5},
        {"interior_lncc": 0.1, "probe_score": 0.35, "scales": (1.0, 1.0)},
        {"mirror_gain": 1.15},
        {"baseline_lncc": 0.0},
        {"rotation_degrees": 100},
        {"scales": (1.44, 1.2, 1.0)},
        {"scales": (0.7, 0.7)},
        {"affine_gain": 1.15, "affine_scale": 1.2},
        {"affine_gain": 2, "affine_scale": 1.04},
        {"folded_percent": 0.1},
        {"sd_log_j": 1.0},
        {"dice": (0.1, 0.3)},
        {"dice": (0.9, 0.885)},
    ],
    ids=str,
)
def test_values_within_the_limits_are_ok(changes):
    assert classify_with(**changes) == ("ok", [])


@pytest.mark.parametrize(
    ("changes", "expected_verdict", "expected_reason"),
    [
        ({"overlap_fraction": 0.49}, "check", "overlap by only 49%"),
        ({"overlap_fraction": 0.15}, "check", "overlap by only 15%"),
        ({"overlap_fraction": 0.14}, "failed", "overlap by only 14%"),
        ({"interior_lncc": 0.149}, "check", "weakly correlated after the linear stage (LNCC 1.49 times"),
        ({"interior_lncc": 0.116}, "check", "weakly correlated"),
        ({"interior_lncc": 0.114}, "failed", "uncorrelated"),
        ({"interior_lncc": 0.0, "baseline_lncc": 0.0}, "failed", "uncorrelated"),
        ({"interior_lncc": 0.1, "probe_score": 0.289}, "check", "weakly correlated"),
        ({"interior_lncc": 0.1, "probe_score": 0.22}, "check", "weakly correlated"),
        ({"interior_lncc": 0.1, "probe_score": 0.219}, "failed", "uncorrelated"),
        ({"interior_lncc": 0.1, "probe_score": 0.349, "scales": (1.0, 1.0)}, "check", "weakly correlated"),
        ({"interior_lncc": 0.1, "probe_score": 0.319, "scales": (1.0, 1.0)}, "failed", "uncorrelated"),
        ({"interior_lncc": 0.1, "probe_score": 0.3, "probe_score_gain": 0.061}, "check", "another affine transform"),
        ({"interior_lncc": 0.13, "probe_score": 0.179}, "failed", "uncorrelated"),
        ({"mirror_gain": 1.16}, "check", "left and right swapped"),
        ({"rotation_degrees": 101}, "check", "rotated by 101°"),
        ({"scales": (1.3, 1.0, 0.89)}, "check", "anisotropically, by 0.89 to 1.30"),
        ({"scales": (1.46, 1.4, 1.4)}, "check", "differ in size by a factor of 1.46"),
        ({"scales": (0.68, 0.68)}, "check", "differ in size by a factor of 1.47"),
        ({"affine_gain": 1.16, "affine_scale": 1.06}, "check", "scaled by +6%"),
        ({"affine_gain": 1.16, "affine_scale": 0.94}, "check", "scaled by -6%"),
        ({"affine_gain": 2.01}, "check", "another affine transform"),
        ({"folded_percent": 0.11}, "check", "in 0.11% of the voxels"),
        ({"sd_log_j": 1.01}, "check", "SD log J 1.01"),
        ({"unoriented_roles": ("moving",)}, "check", "moving image's header gives no orientation"),
        ({"dice": (0.1, 0.29)}, "check", "Dice of only 0.29"),
        ({"dice": (0.0, 0.05)}, "check", "Dice of only 0.05"),
        ({"dice": (0.0, 0.04)}, "failed", "Dice of only 0.04"),
        ({"dice": (0.9, 0.87)}, "check", "Dice fell from 0.90 to 0.87"),
    ],
    ids=str,
)
def test_value_beyond_a_limit_gives_its_verdict_and_one_reason(changes, expected_verdict, expected_reason):
    verdict, (reason,) = classify_with(**changes)
    assert verdict == expected_verdict
    assert expected_reason in reason


def test_failure_determines_the_verdict_and_is_listed_first():
    verdict, (first_reason, second_reason) = classify_with(overlap_fraction=0.4, dice=(0.0, 0.0))
    assert verdict == "failed"
    assert "Dice of only" in first_reason
    assert "overlap by only" in second_reason
