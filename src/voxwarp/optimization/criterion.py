"""The criterion by which hypotheses compete: similarity on held-out detail, minus a prior on plausible transforms.

A hypothesis is fitted on one pyramid level, and scored on the next finer one. Detail that the fit has not seen can
match only where the correspondence is real.
"""

import msgspec
import numpy as np

from voxwarp.geometry.transform import Affine, AffineAndField
from voxwarp.kernels.backend import BoundaryMode, DeviceArray, LocalCCParameters, SamplingMap, build_gaussian_kernel
from voxwarp.optimization.affine_initialization import AffineAlignment
from voxwarp.preprocessing.pyramid import FOREGROUND_THRESHOLD, ImagePyramid, PyramidLevel
from voxwarp.similarity.lncc import VARIANCE_FLOOR
from voxwarp.similarity.mind import compute_unit_descriptor
from voxwarp.similarity.terms import compute_window_radii

MIN_COMPARABLE_SIZE_RATIO = 0.4

_MAX_VOXELS = 140_000  # Of a larger level, only the centre is scored.
_MIN_CROPPED_SIZE = 16  # Voxels
_CENTRE_SIGMA = 0.25  # Of the foreground's extent. A scan is centred on the anatomy of interest.
_FOREGROUND_SIGMA = 2  # Voxels
_MIN_DETERMINANT = 0.02
_CHANCE_SIMILARITY = 0.1
_ROUGHNESS_WEIGHT = 0.05
_DISTORTION_WEIGHT = 0.05


class HypothesisScore(msgspec.Struct, frozen=True, kw_only=True):
    """The record of one competing hypothesis. Each `name` is a stored key, which must never change.

    Attributes:
        competition: "alignment" or "deformation".
        similarity: The mean of LNCC and of the descriptors' correlation on the held-out level, from 0 to 1.
        score: `similarity` with the priors. The highest score of a competition is selected.
    """

    competition: str = msgspec.field(name="competition")
    name: str = msgspec.field(name="name")
    similarity: float = msgspec.field(name="similarity")
    score: float = msgspec.field(name="score")
    is_selected: bool = msgspec.field(default=False, name="selected")


class Competition:
    """Scores transforms that were fitted on voxels of `fit_spacing` mm, and keeps the leader."""

    def __init__(self, name: str, alignment: AffineAlignment, fit_spacing: float) -> None:
        self._name = name
        self._criterion = HeldOutCriterion(alignment, fit_spacing / 2)
        self._scores: list[HypothesisScore] = []
        self.transforms: dict[str, AffineAndField] = {}

    def add_candidate(self, name: str, transform: AffineAndField, prior: float = 0) -> None:
        """Score `transform`. `prior` is the fraction of its similarity that is added, and so decides near ties."""
        similarity = self._criterion.compute_similarity(transform)
        roughness, distortion = self._criterion.compute_roughness(transform), _compute_distortion(transform.linear)
        # The less the images have in common, the more of a rough field's gain is chance.
        roughness_weight = _ROUGHNESS_WEIGHT / max(similarity, _CHANCE_SIMILARITY)
        score = similarity * (1 + prior) - roughness_weight * roughness - _DISTORTION_WEIGHT * distortion
        self._scores.append(HypothesisScore(competition=self._name, name=name, similarity=similarity, score=score))
        self.transforms[name] = transform

    @property
    def leader(self) -> HypothesisScore:
        """The candidate with the highest score so far. Of equal ones, it is the first."""
        return max(self._scores, key=lambda candidate: candidate.score)

    def list_scores(self) -> tuple[HypothesisScore, ...]:
        """Return the records of all candidates, with the leader marked as selected."""
        return tuple(msgspec.structs.replace(score, is_selected=score is self.leader) for score in self._scores)


def compute_size_ratio(alignment: AffineAlignment, spacing: float) -> float:
    """Return the size of the moving foreground's bounds relative to the fixed ones', both without missing voxels."""

    def compute_valid_size(image: ImagePyramid) -> float:
        level = image.get_foreground_level(spacing, 0)
        valid_count = max(int((level.volume == level.volume).sum()), 1)
        return valid_count * float(level.grid.spacing[level.grid.spatial_axis_mask].prod())

    return compute_valid_size(alignment.moving) / compute_valid_size(alignment.fixed)


def _compute_distortion(linear: Affine) -> float:
    """Return the sum of the squared logarithms of the scales of `linear`."""
    return float((np.log(np.linalg.svd(linear.matrix[:3, :3], compute_uv=False)) ** 2).sum())


class HeldOutCriterion:
    """Similarity and roughness, as weighted means over the fixed foreground on voxels of `spacing` mm."""

    def __init__(self, alignment: AffineAlignment, spacing: float) -> None:
        fixed, moving = alignment.fixed, alignment.moving
        self._backend = backend = fixed.backend
        level = fixed.get_foreground_level(spacing)
        size_ratio = compute_size_ratio(alignment, spacing)
        if size_ratio < MIN_COMPARABLE_SIZE_RATIO:  # Only the part that a slab or a crop covers can be scored.
            start, stop = level.grid.find_bounds(alignment.linear.inverse(moving.foreground_bounds.corners), 1)
            size_ratio *= level.grid.size / int(np.prod(stop - start))
            level = level.resample(level.grid.crop_to_bounds(start, stop), backend)
        self._expected_overlap = min(size_ratio, 1)
        shape = np.array(level.grid.shape)
        fraction = min(_MAX_VOXELS / level.grid.size, 1) ** (1 / level.grid.ndim)
        margins = (shape - np.minimum(np.maximum(fraction * shape, _MIN_CROPPED_SIZE), shape)).astype(int) // 2
        self._fixed = level.resample(level.grid.crop_to_bounds(margins, shape - margins), backend)
        self._moving = moving.get_level(spacing)
        self._fixed_descriptor = compute_unit_descriptor(self._fixed, backend)
        self._window = LocalCCParameters(radii=compute_window_radii(level.grid, spacing), variance_floor=VARIANCE_FLOOR)
        self._weights = self._compute_weights(level.grid.array_shape)

    def compute_similarity(self, transform: AffineAndField) -> float:
        """Return the similarity from 0 to 1, for any two contrasts. Less overlap than the sizes allow lowers it."""
        backend, grid = self._backend, self._fixed.grid
        field = transform.resample_field(grid, backend)
        sampling_map = SamplingMap.from_matrix(grid.get_index_map(self._moving.grid, transform.linear.matrix))
        moved = backend.empty(self._fixed.volume.shape)
        backend.warp(self._moving.volume, field, sampling_map, BoundaryMode.MISSING, moved)
        lncc = -float(backend.local_cc(self._fixed.volume, moved, self._weights, self._window, None, scratch=field))
        products = compute_unit_descriptor(PyramidLevel(moved, grid), backend)
        products *= self._fixed_descriptor
        overlap = max(self._compute_mean(moved == moved), self._expected_overlap)
        return (lncc + self._compute_mean(products.sum(0))) / (2 * overlap)

    def compute_roughness(self, transform: AffineAndField) -> float:
        """Return the variance of log det J."""
        backend, grid = self._backend, self._fixed.grid
        determinants = backend.empty((2, *grid.array_shape))
        backend.compute_jacobian_determinants(transform.resample_field(grid, backend), determinants)
        log_determinants = backend.xp.log(determinants[0].clip(_MIN_DETERMINANT))
        return self._compute_mean(log_determinants**2) - self._compute_mean(log_determinants) ** 2

    def _compute_mean(self, values: DeviceArray) -> float:
        return float((values * self._weights).sum())

    def _compute_weights(self, uncropped_shape: tuple[int, ...]) -> DeviceArray:
        """Return weights that sum to 1: a Gaussian about the centre, within and near the foreground."""
        backend, grid = self._backend, self._fixed.grid
        smoothed = backend.empty(self._fixed.volume.shape)
        kernel = build_gaussian_kernel(grid.mm_to_voxels(_FOREGROUND_SIGMA * grid.finest_spacing))
        backend.convolve(backend.xp.nan_to_num(self._fixed.volume), kernel, BoundaryMode.EDGE, smoothed)
        z_weights, y_weights, x_weights = (
            backend.to_device(np.exp(-0.5 * ((indices - indices.mean()) / (_CENTRE_SIGMA * size)) ** 2))
            for indices, size in zip(np.indices(grid.array_shape, sparse=True), uncropped_shape, strict=True)
        )
        is_scored = (smoothed > FOREGROUND_THRESHOLD) & (self._fixed.volume == self._fixed.volume)
        weights = is_scored * (z_weights * y_weights * x_weights)
        return weights / max(float(weights.sum()), 1e-6)
