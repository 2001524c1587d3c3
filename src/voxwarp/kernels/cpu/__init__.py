"""The `Backend` for the CPU: fused Numba kernels on NumPy arrays. This package never imports torch."""

import numpy as xp

from voxwarp.kernels.backend import capture_graph
from voxwarp.kernels.cpu.dice import compute_label_sums, compute_label_sums_gradient
from voxwarp.kernels.cpu.filters import convolve
from voxwarp.kernels.cpu.inversion import invert
from voxwarp.kernels.cpu.joint_histogram import mutual_information
from voxwarp.kernels.cpu.mind import compute_mind_descriptor
from voxwarp.kernels.cpu.pointwise import (
    apply_adam,
    compute_affine_gradient,
    copy_where,
    empty,
    rescale,
    sample_normal,
    to_device,
    to_host,
    zeros,
)
from voxwarp.kernels.cpu.sampling import compose, compute_positions, warp, warp_labels
from voxwarp.kernels.cpu.similarity import local_cc, mse
from voxwarp.kernels.cpu.spline import warp_cubic
from voxwarp.kernels.cpu.stencils import compute_displacement_gradient, compute_jacobian_determinants, diffusion
from voxwarp.kernels.cpu.warp_gradients import accumulate_warp_source_gradient, compute_warp_field_gradient

device = "cpu"

__all__ = [
    "accumulate_warp_source_gradient",
    "apply_adam",
    "capture_graph",
    "compose",
    "compute_affine_gradient",
    "compute_displacement_gradient",
    "compute_jacobian_determinants",
    "compute_label_sums",
    "compute_label_sums_gradient",
    "compute_mind_descriptor",
    "compute_positions",
    "compute_warp_field_gradient",
    "convolve",
    "copy_where",
    "device",
    "diffusion",
    "empty",
    "invert",
    "local_cc",
    "mse",
    "mutual_information",
    "rescale",
    "sample_normal",
    "to_device",
    "to_host",
    "warp",
    "warp_cubic",
    "warp_labels",
    "xp",
    "zeros",
]
