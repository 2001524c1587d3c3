"""Quality control: the rules that classify a registration as `ok`, `check` or `failed`."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec

from voxwarp.evaluation.volume_change import ExtremeRegion

Verdict = Literal["ok", "check", "failed"]

# A value beyond a MIN_ or MAX_ limit gives `check`, and one below a FAILED_ limit gives `failed`.
MIN_OVERLAP_FRACTION = 0.5
FAILED_OVERLAP_FRACTION = 0.15
MIN_LNCC_RATIO = 1.5  # Of `interior_lncc` to `baseline_lncc`
FAILED_LNCC_RATIO = 1.15
MIN_PROBE_SCORE = {2: 0.35, 3: 0.29}  # By the number of dimensions
FAILED_PROBE_SCORE = {2: 0.32, 3: 0.22}
NOISE_PROBE_SCORE = 0.18  # Below it, the LNCC ratio is one of two chance values, and cannot avert a failure.
MAX_PROBE_SCORE_GAIN = 0.06
MAX_MIRROR_GAIN = 1.15
MAX_ROTATION_DEGREES = 100
MAX_SCALE_RATIO = 1.45
MAX_AFFINE_GAIN = 2
MAX_RESCALED_AFFINE_GAIN = 1.15  # The limit if the affine fit also changes the scale by more than MAX_SCALE_CHANGE
MAX_SCALE_CHANGE = 0.05
MAX_FOLDED_PERCENT = 0.1
MAX_SD_LOG_JACOBIAN = 1.0
MIN_DICE = 0.3
FAILED_DICE = 0.05
MAX_DICE_DECREASE = 0.02  # Allows for nearest-neighbour resampling of label maps that already agree.

LNCC_EPSILON = 1e-3  # The lower bound of an LNCC that is a divisor

_BETTER_AFFINE_REASON = (
    "The images are much more similar under another affine transform. "
    "Run an affine stage, without an initial transform."
)


class QualityMetrics(msgspec.Struct, frozen=True, kw_only=True):
    """The label-free measurements that determine the verdict. Each `name` is a stored key, which must never change.

    Attributes:
        overlap_fraction: The fraction of one image's tissue that the other image covers, in the better direction.
        interior_lncc: The LNCC of the images' interiors under the linear part of the transform.
        baseline_lncc: The same with the images offset by a few voxels, which estimates the chance level.
        probe_score: The score of a coarse deformation on held-out detail, by the criterion of the competitions. It is
            measured only if the LNCC ratio is below `MIN_LNCC_RATIO`. Absent in 0.1.0, like the next two.
        probe_score_gain: The amount by which another alignment increases that score, if no affine was fitted.
        mirror_gain: The factor by which swapping left and right increases the interior LNCC.
        rotation_degrees: The rotation angle of the linear part. It is 0 for 2-D images, which may have any orientation.
        scales: The singular values of the linear part.
        affine_gain: The factor by which a further affine fit increases `interior_lncc`.
        affine_scale: The factor by which that fit changes lengths.
        folded_percent, sd_log_j: See `Regularity`.
        extreme_region: The largest region of extreme volume change, if there is a large one. Absent in 0.1.0.
    """

    overlap_fraction: float = msgspec.field(name="overlap")
    interior_lncc: float = msgspec.field(name="match")
    baseline_lncc: float = msgspec.field(name="chance")
    probe_score: float | None = msgspec.field(default=None, name="probe_score")
    probe_score_gain: float = msgspec.field(default=0.0, name="probe_score_gain")
    mirror_gain: float = msgspec.field(default=1.0, name="mirror_gain")
    rotation_degrees: float = msgspec.field(name="turn_degrees")
    scales: tuple[float, ...] = msgspec.field(name="scales")
    affine_gain: float = msgspec.field(name="affine_gain")
    affine_scale: float = msgspec.field(name="affine_scale")
    folded_percent: float = msgspec.field(name="folded_percent")
    sd_log_j: float = msgspec.field(name="sd_log_j")
    extreme_region: ExtremeRegion | None = msgspec.field(default=None, name="extreme_region")


class _Finding(NamedTuple):
    reason: str
    is_failure: bool = False


def classify_quality(
    metrics: QualityMetrics, dice: tuple[float, float] | None = None, unoriented_roles: tuple[str, ...] = ()
) -> tuple[Verdict, list[str]]:
    """Return the verdict and its reasons, with the reasons for a failure first.

    Args:
        metrics: The label-free measurements.
        dice: The mean Dice before and after registration, if label maps were given.
        unoriented_roles: "fixed", "moving" or both, for the images whose headers give no orientation.
    """
    # Anatomy that differs much between subjects matches only after a deformation, and its linear part says little.
    is_matched_by_probe = (metrics.probe_score or 0) >= MIN_PROBE_SCORE[len(metrics.scales)]
    checks = [_check_probe_gain] if is_matched_by_probe else [_check_similarity, _check_scales, _check_affine_gain]
    findings = [
        *_check_overlap(metrics),
        *_check_mirror_gain(metrics),
        *(finding for check in checks for finding in check(metrics)),
        *_check_rotation(metrics),
        *_check_volume_change(metrics.extreme_region),
        *_check_regularity(metrics),
        *_check_orientation(unoriented_roles),
        *(_check_dice(*dice) if dice else ()),
    ]
    if not findings:
        return "ok", []
    findings.sort(key=lambda finding: not finding.is_failure)
    return "failed" if findings[0].is_failure else "check", [finding.reason for finding in findings]


def _check_overlap(metrics: QualityMetrics) -> Iterator[_Finding]:
    if metrics.overlap_fraction < MIN_OVERLAP_FRACTION:
        yield _Finding(
            f"The images overlap by only {metrics.overlap_fraction:.0%}.",
            is_failure=metrics.overlap_fraction < FAILED_OVERLAP_FRACTION,
        )


def _check_similarity(metrics: QualityMetrics) -> Iterator[_Finding]:
    lncc_ratio = metrics.interior_lncc / max(metrics.baseline_lncc, LNCC_EPSILON)
    measurement = f"LNCC {lncc_ratio:.2f} times the chance level"
    is_noise = metrics.probe_score is not None and metrics.probe_score < NOISE_PROBE_SCORE
    has_failed_probe = (metrics.probe_score or 0) < FAILED_PROBE_SCORE[len(metrics.scales)]
    if is_noise or (lncc_ratio < FAILED_LNCC_RATIO and has_failed_probe):
        yield _Finding(
            f"The image interiors are uncorrelated after the linear stage ({measurement}). "
            "The images may show different anatomy.",
            is_failure=True,
        )
    elif lncc_ratio < MIN_LNCC_RATIO:
        yield _Finding(
            f"The image interiors are only weakly correlated after the linear stage ({measurement}). "
            "The alignment may be wrong, or the anatomy different."
        )


def _check_probe_gain(metrics: QualityMetrics) -> Iterator[_Finding]:
    if metrics.probe_score_gain > MAX_PROBE_SCORE_GAIN:
        yield _Finding(_BETTER_AFFINE_REASON)


def _check_mirror_gain(metrics: QualityMetrics) -> Iterator[_Finding]:
    if metrics.mirror_gain > MAX_MIRROR_GAIN:
        yield _Finding(
            f"The images are {metrics.mirror_gain:.1f} times as similar with left and right swapped. "
            "If they show one subject, one of them is mirrored: repair its header."
        )


def _check_rotation(metrics: QualityMetrics) -> Iterator[_Finding]:
    if metrics.rotation_degrees > MAX_ROTATION_DEGREES:
        yield _Finding(
            f"The moving image was rotated by {metrics.rotation_degrees:.0f}°. "
            "One header may have the wrong orientation."
        )


def _check_scales(metrics: QualityMetrics) -> Iterator[_Finding]:
    min_scale, max_scale = min(metrics.scales), max(metrics.scales)
    if max_scale / min_scale > MAX_SCALE_RATIO:
        yield _Finding(f"The moving image was scaled anisotropically, by {min_scale:.2f} to {max_scale:.2f}.")
    elif max_scale > MAX_SCALE_RATIO or min_scale < 1 / MAX_SCALE_RATIO:
        yield _Finding(
            f"The images differ in size by a factor of {max(max_scale, 1 / min_scale):.2f}. "
            "One header may have the wrong voxel spacing."
        )


def _check_affine_gain(metrics: QualityMetrics) -> Iterator[_Finding]:
    scale_change = metrics.affine_scale - 1
    if metrics.affine_gain > MAX_RESCALED_AFFINE_GAIN and abs(scale_change) > MAX_SCALE_CHANGE:
        yield _Finding(
            f"The images are much more similar when scaled by {scale_change:+.0%}. "
            "Check their voxel spacing, or run an affine stage."
        )
    elif metrics.affine_gain > MAX_AFFINE_GAIN:
        yield _Finding(_BETTER_AFFINE_REASON)


def _check_regularity(metrics: QualityMetrics) -> Iterator[_Finding]:
    if metrics.folded_percent > MAX_FOLDED_PERCENT:
        yield _Finding(
            f"The deformation folds (det J ≤ 0) in {metrics.folded_percent:.2g}% of the voxels, "
            "where it is not invertible."
        )
    if metrics.sd_log_j > MAX_SD_LOG_JACOBIAN:
        yield _Finding(f"The deformation is highly irregular (SD log J {metrics.sd_log_j:.2f}).")


def _check_volume_change(region: ExtremeRegion | None) -> Iterator[_Finding]:
    if region:
        size = f"{region.size:.{0 if region.size >= 10 else 2}f} mm{'²' if region.ndim == 2 else '³'}"
        centre = ", ".join(f"{coordinate:z.1f}" for coordinate in region.centre_mm)
        other_role, effect = ("moving", "invented") if region.role == "fixed" else ("fixed", "erased")
        yield _Finding(
            f"A region of {size} at RAS ({centre}) mm in the {region.role} image is {region.volume_ratio:.0f} times "
            f"smaller in the {other_role} image. The deformation may have {effect} a lesion. If there is one, "
            f"give an exclusion mask for it in the {region.role} image."
        )


def _check_orientation(unoriented_roles: tuple[str, ...]) -> Iterator[_Finding]:
    for role in unoriented_roles:
        yield _Finding(
            f"The {role} image's header gives no orientation, so left and right may be swapped. Repair the header."
        )


def _check_dice(before: float, after: float) -> Iterator[_Finding]:
    if after < MIN_DICE:
        yield _Finding(
            f"The labels overlap with a mean Dice of only {after:.2f}. The alignment is wrong, an image is "
            "mirrored, or the label maps use different label values.",
            is_failure=after < FAILED_DICE,
        )
    if after < before - MAX_DICE_DECREASE:
        yield _Finding(f"The labels overlap less than before registration: Dice fell from {before:.2f} to {after:.2f}.")
