"""`networks.operations.Operations` on PyTorch tensors, with gradients and on any device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from voxwarp.kernels.reference import get_constant
from voxwarp.nn import conversion, convolution, functional

create_conv = convolution.Conv
create_field_conv = convolution.FieldConv
create_layer_list = nn.ModuleList
apply_layers = convolution.apply_layers
to_batch = conversion.to_batch
to_constant = get_constant
central_difference = functional.central_difference
compose = functional.compose
integrate = functional.integrate
resize_field = functional.resize_field


def register_buffer(network: nn.Module, name: str, shape: Sequence[int] | None) -> None:
    network.register_buffer(name, torch.zeros(*shape) if shape else None)


@contextmanager
def enter_inference(device: str) -> Iterator[None]:
    with torch.no_grad(), convolution.enable_mixed_precision(torch.device(device)):
        yield


def cast(x: Tensor, like: Tensor) -> Tensor:
    return x.to(like.dtype)


def stop_gradient(x: Tensor) -> Tensor:
    return x.detach()


def pad(x: Tensor, counts: Sequence[tuple[int, int]]) -> Tensor:
    return F.pad(x, [count for pair in counts[::-1] for count in pair])


def add_upsampled(x: Tensor, coarse: Tensor) -> Tensor:
    upsampled = convolution.upsample_nearest(coarse, x.shape[2:])
    return upsampled.add_(x) if x.is_cpu else upsampled + x  # On a CPU, allocating costs more than adding.


def average_pool(x: Tensor, stride: Sequence[int]) -> Tensor:
    return (F.avg_pool2d if x.ndim == 4 else F.avg_pool3d)(x, list(stride))


def softmax(logits: Tensor) -> Tensor:
    return logits.float().softmax(1)


def build_positions(corner: Sequence[Any], extent: Sequence[int], like: Tensor) -> Tensor:
    sizes = zip(corner, extent, like.shape[2:], strict=True)
    axes = [start + (torch.arange(size, device=like.device) + 0.5) * length / size for start, length, size in sizes]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))[None]


def sample_centred(volume: Tensor, positions: Tensor, cell_size: float) -> Tensor:
    scales = get_constant([2 / cell_size / size for size in volume.shape[1:]], positions)
    normalized = (positions.movedim(1, -1) * scales).flip(-1)
    return F.grid_sample(volume[None], normalized.to(volume.dtype), padding_mode="border", align_corners=False)


def warp(source: Tensor, field: Tensor) -> Tensor:
    return functional.warp(source, field, "edge")
