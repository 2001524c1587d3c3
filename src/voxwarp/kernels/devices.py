"""Selecting the backend for a device. The CPU's backend does not import torch."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from voxwarp.errors import ArgumentError, ResourceError, warn
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend
from voxwarp.runtime.extras import require_package
from voxwarp.runtime.threads import get_loaded_torch

Device = Any  # "auto", "cpu", "cuda", "cuda:N", or a torch.device

_USE_CPU = '`device="cpu"`'


def is_gpu(device: Device) -> bool:
    """Return whether `device` names a GPU. `auto` is the CPU, until the GPU's kernels have been measured on one."""
    name = str(device).lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,3})?", name):
        raise ArgumentError(f"`device`: {str(device)!r} is not known. Choose auto, cpu, cuda or cuda:N.")
    return name.startswith("cuda")


def list_visible_gpus(device: Device) -> list[int]:
    """Return the indices of the GPUs that `device` permits: one for `cuda:N`, and all for `cuda`."""
    require_package("torch", f'`device="{device}"`')
    import torch

    if not torch.backends.cuda.is_built():
        raise ResourceError(
            f'`device="{device}"`: this PyTorch was built without CUDA. Install a CUDA build, or use {_USE_CPU}.'
        )
    gpu_count = torch.cuda.device_count()
    index = str(device).partition(":")[2]
    if int(index or 0) >= gpu_count:
        visible = f"only {gpu_count} GPU{'s' * (gpu_count > 1)}, numbered from 0" if gpu_count else "no GPU"
        raise ResourceError(f'`device="{device}"`: PyTorch sees {visible}. Check nvidia-smi, or use {_USE_CPU}.')
    return [int(index)] if index else list(range(gpu_count))


def get_backend(device: Device) -> Backend:
    """Return the backend of `device`. Plain `cuda` is PyTorch's current GPU."""
    if not is_gpu(device):
        return cpu
    indices = list_visible_gpus(device)
    import torch

    return get_gpu_backend(f"cuda:{indices[0] if len(indices) == 1 else torch.cuda.current_device()}")


@cache
def get_gpu_backend(device: str) -> Backend:
    """Return the Triton backend or, where Triton cannot run, the reference implementations with a warning.

    Triton needs Linux, a recent GPU, and a C compiler for its launcher.
    """
    from voxwarp.kernels.torch_backend import TorchBackend

    fallback = TorchBackend(device)
    field = fallback.zeros((3, 2, 2, 2))
    try:
        from voxwarp.kernels.gpu import TritonBackend

        TritonBackend(device).compose(field, field, fallback.empty(field.shape))
    except Exception as error:
        cause_lines = str(error).strip().splitlines() or [type(error).__name__]
        warn(f"{device}: Triton does not run here ({cause_lines[-1][:120]}), so slower kernels are used.")
        return fallback
    return TritonBackend(device)


@contextmanager
def translate_gpu_memory_errors(*remedies: str) -> Iterator[None]:
    """Turn a GPU's out-of-memory error in the block into a `ResourceError` that suggests `remedies` and the CPU."""
    try:
        yield
    except RuntimeError as error:
        torch = get_loaded_torch()
        if torch and (isinstance(error, torch.OutOfMemoryError) or "CUDA error: out of memory" in str(error)):
            options = " or ".join([*remedies, _USE_CPU])
            raise ResourceError(
                f"`device`: the GPU is out of memory. Close other programs on it, or try {options}."
            ) from None
        raise


def get_free_memory(device: str) -> int:
    """Return the free memory of the GPU `device`, in bytes."""
    import torch

    return torch.cuda.mem_get_info(device)[0]
