"""Selecting the initial alignment: each candidate is deformed on one coarse level, and then scored.

An affine fit alone cannot judge between them. Where anatomy differs much, its optimum may match the body's outline and
displace the organs.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from voxwarp.geometry.alignment import compute_header_affine, compute_mean_extent
from voxwarp.geometry.fields import fit_affine_matrix
from voxwarp.geometry.grid import build_affine
from voxwarp.geometry.transform import Affine, AffineAndField
from voxwarp.optimization.affine_initialization import AffineAlignment
from voxwarp.optimization.criterion import MIN_COMPARABLE_SIZE_RATIO, Competition, HypothesisScore, compute_size_ratio
from voxwarp.optimization.deformable import DeformableObjective, bind_similarity_term, optimize_deformation
from voxwarp.optimization.discrete_search import search_displacements
from voxwarp.optimization.schedule import LevelSchedule
from voxwarp.preprocessing.pyramid import ImagePyramid
from voxwarp.similarity.combined import COMBINED_METRICS, LOCAL_COMBINED_METRIC

_MAX_VOXELS_ACROSS = {2: 56, 3: 32}  # Of the smaller foreground, by the number of dimensions
_PROBE_LEVELS = {
    2: LevelSchedule(shrink_factor=1, iteration_count=25, window_radius=2, update_sigma=1.4, field_sigma=1.2),
    3: LevelSchedule(shrink_factor=1, iteration_count=25, window_radius=3, update_sigma=1.4, field_sigma=0.85),
}
_PROBE_METRICS = {2: COMBINED_METRICS[2], 3: LOCAL_COMBINED_METRIC}
_CONVINCING_SIMILARITY = 0.55  # No other candidate is tried.
_FIRST_CANDIDATE_PRIOR = 0.025
_MIN_DISTINCT_DISTANCE = 0.05  # Of the foreground's extent. Closer linear transforms are the same hypothesis.


@dataclass(frozen=True)
class AlignmentSelection:
    """The outcome of the competition.

    Attributes:
        probe: The winner after its coarse deformation.
        keeps_linear: Whether the linear part of `probe` is that of the first candidate.
    """

    probe: AffineAndField
    keeps_linear: bool
    scores: tuple[HypothesisScore, ...]

    @property
    def similarity(self) -> float:
        """The winner's held-out similarity."""
        return next(score.similarity for score in self.scores if score.is_selected)


def select_alignment(alignment: AffineAlignment, working_spacing: float, is_given: bool) -> AlignmentSelection:
    """Return the best of `alignment` and its alternatives. If the caller gave it, they all keep its linear part."""
    fixed, moving = alignment.fixed, alignment.moving
    ndim = fixed.grid.ndim
    spacing = _compute_probe_spacing(fixed, moving, working_spacing)
    competition = Competition("alignment", alignment, spacing)

    def add_candidate(name: str, initial: AffineAndField, prior: float = 0) -> None:
        objective = DeformableObjective(bind_similarity_term(fixed, moving, _PROBE_METRICS[ndim], initial))
        competition.add_candidate(name, optimize_deformation(objective, initial, [_PROBE_LEVELS[ndim]], spacing), prior)

    first, first_name = AffineAndField(fixed.grid, None, alignment.linear), "given" if is_given else "global search"
    add_candidate(first_name, first, _FIRST_CANDIDATE_PRIOR)
    if competition.leader.similarity < _CONVINCING_SIMILARITY:
        # Two contrasts of one subject are never very similar, but a deformation does not improve them.
        competition.add_candidate(f"{first_name}, undeformed", first, _FIRST_CANDIDATE_PRIOR)
        if competition.leader.name == first_name:
            for name, initial in _iterate_alternatives(alignment, spacing, is_given, first_name):
                add_candidate(name, initial)
    winner = competition.transforms[competition.leader.name]
    if winner.linear is not alignment.linear:
        winner = _refactor_transform(winner, alignment)
    return AlignmentSelection(winner, winner.linear is alignment.linear, competition.list_scores())


def _compute_probe_spacing(fixed: ImagePyramid, moving: ImagePyramid, working_spacing: float) -> float:
    extent = min(compute_mean_extent(image.foreground_bounds) for image in (fixed, moving))
    spacing = 2 * working_spacing  # A finer level must remain for the score.
    while extent / spacing > _MAX_VOXELS_ACROSS[fixed.grid.ndim]:
        spacing *= 2
    return spacing


def _iterate_alternatives(
    alignment: AffineAlignment, spacing: float, is_given: bool, first_name: str
) -> Iterator[tuple[str, AffineAndField]]:
    fixed, moving = alignment.fixed, alignment.moving
    # The other candidates assume that both fields of view show the same region.
    is_comparable = MIN_COMPARABLE_SIZE_RATIO < compute_size_ratio(alignment, spacing) < 1 / MIN_COMPARABLE_SIZE_RATIO
    if is_given or not is_comparable:
        yield f"{first_name}, discrete search", search_displacements(fixed, moving, alignment.linear, spacing)
        return

    def match_centres(linear_part: np.ndarray) -> Affine:
        return Affine(build_affine(linear_part, moving.grid.centre - linear_part @ fixed.grid.centre))

    # An operator plans the field of view on the anatomy, as for the short axis of a heart.
    scales = np.where(fixed.grid.spatial_axis_mask, moving.grid.extent / fixed.grid.extent, 1)
    grid_to_grid = match_centres((moving.grid.directions * scales) @ np.linalg.inv(fixed.grid.directions))
    if np.linalg.det(grid_to_grid.matrix) > 0:
        yield "grid to grid", AffineAndField(fixed.grid, None, grid_to_grid)
    centred = match_centres(compute_header_affine(fixed.grid, moving.grid)[:3, :3])
    yield "headers, discrete search", search_displacements(fixed, moving, centred, spacing)


def _refactor_transform(transform: AffineAndField, alignment: AffineAlignment) -> AffineAndField:
    """Return the same mapping, with its own affine fit as the linear part, or that of `alignment` if it is close."""
    backend, bounds = alignment.fixed.backend, alignment.fixed.foreground_bounds
    residual = replace(transform, linear=Affine(np.eye(4))).on(transform.grid, backend)
    linear = Affine(transform.linear.matrix @ fit_affine_matrix(residual.vectors, residual.grid))
    corners = (bounds.corners + bounds.centre) / 2  # Halfway to the centre, where the tissue is
    distance = np.linalg.norm(linear(corners) - alignment.linear(corners), axis=1).mean()
    if distance < _MIN_DISTINCT_DISTANCE * compute_mean_extent(bounds):
        linear = alignment.linear
    return replace(transform.on(transform.grid, backend), linear=linear).to_affine_and_field(backend)
