"""The convolution layer for inference on NumPy arrays. `nn.Conv` is its counterpart, on the same kernels."""

import numpy as np

from voxwarp.kernels import cpu
from voxwarp.kernels.backend import FloatArray
from voxwarp.kernels.cpu.convolution import convolve_layer
from voxwarp.kernels.cpu.pixel_shuffle import shuffle_pixels
from voxwarp.networks.blocks import MERGED_TAPS, build_phase_weights, crop_spatial_axes, space_to_depth
from voxwarp.networks.operations import LEAKY_RELU_SLOPE


def create_placeholder(shape: tuple[int, ...]) -> FloatArray:
    """Return read-only zeros that take no memory, so that a file's header cannot cause an allocation."""
    return np.broadcast_to(np.float32(0), shape)


def to_volumes(x: FloatArray) -> FloatArray:
    """Return a 2-D or 3-D batch as a contiguous float32 array of shape (B, C, D, H, W)."""
    return cpu.to_device(x[:, :, None] if x.ndim == 4 else x)


class NumpyConv:
    """A convolution followed by LeakyReLU, with the arguments of `nn.Conv`. Its weights start as placeholders."""

    def __init__(
        self, ndim: int, in_channels: int, out_channels: int, *, size: int = 3, stride: int = 1, linear: bool = False
    ) -> None:
        if ndim not in (2, 3) or min(in_channels, out_channels) < 1:
            raise ValueError(f"a convolution has {ndim=}, {in_channels=} and {out_channels=}")
        self.stride = stride
        self.negative_slope = 1.0 if linear else LEAKY_RELU_SLOPE
        self.weight = create_placeholder((out_channels, in_channels, *[size] * ndim))
        self.bias = create_placeholder((out_channels,))

    def __call__(self, x: FloatArray, coarse: FloatArray | None = None) -> FloatArray:
        """Return the output for `x`. `coarse` is upsampled by 2 (nearest neighbour) and prepended to its channels."""
        if self.stride == 2:
            return self._convolve_strided(x)
        coarse_count = 0 if coarse is None else coarse.shape[1]
        accumulator = None if coarse is None else _convolve_upsampled(coarse, self.weight[:, :coarse_count])
        padding = self.weight.shape[-1] // 2
        return _convolve(x, self.weight[:, coarse_count:], self.bias, padding, self.negative_slope, accumulator)

    def _convolve_strided(self, x: FloatArray) -> FloatArray:
        """Return the convolution of stride 2, as one of size 2 and stride 1 on space-to-depth blocks."""
        ndim = x.ndim - 2
        weight = space_to_depth(np.pad(self.weight, [(0, 0)] * 2 + [(0, 1)] * ndim), (2,) * ndim)
        padded = _convolve(space_to_depth(x, (2,) * ndim), weight, self.bias, 1, self.negative_slope)
        return crop_spatial_axes(padded, [slice(1, None)] * ndim)  # Windows start on the first voxel.


def _convolve(
    x: FloatArray,
    weight: FloatArray,
    bias: FloatArray,
    padding: int,
    negative_slope: float = 1.0,
    accumulator: FloatArray | None = None,
) -> FloatArray:
    if x.shape[1] != weight.shape[1]:  # The kernels do not check their bounds.
        raise ValueError(f"Expected {weight.shape[1]} input channels, got shape {x.shape}.")
    source, kernel = to_volumes(x), to_volumes(weight)
    paddings = (0, *[padding] * (x.ndim - 2))[-3:]
    shape = np.array(source.shape[2:]) + 2 * np.array(paddings) - kernel.shape[2:] + 1
    out = cpu.empty((len(x), len(weight), *shape.tolist())) if accumulator is None else accumulator
    convolve_layer(source, kernel, cpu.to_device(bias), paddings, negative_slope, accumulator is not None, out)
    return out[:, :, 0] if x.ndim == 4 else out


def _convolve_upsampled(coarse: FloatArray, weight: FloatArray) -> FloatArray:
    """Return the convolution of `coarse` after nearest-neighbour upsampling by 2, as (B, C, D, H, W)."""
    phase_weights = build_phase_weights(weight, np.array(MERGED_TAPS, np.float32))
    phases = to_volumes(_convolve(coarse, phase_weights, cpu.zeros((len(phase_weights),)), 1))
    shape = (1, *(2 * size for size in coarse.shape[2:]))[-3:]
    upsampled = cpu.empty((len(coarse), len(weight), *shape))
    for groups, out in zip(phases, upsampled, strict=True):
        shuffle_pixels(groups, out, backwards=False)
    return upsampled
