"""Warps and losses as functions.

The CPU and NVIDIA GPUs run fused kernels. Float64 and other devices run the reference implementations. Equation
numbers are those of the VoxelMorph paper (Balakrishnan et al., IEEE TMI 2019).

Tensors are (B, C, *spatial), with two or three spatial axes. A field's channel k is the displacement along
spatial axis k, in voxels: `moved[p] = moving[p + field[p]]`. For every loss, lower is better.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from voxwarp.arguments import require_choice
from voxwarp.errors import ArgumentError
from voxwarp.kernels import reference
from voxwarp.kernels.backend import IDENTITY_MAP, BoundaryMode, LocalCCParameters
from voxwarp.networks.blocks import build_resize_map
from voxwarp.nn import autograd
from voxwarp.nn.checks import (
    check_axis_values,
    check_batches,
    check_field,
    check_image_pair,
    check_mask,
    check_number,
)

BorderName = Literal["zeros", "edge"]

_BOUNDARY_MODES = {"zeros": BoundaryMode.ZERO, "edge": BoundaryMode.EDGE}
_MIN_DICE_DENOMINATOR = 1e-5
_MIN_MASK_SUM = 1e-12
_MAX_SQUARINGS = 32
_MAX_LABEL_COUNT = 2**24  # Labels are held in float32.
_MAX_DIRECT_LABEL_COUNT = 2**16  # Larger label values are not used as indices, but replaced by their ranks.


def _is_fused(*tensors: Tensor) -> bool:
    return all(tensor.dtype == torch.float32 and autograd.get_gradient_backend(tensor) for tensor in tensors)


def to_volumes(tensor: Tensor) -> Tensor:
    """Return a (B, C, D, H, W) view of a batch, in which a 2-D image is a volume with one slice."""
    if tensor.ndim not in (4, 5):
        raise ArgumentError(f"Expected shape (B, C, H, W) or (B, C, D, H, W), got {tuple(tensor.shape)}.")
    return tensor.unsqueeze(2) if tensor.ndim == 4 else tensor


def _promote_precision(tensor: Tensor) -> Tensor:
    """Return `tensor` in at least float32, which positions and sums of squares need."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _scale_components(field: Tensor, factors: Any) -> Tensor:
    """Return `field` with each of its channels multiplied by one of `factors`."""
    return field * reference.get_constant(factors, field).view(-1, *[1] * (field.ndim - 2))


def warp(source: Tensor, field: Tensor, border: BorderName = "zeros") -> Tensor:
    """Return `source` warped by `field`, with linear interpolation (the spatial transformer, eq. 3).

    Outside `source`, `border` selects zeros, as in the paper, or the nearest voxel of its edge.
    """
    check_field(field, source=source)
    require_choice("border", border, BorderName)
    boundary_mode = _BOUNDARY_MODES[border]
    volumes = _promote_precision(to_volumes(source))
    fields = _promote_precision(to_volumes(field))
    if _is_fused(volumes, fields):
        moved = autograd.Warp.apply(volumes, fields, IDENTITY_MAP, boundary_mode, fields.shape[2:])
    else:
        positions = (reference.compute_positions(sample_field, IDENTITY_MAP) for sample_field in fields)
        moved = torch.stack([reference.warp(*sample, boundary_mode) for sample in zip(volumes, positions, strict=True)])
    moved = moved.to(source.dtype) if source.is_floating_point() else moved
    return moved.reshape(*source.shape[:2], *field.shape[2:])


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    """Return the field for which `warp(image, result)` is `warp(warp(image, outer), inner)`."""
    check_field(outer, "outer", inner=inner)
    return inner + warp(outer, inner, "edge")


def integrate(velocity: Tensor, steps: int = 7) -> Tensor:
    """Return the displacement after unit time in a stationary velocity field, by scaling and `steps` squarings."""
    check_field(velocity, "velocity")
    check_number("steps", steps, 0, _MAX_SQUARINGS, integer=True)
    field = velocity / 2**steps
    for _ in range(steps):
        field = compose(field, field)
    return field


def resize_field(field: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return `field` resampled to the spatial `shape` over the same field of view, in voxels of that shape."""
    check_field(field)
    check_axis_values("shape", shape, [field.ndim - 2], integer=True)
    field = field if field.is_floating_point() else field.float()
    if field.shape[2:] == tuple(shape):
        return field
    ratios = np.divide(shape, field.shape[2:])
    scaled = _scale_components(field, ratios)
    if not _is_fused(field):
        return torch.nn.functional.interpolate(scaled, shape, mode="bilinear" if len(shape) == 2 else "trilinear")
    mapping = build_resize_map(ratios)
    resized = autograd.Warp.apply(to_volumes(scaled), None, mapping, BoundaryMode.EDGE, (1, *shape)[-3:])
    return resized.view(*field.shape[:2], *shape)


def central_difference(x: Tensor, axis: int) -> Tensor:
    """Return the next voxel minus the previous one along a spatial axis, with edge padding. It is not halved."""
    check_batches(x=x)
    check_number("axis", axis, 0, x.ndim - 3, integer=True)
    if _is_fused(promoted := _promote_precision(x)):
        return autograd.CentralDifference.apply(to_volumes(promoted), axis + 5 - x.ndim).view(x.shape).to(x.dtype)
    size = x.shape[2 + axis]
    indices = torch.arange(size, device=x.device)
    next_voxels = x.index_select(2 + axis, (indices + 1).clamp(max=size - 1))
    return next_voxels - x.index_select(2 + axis, (indices - 1).clamp(min=0))


def _compute_mean_similarity(
    fused_sum: Callable[..., Tensor],
    reference_sum: Callable[..., Tensor],
    fixed: Tensor,
    moved: Tensor,
    mask: Tensor | None,
    *parameters: LocalCCParameters,
) -> Tensor:
    """Return the masked mean of a loss, from its sum over a batch (`fused_sum`) or one sample (`reference_sum`)."""
    check_mask(mask, fixed)
    fixed = _promote_precision(to_volumes(fixed))
    moved = _promote_precision(to_volumes(moved))
    weight = None
    total_weight: Any = fixed.numel()
    if mask is not None:
        weight = to_volumes(mask.detach()).to(moved.dtype).expand(len(fixed), 1, *fixed.shape[2:])
        total_weight = (weight.sum() * fixed.shape[1]).clamp(min=_MIN_MASK_SUM)
    if _is_fused(fixed, moved):
        return fused_sum(fixed, moved, weight, *parameters) / total_weight
    samples = zip(fixed, moved, [None] * len(fixed) if weight is None else weight, strict=True)
    return torch.stack([reference_sum(*sample, *parameters) for sample in samples]).sum() / total_weight


def mse(fixed: Tensor, moved: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the mean squared error (eq. 5). A `mask` of shape (B, 1, *spatial) weights the mean."""
    check_image_pair(fixed, moved)
    return _compute_mean_similarity(autograd.SquaredError.apply, reference.mse, fixed, moved, mask)


def local_cc(
    fixed: Tensor,
    moved: Tensor,
    mask: Tensor | None = None,
    window: int | tuple[int, ...] = 9,
    eps: float = 1e-5,
) -> Tensor:
    """Return the negative mean of the squared local normalised cross-correlation (LNCC, eq. 6), from -1 to 0.

    Args:
        fixed: The fixed images.
        moved: The warped moving images.
        mask: (B, 1, *spatial) weights of the windows in the mean.
        window: The odd size of a window, for all axes or for each. As in the paper's code, it is padded with zeros.
        eps: The term that is added to the product of a window's two sums of squares. The default suits intensities
            of about 0 to 1.
    """
    check_image_pair(fixed, moved)
    check_number("eps", eps, 0)
    sizes: Any = tuple(window) if isinstance(window, Iterable) else (window,) * (fixed.ndim - 2)
    check_axis_values("window", sizes, [fixed.ndim - 2], integer=True)
    if any(size % 2 == 0 for size in sizes):
        raise ArgumentError(f"window: expected an odd size for each spatial axis, got {window}.")
    radii = tuple(size // 2 for size in (1, *sizes)[-3:])
    parameters = LocalCCParameters(radii=radii, product_floor=eps / math.prod(sizes) ** 2, zero_padded=True)
    return _compute_mean_similarity(autograd.LocalCorrelation.apply, reference.local_cc, fixed, moved, mask, parameters)


def diffusion(field: Tensor, spacing: tuple[float, ...] | None = None) -> Tensor:
    """Return the diffusion regulariser (eq. 7): the mean squared forward difference over voxels, components and axes.

    The paper sums, but its code averages, and its values of λ belong to the mean. With `spacing`, the size of a
    voxel along each axis, the differences are in mm per mm.
    """
    check_field(field)
    field = _promote_precision(field)
    shape = field.shape[2:]
    spacing = (1.0,) * len(shape) if spacing is None else spacing
    check_axis_values("spacing", spacing, [len(shape)])
    if len(set(spacing)) > 1:
        field = _scale_components(field, spacing) / spacing[0]
    axis_count = max(sum(size > 1 for size in shape), 1)
    axis_weights = [
        (spacing[0] / axis_spacing) ** 2 * size / max(size - 1, 1) / field.numel() / axis_count
        for size, axis_spacing in zip(shape, spacing, strict=True)
    ]
    volume_weights = (0.0, *axis_weights)[-3:]
    volumes = to_volumes(field)
    if _is_fused(volumes):
        return autograd.DiffusionPenalty.apply(volumes, volume_weights)
    return reference.diffusion(volumes.flatten(0, 1), volume_weights)


def soft_dice(fixed: Tensor, moved: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the negative mean Dice (eq. 9) over the channels. A channel that is empty in either map is excluded."""
    check_image_pair(fixed, moved)
    check_mask(mask, fixed, fixed.shape[1])
    weight = 1 if mask is None else mask
    fixed = _promote_precision(fixed)
    moved = _promote_precision(moved)
    sums = torch.stack([(term * weight).flatten(2).sum(2) for term in (fixed * moved, fixed, moved)], 1)
    return _compute_dice_loss(sums, (sums[:, 1] > 0) & (sums[:, 2] > 0))


def label_dice(
    fixed: Tensor,
    moving: Tensor,
    field: Tensor,
    mask: Tensor | None = None,
    label_count: int | None = None,
    volume_exponent: float = 0,
) -> Tensor:
    """Return the negative mean Dice (eq. 9) of two label maps, after `moving` is warped by `field`.

    It equals `soft_dice` of one channel for each label, but allocates no such channels. A structure that either map
    lacks counts as not labelled, and is excluded.

    Args:
        fixed: (B, 1, *spatial) integer labels. 0 is the background.
        moving: (B, 1, *spatial) integer labels, before warping.
        field: The displacement, with the spatial shape of `fixed`.
        mask: The voxels of `fixed` that count. A structure without any is excluded.
        label_count: A bound such that all labels are from 0 to below it. Giving it avoids synchronising a GPU.
        volume_exponent: Each structure is weighted by its volume in `fixed` to this power. The paper's is 0.
    """
    check_field(field, fixed=fixed, moving=moving)
    if fixed.shape[1:] != (1, *field.shape[2:]) or moving.shape[1] != 1:
        raise ArgumentError(
            f"fixed and moving: expected label maps of one channel, and fixed of the field's size "
            f"{tuple(field.shape[2:])}, got {tuple(fixed.shape)} and {tuple(moving.shape)}."
        )
    check_mask(mask, fixed)
    check_number("volume_exponent", volume_exponent, 0)
    field = _promote_precision(field)
    if mask is not None:
        fixed = fixed * (mask > 0)
        # Excluded voxels sample far outside the moving map, where there is no label.
        field = torch.where(mask > 0, field, -2.0 * max(*moving.shape[2:], *field.shape[2:]))
    if label_count is None:
        (fixed, moving), label_count = _encode_label_maps(fixed, moving)
    else:
        check_number("label_count", label_count, 1, _MAX_LABEL_COUNT, integer=True)
        fixed, moving = (labels.float().clamp(0, label_count - 1).nan_to_num_() for labels in (fixed, moving))
    volumes = (to_volumes(fixed), to_volumes(moving), to_volumes(field))
    if _is_fused(*volumes):
        sums = autograd.LabelSums.apply(*volumes, label_count)
    else:
        samples = zip(*volumes, strict=True)
        sums = torch.stack([reference.compute_label_sums(*sample, label_count) for sample in samples])
    fixed_volumes = sums[:, 1].detach()
    moving_volumes = torch.stack([torch.histc(labels, label_count, -0.5, label_count - 0.5) for labels in moving])
    return _compute_dice_loss(sums, ((fixed_volumes > 0) & (moving_volumes > 0)) * fixed_volumes**volume_exponent)


def _encode_label_maps(*label_maps: Tensor) -> tuple[list[Tensor], int]:
    """Return the maps as float32 indices, and a bound above those. Large or negative labels are replaced by ranks."""
    extremes = [
        float(extreme)
        for labels in label_maps
        for extreme in labels.to(torch.promote_types(labels.dtype, torch.uint8)).aminmax()
    ]
    has_fractions = any(labels.is_floating_point() and labels.frac().any() for labels in label_maps)
    if has_fractions or not all(map(math.isfinite, extremes)):
        raise ArgumentError(
            "fixed and moving: expected label maps of finite integers. For probabilities, use soft_dice."
        )
    if min(extremes) >= 0 and max(extremes) < _MAX_DIRECT_LABEL_COUNT:
        return [labels.float() for labels in label_maps], int(max(extremes)) + 1
    values = torch.cat([labels.unique() for labels in label_maps]).unique()
    ranks = [((torch.searchsorted(values, labels.contiguous()) + 1) * (labels != 0)).float() for labels in label_maps]
    return ranks, len(values) + 1


def _compute_dice_loss(sums: Tensor, weights: Tensor) -> Tensor:
    """Return the negative weighted mean Dice, from (B, 3, labels) sums: intersection, fixed and moved volume."""
    dice = 2 * sums[:, 0] / (sums[:, 1] + sums[:, 2]).clamp(min=_MIN_DICE_DENOMINATOR)
    return -((dice * weights).sum(1) / weights.sum(1).clamp(min=1)).mean()
