"""Autograd functions over each device's fused kernels. Tensors are float32, of shape (B, C, D, H, W).

`functional` checks the arguments, and selects between these and the reference implementations.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from voxwarp.kernels import cpu
from voxwarp.kernels.backend import BoundaryMode, DeviceArray, GradientBackend, LocalCCParameters, SamplingMap
from voxwarp.kernels.devices import get_gpu_backend


def get_gradient_backend(tensor: Tensor) -> GradientBackend | None:
    """Return the fused kernels for the device of `tensor`, or None if it has only the reference implementations."""
    backend: Any = None
    if tensor.is_cuda:
        backend = get_gpu_backend(str(tensor.device))
    elif tensor.is_cpu:
        backend = cpu
    return backend if hasattr(backend, "compute_warp_field_gradient") else None


def _require_backend(tensor: Tensor) -> GradientBackend:
    backend = get_gradient_backend(tensor)
    assert backend is not None
    return backend


def to_array(tensor: Tensor) -> DeviceArray:
    """Return `tensor` as an array of its backend, which may share its memory."""
    return _require_backend(tensor).to_device(tensor.detach())


def _to_optional_samples(tensor: Tensor | None, batch_size: int) -> Any:
    """Return `to_array(tensor)`, or None for each sample if there is no tensor."""
    return [None] * batch_size if tensor is None else to_array(tensor)


def to_tensor(array: DeviceArray | None) -> Any:
    """Return a tensor that shares the memory of `array`, or None for None.

    Results are allocated by the backend, since NumPy requests huge pages, which are several times faster to fill.
    """
    return None if array is None else torch.as_tensor(array)


def _apply_difference_filter(x: Tensor, axis: int, sign: int, border: BoundaryMode) -> Tensor:
    backend = _require_backend(x)
    kernel = tuple(np.array([-sign, 0, sign] if index == axis else [1]) for index in range(3))
    out = backend.empty(x.flatten(0, 1).shape)
    backend.convolve(to_array(x).reshape(out.shape), kernel, border, out)
    return to_tensor(out.reshape(x.shape))


class CentralDifference(Function):
    """The next voxel minus the previous one along one of the three spatial axes, with edge padding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int) -> Tensor:
        ctx.axis = axis
        return _apply_difference_filter(x, axis, 1, BoundaryMode.EDGE)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        grad_x = _apply_difference_filter(grad, ctx.axis, -1, BoundaryMode.ZERO)
        for index, sign in ((0, -1), (-1, 1)):  # The edge voxels also receive the gradient of the padding.
            grad_x.select(2 + ctx.axis, index).add_(grad.select(2 + ctx.axis, index), alpha=sign)
        return grad_x, None


class Warp(Function):
    """Trilinear resampling of `source` to the spatial `shape`, through `mapping` and an optional field."""

    @staticmethod
    def forward(
        ctx: Any,
        source: Tensor,
        field: Tensor | None,
        mapping: SamplingMap,
        border: BoundaryMode,
        shape: tuple[int, ...],
    ) -> Tensor:
        backend = _require_backend(source)
        out = backend.empty((*source.shape[:2], *shape))
        sources = to_array(source)
        fields = _to_optional_samples(field, len(out))
        for index in range(len(out)):
            backend.warp(sources[index], fields[index], mapping, border, out[index])
        ctx.save_for_backward(source, field)
        ctx.mapping = mapping
        ctx.border = border
        return to_tensor(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source, field = ctx.saved_tensors
        backend = _require_backend(grad)
        grad_source = backend.zeros(source.shape) if ctx.needs_input_grad[0] else None
        grad_field = backend.empty(field.shape) if ctx.needs_input_grad[1] else None
        sources = to_array(source)
        fields = _to_optional_samples(field, len(grad))
        for index, sample_grad in enumerate(to_array(grad)):
            arguments = (fields[index], ctx.mapping, ctx.border, sample_grad)
            if grad_source is not None:
                backend.accumulate_warp_source_gradient(*arguments, grad_source[index])
            if grad_field is not None:
                backend.compute_warp_field_gradient(sources[index], *arguments, grad_field[index])
        return to_tensor(grad_source), to_tensor(grad_field), None, None, None


class _SimilarityLoss(Function):
    """A loss, summed over voxels, whose forward kernel also computes the gradients."""

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [
            None if saved is None else to_tensor(to_array(saved) * to_array(grad)) for saved in ctx.saved_tensors
        ]
        return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))


def _run_similarity_kernel(
    ctx: Any, kernel: Callable[..., Any], fixed: Tensor, moved: Tensor, weight: Tensor | None
) -> Tensor:
    """Return the sum of `kernel` over samples and channels, and save the gradients that `ctx` needs.

    A kernel gives the gradient by its second image. The metrics are symmetric, so swapping the images gives the other.
    """
    backend = _require_backend(fixed)
    gradients = [backend.empty(fixed.shape) if is_needed else None for is_needed in ctx.needs_input_grad[:2]]
    sides = [side for side in (0, 1) if gradients[side] is not None] or [1]
    images = (to_array(fixed), to_array(moved))
    weights = _to_optional_samples(weight, len(fixed))
    total = 0.0
    for sample, channel in np.ndindex(fixed.shape[:2]):
        index = (sample, slice(channel, channel + 1))
        for side in sides:
            gradient = gradients[side]
            out = None if gradient is None else gradient[index]
            loss = kernel(images[1 - side][index], images[side][index], weights[sample], out)
        total += loss
    ctx.save_for_backward(*map(to_tensor, gradients))
    return to_tensor(total).float()


class SquaredError(_SimilarityLoss):
    """The weighted sum of squared differences."""

    @staticmethod
    def forward(ctx: Any, fixed: Tensor, moved: Tensor, weight: Tensor | None) -> Tensor:
        return _run_similarity_kernel(ctx, _require_backend(fixed).mse, fixed, moved, weight)


class LocalCorrelation(_SimilarityLoss):
    """The weighted sum of the negative LNCC of each window."""

    @staticmethod
    def forward(ctx: Any, fixed: Tensor, moved: Tensor, weight: Tensor | None, parameters: LocalCCParameters) -> Tensor:
        backend = _require_backend(fixed)
        scratch = backend.empty((3, *fixed.shape[2:]))

        def compute_lncc(first: DeviceArray, second: DeviceArray, mask: DeviceArray, gradient: DeviceArray) -> Any:
            return backend.local_cc(first, second, mask, parameters, gradient, scratch)

        return _run_similarity_kernel(ctx, compute_lncc, fixed, moved, weight)


class DiffusionPenalty(Function):
    """The sum of squared forward differences. Recomputing its gradient is faster than keeping it for `backward`."""

    @staticmethod
    def forward(ctx: Any, field: Tensor, axis_weights: tuple[float, ...]) -> Tensor:
        ctx.save_for_backward(field)
        ctx.axis_weights = axis_weights
        return to_tensor(_require_backend(field).diffusion(to_array(field.flatten(0, 1)), axis_weights, None)).float()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (field,) = ctx.saved_tensors
        backend = _require_backend(field)
        channels = to_array(field.flatten(0, 1))
        gradient = backend.empty(channels.shape)
        backend.diffusion(channels, ctx.axis_weights, gradient)
        return to_tensor(gradient).mul_(grad).view(field.shape), None


class LabelSums(Function):
    """The (B, 3, label_count) terms of Dice: each label's intersection, fixed volume and moved volume."""

    @staticmethod
    def forward(ctx: Any, fixed: Tensor, moving: Tensor, field: Tensor, label_count: int) -> Tensor:
        ctx.save_for_backward(fixed, moving, field)
        backend = _require_backend(field)
        samples = zip(*map(to_array, (fixed, moving, field)), strict=True)
        sums = [
            backend.compute_label_sums(sample_fixed, sample_moving, sample_field, label_count)
            for sample_fixed, sample_moving, sample_field in samples
        ]
        return torch.stack(list(map(to_tensor, sums))).float()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        fixed, moving, field = ctx.saved_tensors
        backend = _require_backend(grad)
        grad_field = backend.empty(field.shape)
        for sample in zip(*map(to_array, (fixed, moving, field, grad)), grad_field, strict=True):
            backend.compute_label_sums_gradient(*sample)
        return None, None, to_tensor(grad_field), None
