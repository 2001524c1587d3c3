"""The convolution layer of the networks, in 2-D and 3-D."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from voxwarp.errors import ArgumentError
from voxwarp.networks.blocks import MERGED_TAPS, build_phase_weights, crop_spatial_axes
from voxwarp.networks.operations import LEAKY_RELU_SLOPE
from voxwarp.nn.blocks import build_block_weight
from voxwarp.nn.convolution_autograd import Convolution, PixelShuffle
from voxwarp.nn.functional import to_volumes

_CHANNEL_ALIGNMENT = 8  # Tensor cores load 16 bytes at a time.


def is_fused(*tensors: Tensor) -> bool:
    """Return whether a convolution of `tensors` runs the fused CPU kernels, and not PyTorch's."""
    is_cpu_float32 = all(tensor.is_cpu and tensor.dtype == torch.float32 for tensor in tensors)
    return is_cpu_float32 and not torch.is_autocast_enabled("cpu")


def enable_mixed_precision(device: torch.device) -> torch.autocast:
    """Return a context that runs convolutions in bfloat16 on a GPU that supports it. Fields and losses stay float32."""
    is_gpu = device.type == "cuda"
    return torch.autocast("cuda" if is_gpu else "cpu", torch.bfloat16, is_gpu and torch.cuda.is_bf16_supported(False))


def _to_channels_last(x: Tensor) -> Tensor:
    """Return `x` in the memory layout that a GPU's tensor cores read. A CPU tensor keeps its layout."""
    return x if x.is_cpu else x.movedim(1, -1).contiguous().movedim(-1, 1)


def upsample_nearest(coarse: Tensor, shape: Sequence[int]) -> Tensor:
    """Return `coarse` with each voxel repeated up to the spatial `shape`, which is a multiple of its own."""
    if coarse.is_cpu:
        return F.interpolate(coarse, tuple(shape))
    # On a GPU, `interpolate` would convert to float32 under autocast, and to the channels-first layout.
    batch_size, channel_count, *sizes = coarse.shape
    block_shape = itertools.chain.from_iterable((size, 1) for size in sizes)
    blocks = coarse.movedim(1, -1).reshape(batch_size, *block_shape, channel_count)
    repeats = itertools.chain.from_iterable((size, target // size) for size, target in zip(sizes, shape, strict=True))
    return blocks.expand(batch_size, *repeats, channel_count).reshape(batch_size, *shape, channel_count).movedim(-1, 1)


def _append_channels(x: Tensor, count: int) -> Tensor:
    """Return `x` with `count` more channels of zeros."""
    return F.pad(x.movedim(1, -1), (0, count)).movedim(-1, 1) if count else x


def _convolve_fused(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    padding: int,
    negative_slope: float = 1.0,
    accumulator: Tensor | None = None,
    backward_slopes: tuple[float, float] = (1.0, 1.0),
) -> Tensor:
    """Return the result of `Convolution` for a 2-D or 3-D `x`."""
    paddings = (0, *[padding] * (x.ndim - 2))[-3:]
    out = Convolution.apply(
        to_volumes(x), to_volumes(weight), bias, paddings, negative_slope, accumulator, backward_slopes
    )
    return out.squeeze(2) if x.ndim == 4 else out


def _convolve_upsampled(coarse: Tensor, weight: Tensor) -> Tensor:
    """Return the convolution of `coarse` after nearest-neighbour upsampling by 2, computed before the upsampling."""
    phase_weights = build_phase_weights(weight, weight.new_tensor(MERGED_TAPS))
    phases = _convolve_fused(coarse, phase_weights, weight.new_zeros(len(phase_weights)), 1)
    return PixelShuffle.apply(to_volumes(phases), coarse.ndim - 2)


def apply_layers(layers: Sequence["Conv"], x: Tensor, coarse: Tensor | None = None) -> Tensor:
    """Return the output of a sequence of `layers` of stride 1. `coarse` is the second input of the first.

    A backward pass may not modify the gradient that it receives, but may modify the one that it allocates. So each
    fused layer applies the derivative of the preceding layer's activation, which saves two temporary volumes.
    """
    input_slope = 1.0
    for index, layer in enumerate(layers):
        layer.check_input(x, coarse)
        if is_fused(x, layer.weight):
            output_slope = layer.negative_slope if index == len(layers) - 1 else 1.0
            x = layer.forward_fused(x, coarse, (input_slope, output_slope))
        else:
            x = layer.forward_torch(x, coarse)
        input_slope = layer.negative_slope
        coarse = None
    return x


class Conv(nn.Module):
    """A convolution that keeps the spatial size or halves it, followed by LeakyReLU.

    Args:
        ndim: The number of spatial axes, 2 or 3.
        in_channels: The channel count of the input, including those of `coarse` in `forward`.
        out_channels: The channel count of the output.
        size: The kernel size along each axis, 1 or 3.
        stride: 1, or 2 with a `size` of 3.
        linear: Whether to omit the activation.
    """

    def __init__(
        self, ndim: int, in_channels: int, out_channels: int, *, size: int = 3, stride: int = 1, linear: bool = False
    ) -> None:
        super().__init__()
        if ndim not in (2, 3) or min(in_channels, out_channels) < 1 or (size, stride) not in ((1, 1), (3, 1), (3, 2)):
            raise ArgumentError(
                f"Conv needs ndim 2 or 3, positive channel counts, and (size, stride) of (1, 1), (3, 1) or (3, 2). "
                f"Got {ndim=}, {in_channels=}, {out_channels=}, {size=}, {stride=}."
            )
        self.stride = stride
        self.negative_slope = 1.0 if linear else LEAKY_RELU_SLOPE
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *[size] * ndim))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        # Loading a model builds it on the meta device, where initialisation would import PyTorch's compiler (1.5 s).
        if not self.weight.is_meta:
            self.initialize_weight()

    def initialize_weight(self) -> None:
        """Fill `weight` with random values that preserve the variance of the input."""
        nn.init.kaiming_normal_(self.weight, self.negative_slope)

    def forward(self, x: Tensor, coarse: Tensor | None = None) -> Tensor:
        """Return the output for `x`. `coarse` is upsampled by 2 (nearest neighbour) and prepended to its channels."""
        if self.stride == 1:
            return apply_layers([self], x, coarse)
        self.check_input(x, coarse)
        return self.forward_torch(x, coarse)

    def check_input(self, x: Tensor, coarse: Tensor | None) -> None:
        """Raise `ArgumentError` unless the shapes fit the weights. The fused kernels do not check their bounds."""
        ndim = self.weight.ndim - 2
        channel_count = self.weight.shape[1]
        if coarse is not None:
            doubled_shape = tuple(2 * size for size in coarse.shape[2:])
            has_valid_shape = coarse.ndim == ndim + 2 and len(coarse) == len(x) and doubled_shape == x.shape[2:]
            if not has_valid_shape or self.weight.shape[2] != 3:
                raise ArgumentError(
                    f"coarse needs a layer of size 3, the batch size of x and half its size on each spatial axis. "
                    f"Got x of shape {tuple(x.shape)} and coarse of shape {tuple(coarse.shape)}."
                )
            channel_count -= coarse.shape[1]
        if x.ndim != ndim + 2 or x.shape[1] != channel_count or not x.numel():
            raise ArgumentError(
                f"Expected a non-empty input of shape (B, {channel_count}, *spatial) with {ndim} spatial axes, "
                f"got {tuple(x.shape)}."
            )

    def forward_fused(self, x: Tensor, coarse: Tensor | None, backward_slopes: tuple[float, float]) -> Tensor:
        """Return `forward(x, coarse)` by the fused CPU kernels. `backward_slopes` is that of `Convolution`."""
        weight: Tensor = self.weight
        accumulator = None
        if coarse is not None:
            weight = self.weight[:, coarse.shape[1] :]
            accumulator = _convolve_upsampled(coarse, self.weight[:, : coarse.shape[1]])
        padding = weight.shape[-1] // 2
        return _convolve_fused(x, weight, self.bias, padding, self.negative_slope, accumulator, backward_slopes)

    def forward_torch(self, x: Tensor, coarse: Tensor | None = None) -> Tensor:
        """Return `forward(x, coarse)` by PyTorch's operations."""
        if coarse is not None:
            x = torch.cat([upsample_nearest(coarse, x.shape[2:]), _to_channels_last(x.to(coarse.dtype))], 1)
        return self.apply_weights(x, self.weight, self.bias)

    def convolve_blocks(self, blocks: Tensor, coarse: Tensor | None = None) -> Tensor:
        """Return `space_to_depth` of `forward(x, coarse)`, given `blocks`, the `space_to_depth` of `x` by 2.

        That takes 2ⁿ times the products, but on 2ⁿ times the channels, which fill a GPU's tensor cores.
        """
        if coarse is not None:
            blocks = torch.cat([coarse, _to_channels_last(blocks.to(coarse.dtype))], 1)
        weight = build_block_weight(self.weight, 0 if coarse is None else coarse.shape[1])
        return self.apply_weights(blocks, weight, self.bias[:, None].expand(-1, 2 ** (blocks.ndim - 2)).flatten())

    def apply_weights(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Return PyTorch's convolution of `x` with the stride and the activation of this layer."""
        output_count = len(weight)
        extra_outputs, extra_inputs = (-count % _CHANNEL_ALIGNMENT for count in weight.shape[:2])
        if not x.is_cpu and (extra_outputs or extra_inputs):
            weight = F.pad(weight, (0, 0) * (x.ndim - 2) + (0, extra_inputs, 0, extra_outputs))
            bias = F.pad(bias, (0, extra_outputs))
            x = _append_channels(x, extra_inputs)
        x = _to_channels_last(x)
        convolve = F.conv2d if x.ndim == 4 else F.conv3d
        if self.stride == 2:  # Windows start on the first voxel, as in TensorFlow, which trained the paper's weights.
            crop = [slice(1, size // 2 + 1) for size in x.shape[2:]]
            x = crop_spatial_axes(convolve(x, weight, bias, 2, 2), crop).clone()
        else:
            x = convolve(x, weight, bias, 1, weight.shape[-1] // 2)
        if self.negative_slope != 1:
            x = F.leaky_relu(x, self.negative_slope, inplace=True)
        return x if x.shape[1] == output_count else x[:, :output_count]


class FieldConv(Conv):
    """The layer that outputs a displacement. It is exempt from autocast, since bfloat16 would quantise the field."""

    def __init__(self, ndim: int, in_channels: int, initial_sd: float = 0) -> None:
        self._initial_sd = initial_sd
        super().__init__(ndim, in_channels, ndim, linear=True)

    def initialize_weight(self) -> None:
        """Fill `weight` with values of the SD `initial_sd`, so that the initial transform is near the identity."""
        nn.init.normal_(self.weight, std=self._initial_sd)

    def apply_weights(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """Return the convolution of `x` in the precision of `weight`."""
        with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
            return super().apply_weights(x.to(weight.dtype), weight, bias)
