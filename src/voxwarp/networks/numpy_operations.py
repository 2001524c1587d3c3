"""`Operations` on NumPy arrays and the Numba kernels, for inference on the CPU without PyTorch."""

import itertools
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voxwarp.kernels import cpu
from voxwarp.kernels.backend import IDENTITY_MAP, BoundaryMode, FloatArray, SamplingMap
from voxwarp.networks.blocks import build_resize_map, crop_spatial_axes
from voxwarp.networks.numpy_convolution import NumpyConv, create_placeholder, to_volumes
from voxwarp.runtime.threads import map_in_threads

_SOFTMAX_CHUNK_SIZE = 4096  # Voxels. With all their channels, they stay in a core's cache.

create_conv = NumpyConv
create_layer_list = list


def create_field_conv(ndim: int, in_channels: int, initial_sd: float = 0) -> NumpyConv:
    return NumpyConv(ndim, in_channels, ndim, linear=True)


def register_buffer(network: Any, name: str, shape: Sequence[int] | None) -> None:
    setattr(network, name, create_placeholder(tuple(shape)) if shape else None)


def enter_inference(device: str) -> AbstractContextManager[Any]:
    return np.errstate(all="ignore")  # The caller checks whether the result is finite.


def to_batch(volumes: Iterable[FloatArray]) -> FloatArray:
    batch = np.stack(list(volumes))
    return batch[:, :, 0] if batch.shape[2] == 1 else batch


def to_constant(values: ArrayLike, like: FloatArray) -> FloatArray:
    return np.asarray(values, like.dtype)


def cast(x: FloatArray, like: FloatArray) -> FloatArray:
    return x.astype(like.dtype, copy=False)


def stop_gradient(x: FloatArray) -> FloatArray:
    return x


def pad(x: FloatArray, counts: Sequence[tuple[int, int]]) -> FloatArray:
    return np.pad(x, [(0, 0), (0, 0), *counts])


def apply_layers(layers: Sequence[NumpyConv], x: FloatArray, coarse: FloatArray | None = None) -> FloatArray:
    for layer in layers:
        x = layer(x, coarse)
        coarse = None
    return x


def add_upsampled(x: FloatArray, coarse: FloatArray) -> FloatArray:
    *outer_factors, row_factor = (size // coarse_size for size, coarse_size in zip(x.shape, coarse.shape, strict=True))
    rows = np.repeat(coarse, row_factor, -1)  # NumPy would be slow to broadcast along so short an inner axis.
    for offsets in itertools.product(*map(range, outer_factors)):
        x[tuple(slice(offset, None, factor) for offset, factor in zip(offsets, outer_factors, strict=True))] += rows
    return x


def average_pool(x: FloatArray, stride: Sequence[int]) -> FloatArray:
    for axis, step in enumerate(stride):
        trailing = [slice(None)] * (len(stride) - 1 - axis)
        first, *others = (crop_spatial_axes(x, [slice(offset, None, step), *trailing]) for offset in range(step))
        x = sum(others, first)
    return x / np.float32(np.prod(stride))


def softmax(logits: FloatArray) -> FloatArray:
    flat = logits.reshape(*logits.shape[:2], -1)

    def normalize_chunk(start: int) -> None:
        chunk = flat[:, :, start : start + _SOFTMAX_CHUNK_SIZE]
        exponentials = chunk - chunk.max(1, keepdims=True)
        np.exp(exponentials, exponentials)
        np.multiply(exponentials, 1 / exponentials.sum(1, keepdims=True), chunk)

    map_in_threads(normalize_chunk, range(0, flat.shape[2], _SOFTMAX_CHUNK_SIZE))
    return flat.reshape(logits.shape)


def central_difference(x: FloatArray, axis: int) -> FloatArray:
    volumes = to_volumes(x)
    kernel = tuple(np.array([-1, 0, 1] if other == axis + 5 - x.ndim else [1]) for other in range(3))
    difference = cpu.empty(volumes.shape)
    for volume, out in zip(volumes, difference, strict=True):
        cpu.convolve(volume, kernel, BoundaryMode.EDGE, out)
    return difference.reshape(x.shape)


def build_positions(corner: Sequence[float], extent: Sequence[int], like: FloatArray) -> FloatArray:
    sizes = zip(corner, extent, like.shape[2:], strict=True)
    axes = [start + (np.arange(size) + 0.5) * length / size for start, length, size in sizes]
    return np.stack(np.meshgrid(*axes, indexing="ij"), dtype=np.float32)[None]


def sample_centred(volume: FloatArray, positions: FloatArray, cell_size: float) -> FloatArray:
    source = to_volumes(volume[None])
    centre = (np.array(source.shape[2:]) - 1) / 2
    sampling_map = SamplingMap(np.column_stack([np.zeros((3, 3)), centre]), np.eye(3) / cell_size)
    return _resample(source, positions, sampling_map, positions.shape[2:])


def warp(source: FloatArray, field: FloatArray) -> FloatArray:
    return _resample(to_volumes(source), field, IDENTITY_MAP, field.shape[2:])


def compose(outer: FloatArray, inner: FloatArray) -> FloatArray:
    composed = warp(outer, inner)
    composed += inner
    return composed


def integrate(velocity: FloatArray, steps: int) -> FloatArray:
    field = velocity / 2**steps
    for _ in range(steps):
        field = compose(field, field)
    return field


def resize_field(field: FloatArray, shape: tuple[int, ...]) -> FloatArray:
    if field.shape[2:] == tuple(shape):
        return field
    ratios = np.divide(shape, field.shape[2:])
    scaled = field * to_constant(ratios, field).reshape(-1, *[1] * len(shape))
    return _resample(to_volumes(scaled), None, build_resize_map(ratios), tuple(shape))


def _resample(
    sources: FloatArray, fields: FloatArray | None, sampling_map: SamplingMap, shape: tuple[int, ...]
) -> FloatArray:
    """Return the (B, C, D, H, W) `sources` on the spatial `shape`, as a 2-D or 3-D batch."""
    resampled = cpu.empty((*sources.shape[:2], *(1, *shape)[-3:]))
    volumes = [None] * len(sources) if fields is None else to_volumes(fields)
    for source, field, out in zip(sources, volumes, resampled, strict=True):
        cpu.warp(source, field, sampling_map, BoundaryMode.EDGE, out)
    return resampled.reshape(*sources.shape[:2], *shape)
