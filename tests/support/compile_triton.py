"""Compile each Triton kernel for an H100 (sm_90) with its launcher's arguments. This script needs no GPU."""

import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from voxwarp.kernels.backend import IDENTITY_MAP, AdamStep, BoundaryMode, LocalCCParameters
from voxwarp.kernels.gpu import TritonBackend

triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
compiled_kernels = set()


def create_compiling_launcher(function, grid):
    def launch(*arguments, **constants):
        assert function.warmup(*arguments, grid=grid, **constants).asm["cubin"]
        compiled_kernels.add(function.fn)

    return launch


triton.JITFunction.__getitem__ = create_compiling_launcher
gpu = TritonBackend()
image = torch.ones(1, 1, 5, 6)
field = torch.ones(3, 1, 5, 6)
field_2d = torch.ones(2, 1, 5, 6)
gpu.warp(image, None, IDENTITY_MAP, BoundaryMode.MISSING, image)
gpu.warp(image, field_2d, IDENTITY_MAP, BoundaryMode.ZERO, image)
gpu.compose(field, field, field)
gpu.compute_positions(field, IDENTITY_MAP, 0.5, field)
gpu.compute_warp_field_gradient(image, field_2d, IDENTITY_MAP, BoundaryMode.ZERO, image, field_2d)
gpu.accumulate_warp_source_gradient(None, IDENTITY_MAP, BoundaryMode.EDGE, image, image)
for flag in (False, True):
    gpu.warp_labels(image, field, IDENTITY_MAP, flag, image)
    optional_image = image if flag else None
    gpu.local_cc(
        image, image, optional_image, LocalCCParameters(radii=(0, 1, 2), zero_padded=flag), optional_image, field
    )
    gpu.mse(image, image, optional_image, optional_image)
    gpu.diffusion(image, (1, 1, 1), optional_image)
for border in (BoundaryMode.EDGE, BoundaryMode.MIRROR):
    gpu.convolve(image, (np.ones(1), np.ones(3), np.ones(1)), border, image)
gpu.mutual_information(image, image, None, image)
gpu.invert(field, field, field)
gpu.compute_displacement_gradient(image, image, field)
gpu.compute_jacobian_determinants(field, field_2d)
gpu.compute_affine_gradient(field)
gpu.apply_adam(
    field,
    field,
    image,
    AdamStep(step_number=torch.ones(1), learning_rate=1, epsilon=1, beta1=0.5, beta2=0.9, axis_scales=(1, 1, 1)),
)
gpu.compute_label_sums(image, image, field, 1)
gpu.compute_label_sums_gradient(image, image, field, torch.ones(3, 2), field)

modules = [module for name, module in sys.modules.items() if name.startswith("voxwarp.kernels.gpu.")]
functions = {
    function.fn for module in modules for function in vars(module).values() if isinstance(function, triton.JITFunction)
}
kernels = {
    function for function in functions if function.__name__.startswith("_") and "BLOCK" in function.__annotations__
}
assert kernels
print("never compiled:", sorted(function.__name__ for function in kernels - compiled_kernels))
