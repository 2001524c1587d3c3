"""Classification of voxels from class probabilities on a coarser grid, without upsampling every class."""

import math

import numpy as np

from voxwarp.kernels.backend import FloatArray
from voxwarp.kernels.cpu.jit import kernel, map_rows

_CANDIDATE_COUNT = 4
_MIN_PROBABILITY = 0.01  # A lower probability counts as this one, and its class is not a candidate.


def select_candidates(probabilities: FloatArray) -> tuple[np.ndarray, FloatArray]:
    """Return the most probable classes of each voxel of (C, Z, Y, X) `probabilities`, and their scores.

    Both are (Z, Y, X, K), best first. A score is log(p / `_MIN_PROBABILITY`), and 0 marks an unused entry.
    """
    shape = (*probabilities.shape[1:], _CANDIDATE_COUNT)
    classes = np.zeros(shape, np.int32)
    scores = np.zeros(shape, np.float32)
    map_rows(_select_candidates, probabilities.shape, probabilities, _MIN_PROBABILITY, classes, scores)
    return classes, scores


def classify_voxels(
    candidates: tuple[np.ndarray, FloatArray], index_map: FloatArray, bins: np.ndarray, log_likelihoods: FloatArray
) -> np.ndarray:
    """Return the class with the highest sum of its trilinearly interpolated score and its log-likelihood.

    Args:
        candidates: The result of `select_candidates`.
        index_map: The 4×4 matrix from the indices of `bins` to those of `candidates`. Class 0 is assigned outside.
        bins: The (Z, Y, X) uint8 intensity bin of each voxel to classify.
        log_likelihoods: The (C, bin count) log-likelihood of each bin under each class.
    """
    result = np.zeros(bins.shape, np.int32)
    table = np.ascontiguousarray(log_likelihoods, np.float32)
    arguments = (*candidates, np.array(index_map, order="C"), np.ascontiguousarray(bins), table, result)

    def classify_rows(start: int, stop: int) -> None:  # Kernels cannot allocate, so each task gets its own buffers.
        _classify_voxels(start, stop, *arguments, np.zeros(len(table)), np.empty(8 * _CANDIDATE_COUNT, np.int32))

    map_rows(classify_rows, bins.shape)
    return result


@kernel
def _select_candidates(
    start: int, stop: int, probabilities: FloatArray, min_probability: float, classes: np.ndarray, scores: FloatArray
) -> None:
    class_count, _, height, width = probabilities.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        for class_index in range(class_count):
            for x in range(width):
                if not probabilities[class_index, z, y, x] > min_probability:
                    continue
                score = math.log(probabilities[class_index, z, y, x] / min_probability)
                rank = _CANDIDATE_COUNT
                while rank > 0 and score > scores[z, y, x, rank - 1]:
                    rank -= 1
                    if rank + 1 < _CANDIDATE_COUNT:
                        scores[z, y, x, rank + 1] = scores[z, y, x, rank]
                        classes[z, y, x, rank + 1] = classes[z, y, x, rank]
                if rank < _CANDIDATE_COUNT:
                    scores[z, y, x, rank] = score
                    classes[z, y, x, rank] = class_index


@kernel
def _classify_voxels(
    start: int,
    stop: int,
    classes: np.ndarray,
    scores: FloatArray,
    index_map: FloatArray,
    bins: np.ndarray,
    log_likelihoods: FloatArray,
    result: np.ndarray,
    totals: FloatArray,
    seen_classes: np.ndarray,
) -> None:
    depth, height, width, _ = classes.shape
    for row in range(start, stop):
        i, j = divmod(row, bins.shape[1])
        for k in range(bins.shape[2]):
            z = index_map[0, 0] * i + index_map[0, 1] * j + index_map[0, 2] * k + index_map[0, 3]
            y = index_map[1, 0] * i + index_map[1, 1] * j + index_map[1, 2] * k + index_map[1, 3]
            x = index_map[2, 0] * i + index_map[2, 1] * j + index_map[2, 2] * k + index_map[2, 3]
            if not (-0.5 <= z < depth - 0.5 and -0.5 <= y < height - 0.5 and -0.5 <= x < width - 0.5):
                continue
            nearest_z, nearest_y, nearest_x = int(z + 0.5), int(y + 0.5), int(x + 0.5)
            if scores[nearest_z, nearest_y, nearest_x, 1] == 0:  # Most voxels have one candidate.
                result[i, j, k] = classes[nearest_z, nearest_y, nearest_x, 0]
                continue
            z, y, x = max(z, 0.0), max(y, 0.0), max(x, 0.0)
            seen_count = 0
            for corner in range(8):
                corner_z = int(z) + (corner >> 2)
                corner_y = int(y) + (corner >> 1 & 1)
                corner_x = int(x) + (corner & 1)
                weight = (1 - abs(z - corner_z)) * (1 - abs(y - corner_y)) * (1 - abs(x - corner_x))
                index = min(corner_z, depth - 1), min(corner_y, height - 1), min(corner_x, width - 1)
                for rank in range(_CANDIDATE_COUNT):
                    score = weight * scores[index[0], index[1], index[2], rank]
                    if score <= 0:
                        break
                    class_index = classes[index[0], index[1], index[2], rank]
                    if totals[class_index] == 0:
                        seen_classes[seen_count] = class_index
                        seen_count += 1
                    totals[class_index] += score
            best_total = -np.inf
            for seen_index in range(seen_count):
                class_index = seen_classes[seen_index]
                total = totals[class_index] + log_likelihoods[class_index, bins[i, j, k]]
                totals[class_index] = 0
                if total > best_total:
                    best_total = total
                    result[i, j, k] = class_index
