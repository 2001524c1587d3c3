"""Rigid and affine optimisation, from a global search down to fine levels."""

import itertools
from typing import Literal, NamedTuple

import numpy as np

from voxwarp.geometry.alignment import compute_header_affine, compute_mean_extent
from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.transform import Affine
from voxwarp.kernels.backend import FloatArray
from voxwarp.optimization.bfgs import minimize_bfgs
from voxwarp.optimization.global_search import search_rigid_candidates
from voxwarp.preprocessing.pyramid import ImagePyramid
from voxwarp.similarity.lncc import LNCC
from voxwarp.similarity.metric import SimilarityMetric
from voxwarp.similarity.terms import SimilarityTerm

LinearTransformType = Literal["rigid", "affine"]

_MAX_COARSEST_VOXELS_ACROSS = {2: 48, 3: 26}  # Of the smaller foreground, by the number of dimensions
_SEARCH_CANDIDATE_COUNT = 6
_SURVIVING_CANDIDATE_COUNT = 3  # After the first level
_MIN_LOSS_RATIO = 0.7  # A candidate whose negative loss is below this fraction of the best one's is discarded.
_MIN_CANDIDATE_DISTANCE = 1.5  # Voxels
_MAX_CONDITION_NUMBER = 20  # A fit to noise may collapse one axis, until the matrix cannot be inverted.
WINDOW_RADIUS = 2  # Voxels
MULTIMODAL_WINDOW_RADIUS = 1  # So small a window holds one edge, which correlates in any two contrasts.
_COARSE_TOLERANCE = 0.03  # Voxels
_FINAL_TOLERANCE = 0.005


class _Candidate(NamedTuple):
    loss: float
    matrix: FloatArray


def optimize_affine(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    transform_type: LinearTransformType,
    metric: SimilarityMetric,
    finest_spacing: float,
    initial: Affine | None = None,
) -> Affine:
    """Return the rigid or affine transform of the pair, optimised on levels down to `finest_spacing` mm.

    Without `initial`, the candidates of a global search compete with the headers' alignment.
    """
    extent = min(compute_mean_extent(image.foreground_bounds) for image in (fixed, moving))
    spacings = [finest_spacing]
    while extent / spacings[0] > _MAX_COARSEST_VOXELS_ACROSS[fixed.grid.ndim]:
        spacings.insert(0, 2 * spacings[0])
    if initial:
        matrices = [initial.matrix]
    else:
        searched = search_rigid_candidates(fixed, moving, _SEARCH_CANDIDATE_COUNT, spacings)
        matrices = [compute_header_affine(fixed.grid, moving.grid), *searched]
    levels = _assign_metrics(spacings, metric)
    for index, (spacing, level_metric) in enumerate(levels):
        term = SimilarityTerm.from_pyramids(fixed, moving, level_metric, matrices[0], spacing, WINDOW_RADIUS * spacing)
        generators = _build_generators(fixed, transform_type if index else "rigid", spacing)
        tolerance = _FINAL_TOLERANCE if index == len(levels) - 1 else _COARSE_TOLERANCE
        candidates = _fit_candidates(term, matrices, generators, tolerance)
        distinct = _select_distinct_matrices(candidates, fixed.foreground_bounds, spacing)
        matrices = distinct[: 1 if index else _SURVIVING_CANDIDATE_COUNT]
    return Affine(matrices[0])


def refine_affine(
    fixed: ImagePyramid,
    moving: ImagePyramid,
    spacing: float,
    initial: Affine,
    transform_type: LinearTransformType = "affine",
    metric: SimilarityMetric = LNCC,
    window_radius: int = WINDOW_RADIUS,
) -> Affine:
    """Return the optimum of `metric` that is nearest to `initial`, on the level of `spacing` mm alone."""
    term = SimilarityTerm.from_pyramids(fixed, moving, metric, initial.matrix, spacing, window_radius * spacing)
    generators = _build_generators(fixed, transform_type, spacing)
    (candidate,) = _fit_candidates(term, [initial.matrix], generators, _FINAL_TOLERANCE)
    return Affine(candidate.matrix)


def _assign_metrics(spacings: list[float], metric: SimilarityMetric) -> list[tuple[float, SimilarityMetric]]:
    """Return the spacing and the metric of each level.

    The first two levels select among the candidates, always by LNCC: on coarse voxels it suits any two contrasts,
    and its sum, unlike that of the other metrics, is comparable between different overlaps.
    """
    selection_levels = [(spacing, LNCC) for spacing in (spacings * 2)[:2]]
    finer_spacings = spacings[2:] or ([] if metric is LNCC else spacings[-1:])
    return [*selection_levels, *((spacing, metric) for spacing in finer_spacings)]


def _select_distinct_matrices(candidates: list[_Candidate], bounds: Grid, spacing: float) -> list[FloatArray]:
    """Return the matrices in the order of their loss, without duplicates and without those far behind the best."""
    best, *others = sorted(candidates, key=lambda candidate: candidate.loss)
    corners = bounds.corners
    selected = [best.matrix]
    for loss, matrix in others:
        distance = min(np.abs(Affine(matrix)(corners) - Affine(other)(corners)).max() for other in selected)
        if loss < _MIN_LOSS_RATIO * best.loss and distance > _MIN_CANDIDATE_DISTANCE * spacing:
            selected.append(matrix)
    return selected


def _build_generators(fixed: ImagePyramid, transform_type: LinearTransformType, spacing: float) -> FloatArray:
    """Return a basis of infinitesimal transforms, (N, 4, 4). Each moves the foreground by about `spacing` mm."""
    bounds = fixed.foreground_bounds
    axis_mask = fixed.grid.spatial_axis_mask
    axes = np.linalg.qr(bounds.directions[:, axis_mask])[0].T
    if transform_type == "rigid":
        linear_parts = [(np.outer(a, b) - np.outer(b, a)) / np.sqrt(2) for a, b in itertools.combinations(axes, 2)]
    else:
        linear_parts = [np.outer(a, b) for a, b in itertools.product(axes, axes)]
    radius = 0.25 * np.sqrt(np.mean(bounds.extent[axis_mask] ** 2))
    centre = bounds.centre
    generators = [build_affine(np.zeros((3, 3)), axis) for axis in axes]
    generators += [build_affine(part / radius, -part @ centre / radius) for part in linear_parts]
    return np.array(generators) * spacing * [[1], [1], [1], [0]]


def _fit_candidates(
    term: SimilarityTerm, initial_matrices: list[FloatArray], generators: FloatArray, tolerance: float
) -> list[_Candidate]:
    """Return the local optimum nearest to each of `initial_matrices`.

    On a GPU, all evaluations of a level replay one graph, and each makes one device-to-host copy.
    """
    backend = term.backend
    evaluate = backend.capture_graph(term.compute_affine_gradient_and_loss)
    to_world = term.grid.array_affine
    voxel_generators = (np.linalg.inv(to_world) @ generators @ to_world)[:, :3].reshape(-1, 12)
    half_generators = generators.reshape(-1, 16) / 2
    identity = np.eye(4)

    def fit_candidate(initial_matrix: FloatArray) -> _Candidate:
        loss = 0.0

        def build_matrix(parameters: FloatArray) -> FloatArray:
            half = (parameters @ half_generators).reshape(4, 4)
            return initial_matrix @ np.linalg.solve(identity - half, identity + half)  # The Cayley map keeps rigidity.

        def compute_gradient(parameters: FloatArray) -> FloatArray:
            nonlocal loss
            values = backend.to_host(evaluate(term.get_sampling_map(build_matrix(parameters))))
            loss = float(values[-1])
            return voxel_generators @ values[:-1]

        parameters = minimize_bfgs(compute_gradient, len(generators), tolerance)
        if _is_degenerate(build_matrix(parameters)) and not _is_degenerate(initial_matrix):
            parameters = np.zeros_like(parameters)
            compute_gradient(parameters)
        return _Candidate(loss, build_matrix(parameters))

    return list(map(fit_candidate, initial_matrices))


def _is_degenerate(matrix: FloatArray) -> bool:
    return bool(np.linalg.cond(matrix[:3, :3]) > _MAX_CONDITION_NUMBER)
