"""Networks, layers and losses for PyTorch, over voxwarp's fused kernels.

Tensors are (B, C, *spatial), with two or three spatial axes. A field's channel k is the displacement along
spatial axis k, in voxels. For every loss, lower is better.
"""

# ruff: noqa: E402
from voxwarp.runtime.extras import require_package

require_package("torch", "voxwarp.nn")

from voxwarp.nn import functional
from voxwarp.nn.conversion import to_transform
from voxwarp.nn.convolution import Conv
from voxwarp.nn.modules import (
    MSE,
    Diffusion,
    Integrate,
    LabelDice,
    LocalCC,
    RegistrationLoss,
    SoftDice,
    Warp,
    optimize_pair,
)
from voxwarp.nn.networks import Pyramid, VoxelMorph

__all__ = [
    "MSE",
    "Conv",
    "Diffusion",
    "Integrate",
    "LabelDice",
    "LocalCC",
    "Pyramid",
    "RegistrationLoss",
    "SoftDice",
    "VoxelMorph",
    "Warp",
    "functional",
    "optimize_pair",
    "to_transform",
]
