"""Declaration and launch of Triton kernels. With TRITON_INTERPRET=1 they run in the slow CPU interpreter."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from voxwarp.kernels.backend import FloatArray, SamplingMap
from voxwarp.kernels.reference import get_constant

# Triton evaluates annotations and recognises only its own types, so these are not `type` statements.
# A `Pointer` addresses float32. A `Block` holds one value per voxel of a program, or is a tuple of blocks.
Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

BLOCK = 256


def inline(function: Callable[..., Any]) -> Any:
    """Compile `function` as a device function that kernels can call."""
    return triton.jit(function)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` as a kernel that is not specialised on its `int` parameters.

    Specialisation would recompile the kernel for each new image shape.
    """
    size_parameters = [name for name, annotation in function.__annotations__.items() if annotation is int]
    return triton.jit(function, do_not_specialize=size_parameters)


def count_programs(volume: Tensor) -> int:
    """Return the number of programs of `BLOCK` voxels that cover one channel of `volume`."""
    return -(-volume.shape[1:].numel() // BLOCK)


def launch_over_voxels(function: Any, volume: Tensor, *arguments: Any, channels: int = 1, **constants: Any) -> None:
    """Launch `function(*arguments, depth, height, width)` over the voxels of `volume`, `channels` times.

    `constants` are passed as compile-time parameters. The second grid axis is the channel index.
    """
    if not all(argument.is_contiguous() for argument in arguments if isinstance(argument, Tensor)):
        raise ValueError("Every tensor argument of a Triton kernel must be contiguous.")
    with torch.cuda.device(volume.device if volume.is_cuda else -1):
        function[count_programs(volume), channels](*arguments, *volume.shape[1:], **constants, BLOCK=BLOCK)


def _stack_rows(mapping: SamplingMap) -> FloatArray:
    return np.concatenate([mapping.points, mapping.vectors], 1, dtype=np.float32)


@dataclass(frozen=True, eq=False)
class DeviceMapping:
    """A `SamplingMap` in device memory, which lets a captured graph be replayed with another matrix."""

    rows: Tensor  # This is the (3, 7) matrix `[points, vectors]`.

    @classmethod
    def from_mapping(cls, mapping: SamplingMap, device: str) -> "DeviceMapping":
        """Copy `mapping` to `device` asynchronously."""
        return cls(torch.from_numpy(_stack_rows(mapping)).to(device, non_blocking=True))

    def assign(self, mapping: SamplingMap) -> None:
        """Overwrite the matrix with `mapping`, keeping its device address."""
        self.rows.copy_(torch.from_numpy(_stack_rows(mapping)), non_blocking=True)


def pack_sampling_map(mapping: SamplingMap | DeviceMapping, like: Tensor) -> Tensor:
    """Return the (3, 7) matrix `[points, vectors]` of `mapping`, on the device of `like`."""
    return mapping.rows if isinstance(mapping, DeviceMapping) else get_constant(_stack_rows(mapping), like)


def count_components(field: Tensor | None) -> int:
    """Return the number of channels of `field`, or 0 for None."""
    return 0 if field is None else len(field)
