"""Argument checks for `voxwarp.nn`. The fused kernels do not check bounds, so these run before them.

They read only shapes, data types and devices, so they never synchronise with a GPU.
"""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from voxwarp.arguments import require_type, to_positive_float
from voxwarp.errors import ArgumentError


def check_batches(**tensors: Tensor) -> None:
    """Require real, non-empty (B, C, *spatial) tensors with the same device, batch size and number of axes."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        require_type(name, tensor, Tensor, "a torch.Tensor")
        if tensor.ndim not in (4, 5) or 0 in tensor.shape or tensor.is_complex():
            raise ArgumentError(
                f"{name}: expected a real, non-empty tensor of shape (B, C, H, W) or (B, C, D, H, W), "
                f"got {tensor.dtype} of shape {tuple(tensor.shape)}."
            )
        if tensor.ndim != first.ndim or len(tensor) != len(first) or tensor.device != first.device:
            raise ArgumentError(
                f"{name}: expected the batch size, number of axes and device of {first_name}, which is "
                f"{tuple(first.shape)} on {first.device}, got {tuple(tensor.shape)} on {tensor.device}."
            )


def check_field(field: Tensor, name: str = "field", **images: Tensor) -> None:
    """Require a field with one channel for each spatial axis. `images` may have another spatial size."""
    check_batches(**{name: field}, **images)
    if field.shape[1] != field.ndim - 2:
        raise ArgumentError(
            f"{name}: expected a channel for each spatial axis, as in (B, 2, H, W) or (B, 3, D, H, W), "
            f"got shape {tuple(field.shape)}."
        )


def check_image_pair(fixed: Tensor, moved: Tensor) -> None:
    """Require two batches of one shape."""
    check_batches(fixed=fixed, moved=moved)
    if fixed.shape != moved.shape:
        raise ArgumentError(f"fixed and moved: expected one shape, got {tuple(fixed.shape)} and {tuple(moved.shape)}.")


def check_mask(mask: Tensor | None, image: Tensor, channel_count: int = 1) -> None:
    """Require a mask with the axes of `image`, which broadcasts to its shape with `channel_count` channels."""
    if mask is None:
        return
    check_batches(mask=mask)
    shape = (len(image), channel_count, *image.shape[2:])
    sizes = zip(mask.shape, shape, strict=True)
    is_broadcastable = mask.ndim == image.ndim and all(size in (1, expected) for size, expected in sizes)
    if not is_broadcastable or mask.device != image.device:
        raise ArgumentError(
            f"mask: expected shape {shape} on {image.device}, got {tuple(mask.shape)} on {mask.device}."
        )


def check_number(name: str, value: Any, minimum: float, maximum: float = math.inf, *, integer: bool = False) -> None:
    """Require a finite number from `minimum` to `maximum`."""
    has_type = isinstance(value, Integral if integer else Real) and not isinstance(value, bool)
    if not (has_type and minimum <= value <= maximum and value < math.inf):
        bounds = f"of {minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ArgumentError(
            f"{name}: expected {'an integer' if integer else 'a finite number'} {bounds}, got {value!r}."
        )


def check_axis_values(name: str, values: Any, axis_counts: Collection[int], *, integer: bool = False) -> None:
    """Require one positive number for each spatial axis, of which there are one of `axis_counts`."""
    if not isinstance(values, Collection) or len(values) not in axis_counts:
        counts = " or ".join(map(str, axis_counts))
        raise ArgumentError(f"{name}: expected {counts} values, one for each spatial axis, got {values!r}.")
    for value in values:
        check_number(name, value, 0, integer=integer)
        to_positive_float(name, value, "one above 0 for each spatial axis")
