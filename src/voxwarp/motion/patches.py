"""The metric of linear motion correction: an intensity model in each of many small patches of the reference.

In a patch, moved ≈ offset + gain · (reference + J · δ), where J is the derivative of the reference with respect to the
parameters δ of a small transform. Each patch has its own offset and its own gain of either sign, which absorb drift,
bias fields and most changes of contrast. This is the enhanced correlation coefficient (Evangelidis and Psarakis, 2008)
per patch. J belongs to the reference, as in the inverse compositional algorithm, so it is computed once.

Sums over many patches use `einsum`, because the rounding of a large BLAS product depends on the thread count.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from voxwarp.geometry.grid import Grid, build_affine
from voxwarp.geometry.image import Image
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import BoundaryMode, FloatArray, SamplingMap, build_gaussian_kernel
from voxwarp.kernels.cpu.spline import CubicSpline
from voxwarp.preprocessing.pyramid import ImagePyramid

LinearMotion = Literal["rigid", "affine"]

_IDENTITY = np.eye(4)
_POINT_COUNT = 64  # Of a patch: 4×4×4, or 8×8 in a slice
_CANDIDATES_PER_PATCH = 2  # Some lie on the border or have no contrast.
_MIN_RELATIVE_VARIANCE = 1e-9  # Of a patch's squared mean. Below it, only rounding errors vary.
_MIN_RESIDUAL_FRACTION = 1e-5  # Of a patch's variance: the precision of float32 sums
_MIN_OVERLAP = 0.1  # Of the patches' weight
_BORDER_VOXELS = 1
_RESIDUAL_FLOOR = 0.02  # Relative to the median over the patches
_DAMPING = 1e-6  # Relative to the trace. A parameter that the patches do not determine keeps its value.
_DIFFERENCE_STEP = 0.25  # Relative to the spacing of the level


@dataclass(frozen=True, kw_only=True)
class PatchConfig:
    """The parameters of the metric on one level."""

    patch_count: int
    # These two are relative to the spacing of the level.
    point_spacing: float = 1
    smoothing_sigma: float = 0.5  # Aliased frequencies do not move with the anatomy. The B-spline smooths further.
    # Add the square and the Laplacian of the reference to the intensity model. They fit a patch with three tissues and
    # a change of partial volume, which a change of contrast would otherwise turn into an apparent shift.
    is_nonlinear: bool = False


@dataclass(frozen=True)
class SmoothedVolume:
    """A volume at the resolution `spacing_mm`, as a smooth function of position. It is NaN where it has no value."""

    spline: CubicSpline
    grid: Grid
    spacing_mm: float

    @classmethod
    def from_pyramid(cls, pyramid: ImagePyramid, spacing_mm: float, config: PatchConfig) -> "SmoothedVolume":
        """Return the level of `pyramid` at `spacing_mm`. Its smoothed voxels are the coefficients of the spline."""
        level = pyramid.get_level(spacing_mm)
        smoothed = cpu.empty(level.volume.shape)
        kernel = build_gaussian_kernel(level.grid.mm_to_voxels(config.smoothing_sigma * spacing_mm))
        cpu.convolve(level.volume, kernel, BoundaryMode.EDGE, smoothed)
        return cls(CubicSpline(smoothed), level.grid, spacing_mm)

    def sample_patches(self, layout: "PatchLayout", matrix: FloatArray = _IDENTITY) -> FloatArray:
        """Return the (patches, points) values at the points of `layout` after `matrix`."""
        to_indices = np.linalg.solve(self.grid.array_affine, matrix)[:3]
        values = cpu.empty((1, *layout.points.shape[1:]))
        self.spline.sample(layout.points, SamplingMap(to_indices * [0, 0, 0, 1], to_indices[:, :3]), np.nan, values)
        return values[0, 0]


@dataclass(frozen=True)
class PatchLayout:
    """The positions of patches, in RAS mm."""

    centres: FloatArray  # (3, patches)
    offsets: FloatArray  # (3, points), from the centre
    points: FloatArray  # (3, 1, patches, points) in float32, which the kernels take as a field

    @classmethod
    def from_centres(cls, centres: FloatArray, offsets: FloatArray) -> "PatchLayout":
        """Return the layout with `offsets` around each of `centres`."""
        return cls(centres, offsets, cpu.to_device(centres)[:, None, :, None] + cpu.to_device(offsets)[:, None, None])

    def compute_border_weights(self, grid: Grid, matrix: FloatArray = _IDENTITY) -> FloatArray:
        """Return for each patch a weight that falls to 0 at the border of `grid`, where smoothing is biased.

        Without the taper, the cost would jump whenever a patch leaves the field of view.
        """
        axis_mask = grid.spatial_axis_mask
        to_voxels = np.linalg.solve(grid.affine, matrix)[:3][axis_mask]
        half_sizes = np.array(grid.shape)[axis_mask, None] / 2
        radii = (to_voxels[:, :3] @ self.offsets).max(1, keepdims=True)
        distances = np.abs(to_voxels[:, :3] @ self.centres + (to_voxels[:, 3:] + 0.5 - half_sizes))
        margins = (half_sizes - radii - distances) / np.minimum(_BORDER_VOXELS, half_sizes / 2)
        return margins.min(0).clip(0, 1) ** 2


@dataclass(frozen=True)
class GaussNewtonStep:
    """One iteration of the fit."""

    matrix: FloatArray  # The transform after the step
    length_mm: float  # About the RMS displacement of the patches by the step
    explained_fraction: float  # The mean over the patches of the variance that the model explains, before the step


@dataclass(frozen=True)
class ReferencePatches:
    """The patches of the reference on one level, with everything that does not depend on the moving volume."""

    layout: PatchLayout
    weights: FloatArray  # (patches,)
    basis: FloatArray  # (patches, terms + parameters, points): orthonormal intensity terms, and J orthogonal to them
    hessians: FloatArray  # (patches, parameters, parameters): JᵀJ
    generators: FloatArray  # (parameters, 4, 4): the derivatives of the transform's matrix

    @classmethod
    def from_reference(
        cls, reference: SmoothedVolume, mask: Image, motion: LinearMotion, config: PatchConfig
    ) -> "ReferencePatches | None":
        """Select patches whose centres are spread evenly over `mask`. Return None if none has contrast."""
        candidates = _place_candidates(reference, mask, config)
        weights = candidates.compute_border_weights(reference.grid)
        values = reference.sample_patches(candidates)
        is_usable = (weights > 0) & (values.var(1) > _MIN_RELATIVE_VARIANCE * values[:, 0] ** 2)
        selection = _select_evenly(np.flatnonzero(is_usable), config.patch_count)
        if not len(selection):
            return None
        layout = PatchLayout.from_centres(candidates.centres[:, selection], candidates.offsets)
        axes = np.linalg.qr(reference.grid.directions[:, reference.grid.spatial_axis_mask]).Q.T
        generators = _build_generators(axes, layout, motion)
        basis = _compute_basis(reference, layout, values[selection], axes, generators, config.is_nonlinear)
        jacobians = basis[:, -len(generators) :]
        hessians = (jacobians @ jacobians.mT).astype(np.float64)
        return cls(layout, weights[selection], basis, hessians, generators)

    def compute_step(self, volume: SmoothedVolume, matrix: FloatArray) -> GaussNewtonStep | None:
        """Return the step from `matrix`, or None if too few patches have contrast in `volume`.

        A patch is weighted by the inverse of its residual variance, so that spikes and signal loss have no influence.
        """
        parameter_count = len(self.generators)
        values = _subtract_means(volume.sample_patches(self.layout, matrix))
        variances = np.vecdot(values, values)
        weights = self.weights * self.layout.compute_border_weights(volume.grid, matrix)
        valid = np.flatnonzero(np.isfinite(variances) & (variances > 0) & (weights > 0))
        weights = weights[valid]
        if (total_weight := weights.sum()) < _MIN_OVERLAP * self.weights.sum():
            return None
        projections = np.matvec(self.basis, values)[valid].astype(np.float64)
        coefficients = projections[:, :-parameter_count]
        explained_fractions = np.vecdot(coefficients, coefficients) / variances[valid]
        residuals = variances[valid] * np.maximum(1 - explained_fractions, _MIN_RESIDUAL_FRACTION)
        gains = coefficients[:, 0]
        scaled_gains = weights * gains / (residuals + _RESIDUAL_FLOOR * np.sort(residuals)[len(valid) // 2])
        hessian = np.einsum("p,pij->ij", scaled_gains * gains, self.hessians[valid])
        hessian.flat[:: parameter_count + 1] += _DAMPING * hessian.trace() or 1
        step = np.linalg.solve(hessian, np.einsum("p,pi->i", scaled_gains, projections[:, -parameter_count:]))
        half_step = (step / 2 @ self.generators.reshape(parameter_count, -1)).reshape(4, 4)
        # The Cayley transform of the negated step, which is exactly rigid for the generators of rigid motion
        update = np.linalg.solve(_IDENTITY + half_step, _IDENTITY - half_step)
        return GaussNewtonStep(matrix @ update, math.hypot(*step), float(weights @ explained_fractions / total_weight))


def _select_evenly(values: NDArray[Any], count: int) -> NDArray[Any]:
    """Return `count` evenly spaced elements of a flat array, or all of them if it has fewer."""
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).astype(int)]


def _subtract_means(values: FloatArray) -> FloatArray:
    """Subtract the mean of each patch in place. `einsum` is several times faster than `mean` on so short an axis."""
    values -= np.einsum("...i->...", values)[..., None] / _POINT_COUNT
    return values


def _place_candidates(reference: SmoothedVolume, mask: Image, config: PatchConfig) -> PatchLayout:
    """Return patches whose centres are spread evenly over the voxels of `mask`. They may overlap."""
    grid = reference.grid
    axis_mask = grid.spatial_axis_mask
    side = round(_POINT_COUNT ** (1 / grid.ndim))
    widths = np.minimum((side - 1) * config.point_spacing * reference.spacing_mm, grid.extent / 3) * axis_mask
    patch_indices = np.indices(np.where(axis_mask, side, 1)[::-1].tolist()).reshape(3, -1)[::-1]
    offsets = (grid.directions * widths) @ (patch_indices / (side - 1) - 0.5)
    flat_indices = _select_evenly(np.flatnonzero(mask.array), _CANDIDATES_PER_PATCH * config.patch_count)
    voxels = np.transpose(np.unravel_index(flat_indices, mask.grid.array_shape)[::-1])
    return PatchLayout.from_centres(mask.grid.to_world(voxels).T, offsets)


def _build_generators(axes: FloatArray, layout: PatchLayout, motion: LinearMotion) -> FloatArray:
    """Return the generators of `motion` in the span of the unit vectors `axes`. Each moves a patch by about 1 mm."""
    centre = layout.centres.mean(1)
    radius = math.sqrt(layout.centres.var(1).sum() + layout.offsets.var(1).sum())
    if motion == "rigid":
        matrices = [np.outer(*pair) - np.outer(*pair).T for pair in itertools.combinations(axes, 2)]
    else:
        matrices = [np.outer(*pair) for pair in itertools.product(axes, repeat=2)]
    generators = np.zeros((len(axes) + len(matrices), 4, 4))
    generators[: len(axes), :3, 3] = axes
    generators[len(axes) :, :3] = np.array(matrices) @ build_affine(np.eye(3), -centre)[:3] / radius
    return generators


def _compute_basis(
    reference: SmoothedVolume,
    layout: PatchLayout,
    values: FloatArray,
    axes: FloatArray,
    generators: FloatArray,
    is_nonlinear: bool,
) -> FloatArray:
    """Return `ReferencePatches.basis` for patches with the (patches, points) `values`."""
    step_mm = _DIFFERENCE_STEP * reference.spacing_mm
    forward, backward = (
        np.array([reference.sample_patches(layout, build_affine(np.eye(3), step * axis)) for axis in axes])
        for step in (step_mm, -step_mm)
    )
    derivatives = np.nan_to_num(forward - backward)
    gradient = np.einsum("ai,a...->i...", cpu.to_device(axes / (2 * step_mm)), derivatives)[:, None]
    products = np.hstack([gradient * layout.points[:, 0], gradient])  # Of the gradient and the homogeneous position
    jacobian = np.einsum("kij,ij...->k...", cpu.to_device(generators[:, :3]), products)
    centred = _subtract_means(values.copy())
    norms = np.linalg.vector_norm(centred, axis=1, keepdims=True)
    terms = [centred]
    if is_nonlinear:
        terms += [centred * (centred / norms), np.nan_to_num(forward + backward - 2 * values).sum(0)]
    basis = _subtract_means(np.array([*terms, *jacobian]) / norms)
    for index in range(len(terms)):  # Gram-Schmidt
        basis[index] /= np.linalg.vector_norm(basis[index], axis=1, keepdims=True) + np.finfo(np.float32).tiny
        basis[index + 1 :] -= np.vecdot(basis[index + 1 :], basis[index])[..., None] * basis[index]
    return np.ascontiguousarray(basis.swapaxes(0, 1))
