"""The `Backend` for NVIDIA GPUs: fused Triton kernels, with reference implementations for rare operations."""

from collections.abc import Callable
from typing import Any

from voxwarp.kernels.gpu import dice, filters, graphs, inversion, pointwise, sampling, similarity, stencils
from voxwarp.kernels.torch_backend import TorchBackend


class TritonBackend(TorchBackend):
    """A `GradientBackend` that replaces the frequently called methods of `TorchBackend` with Triton kernels."""

    warp = staticmethod(sampling.warp)
    warp_labels = staticmethod(sampling.warp_labels)
    compute_warp_field_gradient = staticmethod(sampling.compute_warp_field_gradient)
    accumulate_warp_source_gradient = staticmethod(sampling.accumulate_warp_source_gradient)
    compute_positions = staticmethod(sampling.compute_positions)
    compose = staticmethod(sampling.compose)
    invert = staticmethod(inversion.invert)
    convolve = staticmethod(filters.convolve)
    mse = staticmethod(similarity.mse)
    local_cc = staticmethod(similarity.local_cc)
    mutual_information = staticmethod(similarity.mutual_information)
    compute_label_sums = staticmethod(dice.compute_label_sums)
    compute_label_sums_gradient = staticmethod(dice.compute_label_sums_gradient)
    diffusion = staticmethod(stencils.diffusion)
    compute_displacement_gradient = staticmethod(stencils.compute_displacement_gradient)
    compute_jacobian_determinants = staticmethod(stencils.compute_jacobian_determinants)
    apply_adam = staticmethod(pointwise.apply_adam)
    compute_affine_gradient = staticmethod(pointwise.compute_affine_gradient)

    def capture_graph(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function` captured as a CUDA graph, or unchanged under Triton's CPU interpreter."""
        return graphs.capture_graph(function, self.device) if self.device.startswith("cuda") else function
