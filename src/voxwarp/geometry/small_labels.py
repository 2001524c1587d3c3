"""Preservation of labels that majority-vote interpolation drops, such as landmarks stored as single voxels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxwarp.errors import warn
from voxwarp.geometry.base import Transform
from voxwarp.geometry.composite import invert
from voxwarp.geometry.image import Image
from voxwarp.geometry.labels import count_label_voxels, find_run_starts, list_label_values, to_label_map

_MAX_LISTED_LABELS = 10
_MAX_POINT_FRACTION = 0.02  # Of all voxels. More isolated voxels than this are noise, not landmarks.


def restore_small_labels(source: Image, moved: Image, transform: Transform) -> None:
    """Write into `moved`, which is `source` resampled through `transform`, the labels that the vote has dropped.

    A label that consists mostly of isolated voxels gets the output voxel nearest to each of them. Any other label
    that is absent from `moved` gets one voxel. No label loses its last voxel to another.
    """
    data = to_label_map(source).array[0]
    flat_indices, point_labels = _select_voxels_to_restore(data, list_label_values(moved))
    if not len(flat_indices):
        return
    points = source.grid.to_world(np.column_stack(np.unravel_index(flat_indices, data.shape)[::-1]))
    positions = moved.grid.to_voxels(invert(transform)(points))
    voxels = np.floor(positions + 0.5)
    is_inside = ((voxels >= 0) & (voxels < moved.grid.shape)).all(1)
    rounding_distances = np.linalg.norm(positions - voxels, axis=1)
    order = np.flatnonzero(is_inside)[np.argsort(rounding_distances[is_inside], kind="stable")]
    _write_labels(moved, voxels[order].astype(int), data.flat[flat_indices[order]].tolist(), point_labels)


def _select_voxels_to_restore(data: NDArray[Any], moved_labels: NDArray[Any]) -> tuple[NDArray[np.intp], set[int]]:
    """Return the flat indices of the voxels of `data` to restore, and the point labels.

    A point label consists mostly of isolated voxels. The voxels to restore are the midpoints of the runs of the point
    labels, and of the labels that `moved_labels` lacks.
    """
    flat_data = data.ravel()
    run_starts = find_run_starts(flat_data)
    is_foreground = flat_data[run_starts] != 0
    run_lengths = np.diff(run_starts, append=data.size)[is_foreground]
    run_starts = run_starts[is_foreground]
    labels, label_indices = np.unique(flat_data[run_starts], return_inverse=True)
    is_isolated = run_lengths == 1
    is_isolated[is_isolated] = _has_no_equal_neighbor(data, run_starts[is_isolated])
    is_point_label = np.bincount(label_indices, is_isolated) > np.bincount(label_indices, run_lengths) / 2
    is_point_label &= np.count_nonzero(is_isolated) <= _MAX_POINT_FRACTION * data.size
    is_selected = (is_point_label | ~np.isin(labels, moved_labels))[label_indices]
    return (run_starts + run_lengths // 2)[is_selected], set(labels[is_point_label].tolist())


def _write_labels(moved: Image, voxels: NDArray[np.intp], labels: list[int], point_labels: set[int]) -> None:
    """Write each label at its voxel if it is among `point_labels` or still absent, unless that erases another label."""
    voxel_counts = count_label_voxels(moved)
    output = moved.array[0].T
    for label, voxel in zip(labels, map(tuple, voxels), strict=True):
        previous_label = int(output[voxel])
        if (label in point_labels or not voxel_counts.get(label)) and voxel_counts.get(previous_label) != 1:
            output[voxel] = label
            voxel_counts[label] = voxel_counts.get(label, 0) + 1
            if previous_label:
                voxel_counts[previous_label] -= 1


def _has_no_equal_neighbor(data: NDArray[Any], flat_indices: NDArray[np.intp]) -> NDArray[np.bool_]:
    """Return, for voxels that differ from both neighbours in their row, whether they also do along Z and Y."""
    coordinates = np.unravel_index(flat_indices, data.shape)
    is_isolated = np.ones(len(flat_indices), bool)
    for axis, step in [(0, -1), (0, 1), (1, -1), (1, 1)]:
        neighbors = list(coordinates)
        neighbors[axis] = np.clip(coordinates[axis] + step, 0, data.shape[axis] - 1)
        is_isolated &= (neighbors[axis] == coordinates[axis]) | (data[tuple(neighbors)] != data[coordinates])
    return is_isolated


def warn_about_lost_labels(source: Image, moved: Image) -> None:
    """Issue an `InputWarning` that names the labels of `source` that `moved` lacks, if there are any."""
    source_labels = list_label_values(to_label_map(source))
    moved_labels = list_label_values(to_label_map(moved))
    lost_labels = np.setdiff1d(source_labels[source_labels != 0], moved_labels)
    if lost_count := len(lost_labels):
        listing = ", ".join(map(str, lost_labels[:_MAX_LISTED_LABELS])) + ", ..." * (lost_count > _MAX_LISTED_LABELS)
        warn(
            f"{source.name}: the output lacks {lost_count} of its labels ({listing}), "
            "which lie outside the output grid or are smaller than its voxels."
        )
