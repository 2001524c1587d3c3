"""Connected components of a mask. `scipy.ndimage.label` finds them too, but takes 0.2 s to import."""

import numpy as np

from voxwarp.kernels.cpu.jit import kernel


def select_largest_component(mask: np.ndarray) -> np.ndarray:
    """Return the largest 6-connected component of a boolean (Z, Y, X) `mask`. An empty mask stays empty."""
    unvisited = np.pad(np.ascontiguousarray(mask), 1)  # With this border, no neighbour is out of bounds.
    _, height, width = unvisited.shape
    offsets = np.array([1, -1, width, -width, height * width, -height * width])
    visit_order = np.empty(np.count_nonzero(unvisited), np.int64)
    start, stop = _visit_components(0, unvisited.size, unvisited.ravel(), offsets, visit_order)
    component = np.zeros(unvisited.shape, bool)
    component.ravel()[visit_order[start:stop]] = True
    return component[1:-1, 1:-1, 1:-1]


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Return a boolean (Z, Y, X) `mask` with its holes filled. The largest background component is the outside."""
    return ~select_largest_component(~np.pad(mask, 1))[1:-1, 1:-1, 1:-1]


@kernel
def _visit_components(
    start: int, stop: int, unvisited: np.ndarray, offsets: np.ndarray, visit_order: np.ndarray
) -> tuple[int, int]:
    """Search each component breadth first, and return the range of `visit_order` that holds the largest."""
    largest_range = 0, 0
    visited_count = 0
    for seed in range(start, stop):
        if not unvisited[seed]:
            continue
        first = head = visited_count
        unvisited[seed] = False
        visit_order[first] = seed
        visited_count += 1
        while head < visited_count:
            for offset in offsets:
                neighbour = visit_order[head] + offset
                if unvisited[neighbour]:
                    unvisited[neighbour] = False
                    visit_order[visited_count] = neighbour
                    visited_count += 1
            head += 1
        if visited_count - first > largest_range[1] - largest_range[0]:
            largest_range = first, visited_count
    return largest_range
