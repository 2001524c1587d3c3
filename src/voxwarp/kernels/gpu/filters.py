"""Separable filters, applied one axis at a time. Adjacent threads load the same voxels, which the cache serves."""

import torch
import triton.language as tl
from torch import Tensor

from voxwarp.kernels.backend import BoundaryMode, FloatArray, SeparableKernel
from voxwarp.kernels.gpu.launch import Block, Pointer, inline, kernel, launch_over_voxels
from voxwarp.kernels.gpu.trilinear import get_program_voxels
from voxwarp.kernels.reference import get_constant


@inline
def has_neighbour(mask: Block, coordinate: Block, size: int) -> Block:
    """Return `mask` restricted to the voxels whose `coordinate` lies in [0, `size`)."""
    return mask & (coordinate >= 0) & (coordinate < size)


@kernel
def _filter_axis(
    source: Pointer, taps: Pointer, out: Pointer, radius: int, stride: int, length: int,
    depth: int, height: int, width: int,
    ZERO: tl.constexpr, MIRROR: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    offsets, mask, _indices = get_program_voxels(depth, height, width, BLOCK)
    channel_offset = tl.program_id(1).to(tl.int64) * (depth * height * width)
    coordinate = offsets // stride % length
    total = tl.zeros(offsets.shape, tl.float32)
    line = source + channel_offset + (offsets - coordinate * stride)
    for tap in range(2 * radius + 1):
        neighbour = coordinate + tap - radius
        valid_mask = mask
        if ZERO:
            valid_mask = has_neighbour(mask, neighbour, length)
        if MIRROR:
            neighbour = length - 1 - tl.abs(tl.abs(neighbour) % tl.maximum(2 * length - 2, 1) - length + 1)
        total += tl.load(taps + tap) * tl.load(
            line + tl.minimum(tl.maximum(neighbour, 0), length - 1) * stride, valid_mask, 0.0
        )
    tl.store(out + channel_offset + offsets, total, mask)


def filter_along_axis(source: Tensor, axis: int, weights: FloatArray, border: BoundaryMode, out: Tensor) -> None:
    """Correlate each channel of `source` with the odd-length `weights` along spatial `axis` (0 is z), into `out`."""
    sizes = len(weights) // 2, source.shape[axis + 2 :].numel(), source.shape[axis + 1]
    flags = {"ZERO": border == BoundaryMode.ZERO, "MIRROR": border == BoundaryMode.MIRROR}
    launch_over_voxels(_filter_axis, out, source, get_constant(weights, out), out, *sizes, channels=len(out), **flags)


def convolve(source: Tensor, taps: SeparableKernel, border: BoundaryMode, out: Tensor) -> None:
    """Implement `Backend.convolve`."""
    axes = [axis for axis, weights in enumerate(taps) if list(weights) != [1]] or [0]
    targets = [out, torch.empty_like(out), out][len(axes) - 1 :: -1] if len(axes) > 1 else [out]
    for axis, target in zip(axes, targets, strict=True):
        filter_along_axis(source, axis, taps[axis], border, target)
        source = target
