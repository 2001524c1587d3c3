"""The squared difference of self-similarity descriptors (MIND-SSC; Heinrich et al., MICCAI 2013)."""

import numpy as np

from voxwarp.kernels.backend import NEIGHBOUR_PAIRS, Backend, DeviceArray, build_gaussian_kernel
from voxwarp.preprocessing.pyramid import PyramidLevel
from voxwarp.similarity.metric import MetricContext
from voxwarp.similarity.mse import SquaredError

_PATCH_SIGMA = 0.8  # Voxels of the finest axis
_NOISE_VARIANCE = 3e-4  # Smaller squared differences between neighbours carry no signal.
_MIN_SQUARED_NORM = 0.02
_PARALLEL_PAIRS = tuple(
    (index, NEIGHBOUR_PAIRS.index((first_axis, -first_sign, second_axis, -second_sign)))
    for index, (first_axis, first_sign, second_axis, second_sign) in enumerate(NEIGHBOUR_PAIRS)
    if first_sign < 0
)


class DescriptorDistance(SquaredError):
    """The metric for multimodal pairs of one subject. Unlike mutual information, it is invariant to bias fields."""

    name = "mind"
    typical_gradient = 0.5
    min_shrink_factor = 1.5  # The descriptor has six channels.

    def prepare_level(
        self, fixed: PyramidLevel, moving: PyramidLevel, context: MetricContext
    ) -> tuple[PyramidLevel, PyramidLevel]:
        aligned = align_axes(moving, fixed, context)
        return compute_descriptor(fixed, context.backend), compute_descriptor(aligned, context.backend)


def align_axes(moving: PyramidLevel, fixed: PyramidLevel, context: MetricContext) -> PyramidLevel:
    """Return `moving` resampled along the axes of `fixed`, because the descriptor depends on direction."""
    return moving.resample(fixed.grid.apply_affine(context.initial_affine), context.backend)


def compute_descriptor(level: PyramidLevel, backend: Backend) -> PyramidLevel:
    """Return the descriptor with six channels: parallel pairs of neighbours are nearly redundant, and are added."""
    axis_scales = level.grid.mm_to_voxels(level.grid.finest_spacing)
    offsets = tuple(np.rint(axis_scales).astype(int))
    pairs = backend.empty((len(NEIGHBOUR_PAIRS), *level.grid.array_shape))
    kernel = build_gaussian_kernel(_PATCH_SIGMA * axis_scales)
    backend.compute_mind_descriptor(level.volume, offsets, kernel, _NOISE_VARIANCE, pairs)
    descriptor = backend.empty((len(_PARALLEL_PAIRS), *level.grid.array_shape))
    for channel, (first, second) in enumerate(_PARALLEL_PAIRS):
        backend.xp.add(pairs[first], pairs[second], out=descriptor[channel])
    descriptor *= 0.5**0.5  # This preserves squared distances.
    return PyramidLevel(descriptor, level.grid)


def compute_unit_descriptor(level: PyramidLevel, backend: Backend) -> DeviceArray:
    """Return the descriptor scaled so that a dot product is a correlation. A flat or missing region has zeros."""
    xp = backend.xp
    descriptor = compute_descriptor(level, backend).volume
    descriptor -= descriptor.mean(0)
    descriptor /= xp.sqrt(xp.einsum("c...,c...->...", descriptor, descriptor) + _MIN_SQUARED_NORM)
    descriptor[descriptor != descriptor] = 0
    return descriptor


MIND = DescriptorDistance()
