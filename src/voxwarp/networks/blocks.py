"""Rearrangements of batches and kernels that NumPy and PyTorch spell alike."""

import itertools
from collections.abc import Sequence

import numpy as np

from voxwarp.kernels.backend import SamplingMap, get_namespace
from voxwarp.networks.operations import Batch

# After nearest-neighbour upsampling by 2, three taps fall on two coarse voxels: (a, b + c) at even positions, and
# (a + b, c) at odd ones.
MERGED_TAPS = [[[1.0, 0, 0], [0, 1, 1]], [[1, 1, 0], [0, 0, 1]]]


def space_to_depth(x: Batch, stride: Sequence[int]) -> Batch:
    """Return `x` with each block of `stride` voxels moved into the channels. The block position varies fastest."""
    ndim = len(stride)
    coarse_shape = [size // step for size, step in zip(x.shape[2:], stride, strict=True)]
    blocks = x.reshape(*x.shape[:2], *itertools.chain.from_iterable(zip(coarse_shape, stride, strict=True)))
    blocks = get_namespace(x).moveaxis(blocks, list(range(3, 2 * ndim + 2, 2)), list(range(2, ndim + 2)))
    return blocks.reshape(len(x), -1, *coarse_shape)


def depth_to_space(x: Batch, stride: Sequence[int]) -> Batch:
    """Return the inverse of `space_to_depth`."""
    ndim = len(stride)
    blocks = x.reshape(len(x), -1, *stride, *x.shape[2:])
    blocks = get_namespace(x).moveaxis(blocks, list(range(2, ndim + 2)), list(range(3, 2 * ndim + 2, 2)))
    return blocks.reshape(*blocks.shape[:2], *(size * step for size, step in zip(x.shape[2:], stride, strict=True)))


def crop_spatial_axes(x: Batch, slices: Sequence[slice]) -> Batch:
    """Return a view of `x` with `slices` applied to its spatial axes."""
    return x[(..., *slices)]


def build_phase_weights(weight: Batch, merged_taps: Batch) -> Batch:
    """Return the 2ⁿ kernels of size 2ⁿ that equal the 3ⁿ kernel `weight` after nearest-neighbour upsampling by 2.

    They are concatenated along the output channels, and in 3-D take 8/27 of the products. `merged_taps` is
    `MERGED_TAPS` in the type of `weight`.
    """
    xp = get_namespace(weight)
    phase_weights = []
    for parities in itertools.product((0, 1), repeat=weight.ndim - 2):
        phase_weight = weight
        for parity in parities:
            phase_weight = xp.tensordot(phase_weight, merged_taps[parity], ([2], [1]))
        phase_weights.append(phase_weight)
    return xp.concatenate(phase_weights)


def build_resize_map(ratios: np.ndarray) -> SamplingMap:
    """Return the map from a grid with `ratios` times the voxels along each spatial axis to the original grid."""
    steps = np.append([1.0] * (3 - len(ratios)), 1 / ratios)
    return SamplingMap(np.column_stack([np.diag(steps), (steps - 1) / 2]), np.eye(3))
