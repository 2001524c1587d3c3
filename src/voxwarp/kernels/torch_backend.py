"""The `Backend` that runs the reference implementations on any PyTorch device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from voxwarp.kernels import reference
from voxwarp.kernels.backend import AdamStep, BoundaryMode, FloatArray, LocalCCParameters, SamplingMap, SeparableKernel


def _evaluate_loss(loss: Callable[[Tensor], Tensor], argument: Tensor, grad: Tensor | None) -> Tensor:
    """Return `loss(argument)`, and write its gradient to `grad` unless that is None."""
    if grad is None:
        return loss(argument)
    grad[:], value = torch.func.grad_and_value(loss)(argument)
    return value


def _compute_sampling_positions(field: Tensor | None, mapping: SamplingMap, out: Tensor) -> Tensor:
    return reference.compute_positions(out.new_zeros(3, *out.shape[1:]) if field is None else field, mapping)


@dataclass(frozen=True)
class TorchBackend:
    """A `Backend` built on the `reference` module. The protocol documents each method."""

    device: str = "cpu"
    xp: ClassVar[Any] = torch

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def zeros(self, shape: tuple[int, ...]) -> Tensor:
        return self.empty(shape).zero_()

    def to_device(self, array: Any) -> Tensor:
        tensor = array if isinstance(array, Tensor) else torch.from_numpy(np.array(array, np.float32, order="C"))
        return tensor.to(self.device, torch.float32).contiguous()

    def to_host(self, volume: Tensor) -> FloatArray:
        return volume.cpu().numpy()

    def sample_normal(self, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(int(rng.integers(2**62)))
        return self.empty(shape).normal_(generator=generator)

    def capture_graph(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function

    def copy_where(self, out: Tensor, values: Tensor, mask: Tensor) -> None:
        torch.where(mask, values, out, out=out)

    def rescale(self, source: Tensor, low: float, high: float, ceiling: float, out: Tensor) -> None:
        out[:] = ((source - low) / (high - low)).clamp(0, ceiling)

    def warp(
        self, source: Tensor, field: Tensor | None, mapping: SamplingMap, border: BoundaryMode, out: Tensor
    ) -> None:
        out[:] = reference.warp(source, _compute_sampling_positions(field, mapping, out), border)

    def warp_cubic(self, spline: Tensor, field: Tensor | None, mapping: SamplingMap, out: Tensor) -> None:
        out[:] = reference.warp_cubic(spline, _compute_sampling_positions(field, mapping, out))

    def warp_labels(self, source: Tensor, field: Tensor | None, mapping: SamplingMap, vote: bool, out: Tensor) -> None:
        out[:] = reference.warp_labels(source, _compute_sampling_positions(field, mapping, out), vote)

    def compute_positions(self, field: Tensor | None, mapping: SamplingMap, quantum: float, out: Tensor) -> None:
        exact = _compute_sampling_positions(field, mapping, out)
        out[:] = (exact / quantum).round() * quantum if quantum else exact

    def compose(self, outer: Tensor, inner: Tensor, out: Tensor) -> None:
        out[:] = reference.compose(outer, inner)

    def invert(self, field: Tensor, targets: Tensor, out: Tensor) -> None:
        out[:] = reference.invert(field, targets)

    def convolve(self, source: Tensor, taps: SeparableKernel, border: BoundaryMode, out: Tensor) -> None:
        out[:] = reference.convolve(source, taps, border)

    def mse(self, fixed: Tensor, moved: Tensor, weight: Tensor | None, grad: Tensor | None) -> Tensor:
        return _evaluate_loss(lambda m: reference.mse(fixed, m, weight), moved, grad)

    def local_cc(
        self,
        fixed: Tensor,
        moved: Tensor,
        weight: Tensor | None,
        window: LocalCCParameters,
        grad: Tensor | None,
        scratch: Tensor,
    ) -> Tensor:
        return _evaluate_loss(lambda m: reference.local_cc(fixed, m, weight, window), moved, grad)

    def mutual_information(self, fixed: Tensor, moved: Tensor, weight: Tensor | None, grad: Tensor | None) -> Tensor:
        return _evaluate_loss(lambda m: reference.mutual_information(fixed, m, weight), moved, grad)

    def compute_mind_descriptor(
        self, source: Tensor, dilations: tuple[int, ...], taps: SeparableKernel, variance_floor: float, out: Tensor
    ) -> None:
        out[:] = reference.compute_mind_descriptor(source, dilations, taps, variance_floor)

    def diffusion(self, field: Tensor, axis_weights: tuple[float, ...], grad: Tensor | None) -> Tensor:
        return _evaluate_loss(lambda u: reference.diffusion(u, axis_weights), field, grad)

    def compute_displacement_gradient(self, moved: Tensor, grad: Tensor, out: Tensor) -> None:
        out[:] = reference.compute_displacement_gradient(moved, grad)

    def compute_affine_gradient(self, field_gradient: Tensor) -> Tensor:
        return reference.compute_affine_gradient(field_gradient)

    def apply_adam(self, grad: Tensor, first_moment: Tensor, second_moment: Tensor, step: AdamStep) -> None:
        grad[:], first_moment[:], second_moment[:] = reference.compute_adam_step(
            grad, first_moment, second_moment, step
        )

    def compute_jacobian_determinants(self, field: Tensor, out: Tensor) -> None:
        out[:] = reference.compute_jacobian_determinants(field)
