"""Overlap of label maps. Time and memory do not grow with the labels' values or their number."""

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.base import Transform
from voxwarp.geometry.image import LabelMap
from voxwarp.geometry.labels import find_run_starts, list_label_values, to_label_map
from voxwarp.geometry.resample import resample
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend


def find_shared_labels(fixed: LabelMap, moving: LabelMap) -> np.ndarray:
    """Return the sorted non-zero labels that both maps contain. Raise `InputError` if there are none."""
    labels = np.intersect1d(list_label_values(fixed), list_label_values(moving))
    if not labels.any():
        raise InputError(
            f"{fixed.name} and {moving.name}: have no label in common. Give maps with the same label values."
        )
    return labels[labels != 0]


def find_unmatched_labels(fixed: LabelMap, moving: LabelMap) -> dict[str, list[int]]:
    """Return the labels that occur only in the "fixed" map and only in the "moving" map. They have no Dice score."""
    fixed_labels = set(list_label_values(fixed).tolist()) - {0}
    moving_labels = set(list_label_values(moving).tolist()) - {0}
    return {"fixed": sorted(fixed_labels - moving_labels), "moving": sorted(moving_labels - fixed_labels)}


def compute_dice(
    fixed: LabelMap, moving: LabelMap, transforms: list[Transform], backend: Backend = cpu
) -> list[dict[int, float]]:
    """Return, for each transform, the Dice score of each label that both maps contain.

    As in the literature, `moving` is resampled by nearest-neighbour interpolation.
    """
    labels = find_shared_labels(fixed, moving)
    moved_images = (resample(moving, transform, fixed.grid, "nearest", backend) for transform in transforms)
    return [compute_dice_on_grid(fixed, to_label_map(moved), labels) for moved in moved_images]


def compute_dice_on_grid(first: LabelMap, second: LabelMap, labels: np.ndarray) -> dict[int, float]:
    """Return the Dice score of each of the sorted `labels`, for two label maps on one grid."""
    first_values, second_values = first.array.ravel(), second.array.ravel()
    run_starts = find_run_starts(first_values, second_values)
    run_lengths = np.diff(run_starts, append=first_values.size)
    first_runs, second_runs = first_values[run_starts], second_values[run_starts]

    def count_voxels(run_values: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        indices = np.minimum(np.searchsorted(labels, run_values), len(labels) - 1)
        return np.bincount(indices, lengths * (labels[indices] == run_values), len(labels))

    intersections = count_voxels(first_runs, run_lengths * (first_runs == second_runs))
    scores = 2 * intersections / (count_voxels(first_runs, run_lengths) + count_voxels(second_runs, run_lengths))
    return dict(zip(map(int, labels), scores.tolist(), strict=True))
