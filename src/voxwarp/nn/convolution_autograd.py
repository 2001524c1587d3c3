"""Autograd functions over the CPU's convolution kernels. Tensors are (B, C, D, H, W). A GPU uses cuDNN instead."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from voxwarp.kernels import cpu
from voxwarp.kernels.cpu.convolution import compute_weight_gradient, convolve_layer
from voxwarp.kernels.cpu.pixel_shuffle import shuffle_pixels
from voxwarp.nn.autograd import to_array, to_tensor


class Convolution(Function):
    """A convolution of stride 1, followed by LeakyReLU. With `accumulator`, it adds to that in place before LeakyReLU.

    `backward_slopes` are the negative slopes of the LeakyReLUs before and after the convolution whose derivatives
    `backward` applies. A slope of 1 leaves that derivative to the adjacent layer: see `convolution.apply_layers`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        padding: tuple[int, ...],
        negative_slope: float,
        accumulator: Tensor | None,
        backward_slopes: tuple[float, float],
    ) -> Tensor:
        if accumulator is None:
            sizes = zip(x.shape[2:], padding, weight.shape[2:], strict=True)
            shape = [size + 2 * margin - kernel_size + 1 for size, margin, kernel_size in sizes]
            out = torch.from_numpy(cpu.empty((len(x), len(weight), *shape)))
        else:
            out = accumulator
            ctx.mark_dirty(out)
        arrays = (to_array(x), to_array(weight), to_array(bias))
        convolve_layer(*arrays, padding, negative_slope, accumulator is not None, out.detach().numpy())
        ctx.padding = padding
        ctx.input_slope, ctx.output_slope = backward_slopes
        ctx.save_for_backward(x, weight, out if ctx.output_slope != 1 else None)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, out = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _, _, needs_accumulator, _ = ctx.needs_input_grad
        if out is not None:
            buffer = torch.from_numpy(cpu.empty(out.shape))
            grad = torch.ops.aten.leaky_relu_backward(grad, out, ctx.output_slope, True, grad_input=buffer)
        grad_array = to_array(grad)
        kernel_shape = tuple(weight.shape[2:])
        grad_x = None
        if needs_x:  # It is the transposed convolution of `grad`.
            grad_x = torch.from_numpy(cpu.empty(x.shape))
            transposed = to_array(weight.transpose(0, 1).flip(2, 3, 4))
            padding = tuple(size - 1 - margin for size, margin in zip(kernel_shape, ctx.padding, strict=True))
            convolve_layer(grad_array, transposed, cpu.zeros((len(transposed),)), padding, 1, False, grad_x.numpy())
            if ctx.input_slope != 1:
                torch.ops.aten.leaky_relu_backward(grad_x, x, ctx.input_slope, True, grad_input=grad_x)
        grad_weight = None
        if needs_weight:
            grad_weight = to_tensor(compute_weight_gradient(to_array(x), grad_array, kernel_shape, ctx.padding))
        grad_bias = grad.flatten(2).sum(2).sum(0) if needs_bias else None
        return grad_x, grad_weight, grad_bias, None, None, grad if needs_accumulator else None, None


class PixelShuffle(Function):
    """The interleaving of 2ⁿ groups of channels, one for each parity of position, at twice the resolution.

    Along each of the `ndim` axes, `phases` has one voxel more than half the size of the result.
    """

    @staticmethod
    def forward(ctx: Any, phases: Tensor, ndim: int) -> Tensor:
        shape = (1, *(2 * (size - 1) for size in phases.shape[-ndim:]))[-3:]
        out = cpu.empty((len(phases), phases.shape[1] // 2**ndim, *shape))
        for sample_phases, sample_out in zip(to_array(phases), out, strict=True):
            shuffle_pixels(sample_phases, sample_out, backwards=False)
        ctx.input_shape = phases.shape
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad_phases = cpu.zeros(ctx.input_shape)
        for sample_phases, sample_grad in zip(grad_phases, to_array(grad), strict=True):
            shuffle_pixels(sample_phases, sample_grad, backwards=True)
        return torch.from_numpy(grad_phases), None
