"""A regulariser that lets the field change abruptly at strong edges of the fixed image, where organs may slide."""

import numpy as np

from voxwarp.kernels.backend import MAX_INTENSITY, BoundaryMode, DeviceArray, FloatArray, build_gaussian_kernel
from voxwarp.optimization.regularizer import GAUSSIAN_REGULARIZER, Regularizer, RegularizerContext
from voxwarp.preprocessing.pyramid import ImagePyramid

_GUIDE_SIGMA = 0.7  # Voxels
_TRANSITION_WIDTH = 0.2  # Of the intensity, between the two classes
_MIN_MEMBERSHIP = 0.05  # The classes stay coupled this much, so that the field does not tear.
_BIN_COUNT = 64
_SAMPLE_STRIDE = 7


class EdgePreservingRegularizer(Regularizer):
    """A joint bilateral filter of the field, with two intensity classes (after Papież et al., MedIA 2014).

    For the membership a of the bright class and the Gaussian G, it is (a·G(a·u) + (1 - a)·G((1 - a)·u)), divided by the
    same for u = 1. That takes two convolutions.
    """

    name = "edge-preserving"

    def __init__(self, fixed: ImagePyramid) -> None:
        self._fixed = fixed
        self._context: RegularizerContext | None = None  # The level for which the buffers and weights are valid

    def smooth_update(self, gradient: DeviceArray, out: DeviceArray, context: RegularizerContext) -> None:
        GAUSSIAN_REGULARIZER.smooth_update(gradient, out, context)

    def smooth_field(self, field: DeviceArray, out: DeviceArray, context: RegularizerContext) -> None:
        if context is not self._context:
            self._prepare_level(context)
        backend = context.backend
        backend.convolve(field, context.field_kernel, BoundaryMode.EDGE, out)
        out *= self._plain_weight
        field *= self._membership  # The optimiser no longer needs `field`.
        backend.convolve(field, context.field_kernel, BoundaryMode.EDGE, self._buffer)
        self._buffer *= self._bright_weight
        out += self._buffer

    def _prepare_level(self, context: RegularizerContext) -> None:
        backend, grid = context.backend, context.grid
        intensities = backend.xp.nan_to_num(self._fixed.get_level(grid.finest_spacing).resample(grid, backend).volume)
        threshold = _compute_otsu_threshold(backend.to_host(intensities.reshape(-1)[::_SAMPLE_STRIDE]))
        membership = backend.empty(intensities.shape)
        kernel = build_gaussian_kernel(grid.mm_to_voxels(_GUIDE_SIGMA * grid.finest_spacing))
        backend.convolve(intensities, kernel, BoundaryMode.EDGE, membership)
        membership = (0.5 + (membership - threshold) / _TRANSITION_WIDTH).clip(_MIN_MEMBERSHIP, 1 - _MIN_MEMBERSHIP)
        local_mean = backend.empty(intensities.shape)
        backend.convolve(membership, context.field_kernel, BoundaryMode.EDGE, local_mean)
        total_weight = membership * local_mean + (1 - membership) * (1 - local_mean)
        self._membership = membership
        self._plain_weight = (1 - membership) / total_weight
        self._bright_weight = (2 * membership - 1) / total_weight
        self._buffer = backend.empty((3, *grid.array_shape))
        self._context = context


def _compute_otsu_threshold(values: FloatArray) -> float:
    """Return the intensity that maximises the variance between the two classes."""
    counts, edges = np.histogram(values, _BIN_COUNT, (0, MAX_INTENSITY))
    fractions, moments = np.cumsum(counts) / len(values), np.cumsum(counts * edges[1:]) / len(values)
    variances = (moments[-1] * fractions - moments) ** 2 / (fractions * (1 - fractions) + 1e-9)
    return float(edges[1:][variances >= 0.999 * variances.max()].mean())  # The centre of a gap between the classes
