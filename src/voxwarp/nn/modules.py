"""The layers and losses of the VoxelMorph paper as modules. `functional` defines what each computes."""

from typing import Literal

import torch
from torch import Tensor, nn

from voxwarp.arguments import require_choice
from voxwarp.errors import ArgumentError
from voxwarp.nn import functional
from voxwarp.nn.checks import check_axis_values, check_batches, check_field, check_number

LossMetric = Literal["cc", "mse"]

# The paper's λ and γ for each metric. It gives γ for MSE only, so that of LNCC has the same ratio to its λ.
PAPER_WEIGHTS = {"cc": (1.0, 0.5), "mse": (0.02, 0.01)}

_WINDOW_RADIUS = 4  # Of the paper's LNCC, in voxels


class Warp(nn.Module):
    """The spatial transformer (eq. 3): `Warp()(moving, field)`."""

    def __init__(self, border: functional.BorderName = "zeros") -> None:
        super().__init__()
        self.border = border

    def forward(self, source: Tensor, field: Tensor) -> Tensor:
        return functional.warp(source, field, self.border)


class Integrate(nn.Module):
    """The integration of a stationary velocity field to a displacement, by scaling and squaring."""

    def __init__(self, steps: int = 7) -> None:
        super().__init__()
        self.steps = steps

    def forward(self, velocity: Tensor) -> Tensor:
        return functional.integrate(velocity, self.steps)


class MSE(nn.Module):
    """The mean squared error (eq. 5). See `functional.mse`."""

    def forward(self, fixed: Tensor, moved: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.mse(fixed, moved, mask)


class LocalCC(nn.Module):
    """The negative local normalised cross-correlation (LNCC, eq. 6). See `functional.local_cc`."""

    def __init__(self, window: int | tuple[int, ...] = 9, eps: float = 1e-5) -> None:
        super().__init__()
        self.window = window
        self.eps = eps

    def forward(self, fixed: Tensor, moved: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.local_cc(fixed, moved, mask, self.window, self.eps)


class Diffusion(nn.Module):
    """The diffusion regulariser (eq. 7). See `functional.diffusion`."""

    def __init__(self, spacing: tuple[float, ...] | None = None) -> None:
        super().__init__()
        self.spacing = spacing

    def forward(self, field: Tensor) -> Tensor:
        return functional.diffusion(field, self.spacing)


class LabelDice(nn.Module):
    """The Dice loss (eq. 9) of label maps, which it warps itself: `LabelDice()(fixed_labels, moving_labels, field)`."""

    def forward(self, fixed: Tensor, moving: Tensor, field: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.label_dice(fixed, moving, field, mask)


class SoftDice(nn.Module):
    """The Dice loss (eq. 9) of soft labels that are already warped, with one channel for each structure."""

    def forward(self, fixed: Tensor, moved: Tensor, mask: Tensor | None = None) -> Tensor:
        return functional.soft_dice(fixed, moved, mask)


class RegistrationLoss(nn.Module):
    """The training loss (eq. 4, or with labels eq. 10): similarity + λ · diffusion + γ · Dice loss.

    Args:
        metric: The similarity: `"cc"` for LNCC (eq. 6), or `"mse"` (eq. 5).
        smoothness: The value of λ. By default the paper's.
        label_weight: The value of γ. By default the paper's.
        spacing: The voxel size along each axis, if they differ. The LNCC window then has one width in mm on all axes.
        mse_weight: The weight of an MSE term in addition to `metric`, which the paper does not have.
        label_count: A number above every label, if one is known. See `functional.label_dice`.
    """

    def __init__(
        self,
        metric: LossMetric = "cc",
        smoothness: float | None = None,
        label_weight: float | None = None,
        spacing: tuple[float, ...] | None = None,
        mse_weight: float = 0,
        label_count: int | None = None,
    ) -> None:
        super().__init__()
        require_choice("metric", metric, LossMetric)
        if spacing is not None:
            check_axis_values("spacing", spacing, (2, 3))
        self.mse_weight = mse_weight
        self.label_count = label_count
        self.smoothness = PAPER_WEIGHTS[metric][0] if smoothness is None else smoothness
        self.label_weight = PAPER_WEIGHTS[metric][1] if label_weight is None else label_weight
        window: int | tuple[int, ...] = 2 * _WINDOW_RADIUS + 1
        if spacing is not None:
            window = tuple(2 * round(_WINDOW_RADIUS * min(spacing) / size) + 1 for size in spacing)
        self.similarity = LocalCC(window) if metric == "cc" else MSE()
        self.diffusion = Diffusion(spacing)

    def forward(
        self, fixed: Tensor, moving: Tensor, field: Tensor, labels: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Return the loss of `field`. `labels` are the fixed and the moving label map, before warping."""
        if labels is not None and (isinstance(labels, Tensor) or len(labels) != 2):
            raise ArgumentError("labels: expected a pair of tensors, the fixed and the moving label map.")
        moved = functional.warp(moving, field)
        loss = self.similarity(fixed, moved) + self.smoothness * self.diffusion(field)
        if self.mse_weight:
            loss = loss + self.mse_weight * functional.mse(fixed, moved)
        if labels is None or not self.label_weight:
            return loss
        return loss + self.label_weight * functional.label_dice(*labels, field, None, self.label_count)


def optimize_pair(
    fixed: Tensor,
    moving: Tensor,
    loss: nn.Module | None = None,
    *,
    start: Tensor | None = None,
    steps: int = 300,
    rate: float = 0.3,
) -> Tensor:
    """Return the field that minimises `loss(fixed, moving, field)` for one pair, by Adam (eq. 2).

    This is for studying the training loss. `voxwarp.register` is much faster, and its fields do not fold.

    Args:
        fixed: The (B, C, *spatial) fixed image.
        moving: The (B, C, *spatial) moving image.
        loss: By default `RegistrationLoss()`.
        start: The initial field, such as a network's. By default zero.
        steps: The number of iterations.
        rate: The initial learning rate, in voxels. It decays linearly to zero.
    """
    check_batches(fixed=fixed, moving=moving)
    check_number("steps", steps, 0, integer=True)
    check_number("rate", rate, 0)
    if start is not None:
        check_field(start, "start", fixed=fixed)
    loss = loss or RegistrationLoss()
    field = fixed.new_zeros(len(fixed), fixed.ndim - 2, *fixed.shape[2:]) if start is None else start.detach().clone()
    field = field if field.is_floating_point() else field.float()
    optimizer = torch.optim.Adam([field.requires_grad_()], rate)
    with torch.enable_grad():
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = rate * (1 - step / steps)
            (field.grad,) = torch.autograd.grad(loss(fixed, moving, field), field)
            optimizer.step()
    return field.detach()
