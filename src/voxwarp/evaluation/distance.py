"""Distances between the surfaces of labelled structures."""

from dataclasses import dataclass

import numpy as np

from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import LabelMap
from voxwarp.runtime.threads import map_in_threads

# In voxels. Most nearest neighbours are this close, and a direct search finds them much faster than a k-d tree.
_SEARCH_RADIUS = 2
_RADIUS_TOLERANCE = 1.01
_LENGTH_DECIMALS = 9  # Offsets whose lengths in mm agree to this precision are searched together.
_TREE_LEAF_SIZE = 32
_PERCENTILE = 95


@dataclass(frozen=True)
class _Surface:
    """The labelled voxels that share a face with another label or with the background."""

    flat_labels: np.ndarray  # The flattened volume, padded by `_SEARCH_RADIUS`, with 0 away from the surfaces
    indices: np.ndarray  # Of the surface voxels in `flat_labels`, sorted by label

    @classmethod
    def from_label_map(cls, label_map: LabelMap) -> "_Surface":
        axis_mask = label_map.grid.spatial_axis_mask[::-1]
        padded = np.pad(label_map.array[0], [(_SEARCH_RADIUS * is_spatial,) * 2 for is_spatial in axis_mask])
        values = padded.ravel()
        is_boundary = np.zeros(padded.size, bool)
        for stride in _compute_strides(padded.shape)[axis_mask]:
            differs = values[stride:] != values[:-stride]
            is_boundary[stride:] |= differs
            is_boundary[:-stride] |= differs
        flat_labels = values * is_boundary
        indices = np.flatnonzero(flat_labels != 0)
        return cls(flat_labels, indices[np.argsort(flat_labels[indices], kind="stable")])

    def find_label_spans(self, labels: np.ndarray) -> list[slice]:
        """Return the slice of `indices` that belongs to each label."""
        sorted_labels = self.flat_labels[self.indices]
        starts = np.searchsorted(sorted_labels, labels, "left")
        stops = np.searchsorted(sorted_labels, labels, "right")
        return list(map(slice, starts, stops))

    def compute_short_distances(self, other: "_Surface", grid: Grid) -> np.ndarray:
        """Return each voxel's distance in mm to the same label in `other`, or NaN beyond the search radius."""
        axis_mask = grid.spatial_axis_mask
        offsets = np.argwhere(np.ones(np.where(axis_mask, 2 * _SEARCH_RADIUS + 1, 1))) - _SEARCH_RADIUS * axis_mask
        lengths = np.linalg.norm(offsets @ grid.affine[:3, :3].T, axis=1)
        # No voxel outside the search window is closer than this, even on a sheared grid.
        min_singular_value = np.linalg.svd(grid.affine[:3, :3][:, axis_mask])[1].min(initial=np.inf)
        min_outside_length = (_SEARCH_RADIUS + 1) * min_singular_value
        is_searched = lengths < min(min_outside_length, _RADIUS_TOLERANCE * _SEARCH_RADIUS * grid.spacing.max())
        lengths = lengths.round(_LENGTH_DECIMALS)
        flat_offsets = offsets[:, ::-1] @ _compute_strides(grid.array_shape)

        distances = np.full(len(self.indices), np.nan)
        pending = np.arange(len(self.indices))
        indices = self.indices
        labels = self.flat_labels[indices]
        for length in np.unique(lengths[is_searched]):
            is_matched = np.zeros(len(pending), bool)
            for flat_offset in flat_offsets[is_searched & (lengths == length)]:
                is_matched |= other.flat_labels.take(indices + flat_offset) == labels
            distances[pending[is_matched]] = length
            pending = pending[~is_matched]
            indices = indices[~is_matched]
            labels = labels[~is_matched]
        return distances


def _compute_strides(shape: tuple[int, ...]) -> np.ndarray:
    return np.array([shape[1] * shape[2], shape[2], 1])


def compute_hausdorff_95(first: LabelMap, second: LabelMap, labels: np.ndarray) -> list[float | None]:
    """Return the 95th-percentile Hausdorff distance of each label in mm, for two label maps on one grid.

    It is the larger of the two directed percentiles, and None for a label that either map lacks.
    """
    from scipy.spatial import KDTree

    padding = _SEARCH_RADIUS * first.grid.spatial_axis_mask
    grid = first.grid.crop_to_bounds(-padding, first.grid.shape + padding)
    surfaces = map_in_threads(_Surface.from_label_map, (first, second))
    short_distances = map_in_threads(
        lambda source: surfaces[source].compute_short_distances(surfaces[1 - source], grid), (0, 1)
    )

    def to_points_mm(indices: np.ndarray) -> np.ndarray:
        return np.column_stack(np.unravel_index(indices, grid.array_shape)) @ grid.array_affine[:3, :3].T

    def compute_directed_distance(source: int, target: int, spans: tuple[slice, ...]) -> float:
        distances = short_distances[source][spans[source]]
        is_distant = np.isnan(distances)
        tail_count = (100 - _PERCENTILE) / 100 * (len(distances) - 1)
        if np.count_nonzero(is_distant) < tail_count - 1:  # They all lie above the percentile, so any bound will do.
            distances[is_distant] = grid.extent.sum()
        elif is_distant.any():
            target_points = to_points_mm(surfaces[target].indices[spans[target]])
            tree = KDTree(target_points, _TREE_LEAF_SIZE, compact_nodes=False, balanced_tree=False)
            distances[is_distant] = tree.query(to_points_mm(surfaces[source].indices[spans[source]][is_distant]))[0]
        return float(np.percentile(distances, _PERCENTILE))

    def compute_symmetric_distance(spans: tuple[slice, ...]) -> float | None:
        if any(span.stop <= span.start for span in spans):
            return None
        return max(compute_directed_distance(0, 1, spans), compute_directed_distance(1, 0, spans))

    label_spans = zip(*(surface.find_label_spans(labels) for surface in surfaces), strict=True)
    return map_in_threads(compute_symmetric_distance, label_spans)
