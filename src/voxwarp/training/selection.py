"""Model selection on the validation metrics: the default refinement, and whether the network beats the baselines."""

from collections.abc import Iterable

from voxwarp.evaluation.quality_control import MAX_SD_LOG_JACOBIAN
from voxwarp.models.refinement import RefinementConfig
from voxwarp.training.schema import ValidationMetrics

NETWORK_ONLY = "network only"

_MIN_GAIN = 0.003  # In Dice, or as a fraction of the loss. A smaller gain on so few pairs may be chance.
_REFINEMENTS = {
    "smooth residual refinement": RefinementConfig(regularize_residual_only=True, smoothness=6),
    "residual refinement": RefinementConfig(regularize_residual_only=True),
    "full refinement": RefinementConfig(),
    "feature refinement": RefinementConfig(regularize_residual_only=True, smoothness=3, feature_weight=4),
}
# The intensities of synthetic pairs are less informative than real ones, so these values were tuned on real brains.
_SYNTHETIC_REFINEMENTS = {"feature refinement": RefinementConfig(feature_weight=1.7, fine_tune=True)}


def list_refinements(synthesize: bool, has_segmentation_head: bool) -> dict[str, RefinementConfig]:
    """Return the candidates for a model's default refinement, by name."""
    if synthesize:
        return _SYNTHETIC_REFINEMENTS
    return {name: config for name, config in _REFINEMENTS.items() if has_segmentation_head or not config.feature_weight}


def is_better(candidate: ValidationMetrics, reference: ValidationMetrics) -> bool:
    """Return whether `candidate` exceeds `reference` by more than `_MIN_GAIN`."""
    scale = abs(reference.loss) if reference.dice is None else 1
    return candidate.selection_metric - reference.selection_metric > _MIN_GAIN * scale


def is_better_on_most_pairs(comparisons: Iterable[tuple[ValidationMetrics, list[ValidationMetrics]]]) -> bool:
    """Return whether, on most pairs, the candidate's metrics are better than those of all baselines.

    Unlike a mean, this is not decided by one pair on which a method fails.
    """
    wins = [all(is_better(metrics, baseline) for baseline in baselines) for metrics, baselines in comparisons]
    return 2 * sum(wins) > len(wins)


def select_refinement(metrics: dict[str, ValidationMetrics]) -> str:
    """Return the key of the best `metrics`. The network alone is faster, so a refinement must be clearly better."""
    # Dice rewards irregular fields, but quality control should not flag the default's results.
    names = [name for name in metrics if metrics[name].sd_log_j <= MAX_SD_LOG_JACOBIAN] or list(metrics)
    best_name = max(names, key=lambda name: metrics[name].selection_metric)
    if NETWORK_ONLY in names and not is_better(metrics[best_name], metrics[NETWORK_ONLY]):
        return NETWORK_ONLY
    return best_name
