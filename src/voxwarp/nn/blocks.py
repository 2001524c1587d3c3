"""Convolution kernels for inputs whose 2ⁿ blocks of voxels have been moved into the channels (space to depth)."""

import itertools
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from voxwarp.kernels.reference import get_constant


def build_block_weight(weight: Tensor, coarse_count: int = 0) -> Tensor:
    """Return the 3ⁿ kernel that does to `space_to_depth(x, 2)` what the 3ⁿ kernel `weight` does to `x`.

    The first `coarse_count` input channels of `weight` are constant within each block, as after nearest-neighbour
    upsampling, and stay one channel each.
    """
    ndim, block_size = weight.ndim - 2, 2 ** (weight.ndim - 2)
    taps = F.pad(weight.flatten(2), (0, 1))
    indices = get_constant(_build_tap_indices(ndim), weight.new_empty(0, dtype=torch.int64))
    expanded = taps.index_select(2, indices).unflatten(2, (block_size, block_size, -1)).transpose(1, 2)
    coarse, fine = expanded[:, :, :coarse_count].sum(3), expanded[:, :, coarse_count:].flatten(2, 3)
    return torch.cat([coarse, fine], 2).flatten(0, 1).unflatten(2, weight.shape[2:])


@cache
def _build_tap_indices(ndim: int) -> np.ndarray:
    """Return the flat tap that links each output position, input position and block offset, or 3ⁿ if none does."""
    positions = np.array(list(itertools.product((0, 1), repeat=ndim)))
    block_offsets = np.array(list(itertools.product((-2, 0, 2), repeat=ndim)))
    offsets = block_offsets + positions[:, None] - positions[:, None, None]
    flat_taps = (offsets + 1) @ 3 ** np.arange(ndim)[::-1]
    return np.where((np.abs(offsets) <= 1).all(-1), flat_taps, 3**ndim).ravel()
