"""The reference implementation of each operation in PyTorch, against which every fused kernel is tested.

The functions are differentiable and support any device and floating-point dtype. Shapes, units and equation numbers are
those of `backend`. `p` is a (3, D, H, W) tensor of positions in source voxels.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from voxwarp.kernels.backend import (
    HISTOGRAM_BIN_COUNT,
    IDENTITY_MAP,
    INVERSION_TOLERANCE,
    INVERSION_TRUST_RADIUS,
    MAX_INTENSITY,
    MAX_INVERSION_STEPS,
    NEIGHBOUR_PAIRS,
    AdamStep,
    BoundaryMode,
    LocalCCParameters,
    SamplingMap,
    SeparableKernel,
    build_box_kernel,
    build_parzen_matrix,
)

AXES = (1, 2, 3)
_constant_collectors: dict[int, list[Tensor]] = {}


def get_constant(values: ArrayLike, like: Tensor) -> Tensor:
    """Return the small array `values` as a tensor with the dtype and device of `like`.

    The tensor is cached and copied asynchronously, so the host never synchronises with the device.
    """
    array = np.asarray(values, np.float64)
    tensor = _constant(array.tobytes(), array.shape, like.dtype, like.device)
    for collected in list(_constant_collectors.values()):
        collected.append(tensor)
    return tensor


@contextmanager
def collect_constants() -> Iterator[list[Tensor]]:
    """Yield a list that collects the results of `get_constant` in all threads, including autograd's own."""
    collected: list[Tensor] = []
    _constant_collectors[id(collected)] = collected
    try:
        yield collected
    finally:
        del _constant_collectors[id(collected)]


@lru_cache(maxsize=4096)
def _constant(values: bytes, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Autograd cannot use a tensor that was created in inference mode.
        return torch.tensor(np.frombuffer(values).reshape(shape), dtype=dtype).to(device, non_blocking=True)


def build_voxel_indices(shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Return the (3, D, H, W) voxel indices of `shape`, with the dtype and device of `like`."""
    ranges = [torch.arange(n, dtype=like.dtype, device=like.device) for n in shape]
    return torch.stack(torch.meshgrid(*ranges, indexing="ij"))


def compute_positions(field: Tensor, mapping: SamplingMap) -> Tensor:
    """Return the sampling position of each voxel. A two-channel `field` has no component along the first axis."""
    matrix = get_constant(np.hstack([mapping.points, mapping.vectors[:, -len(field) :]]), field)[..., None, None, None]
    terms = [*build_voxel_indices(field.shape[1:], field), 1, *field]
    # A matrix product is avoided because autocast would round it to 8 significant bits.
    return sum((matrix[:, k] * term for k, term in enumerate(terms)), field.new_zeros(()))


def _get_spatial_shape(source: Tensor, like: Tensor) -> Tensor:
    return get_constant(source.shape[1:], like)[:, None, None, None]


def _is_inside(source: Tensor, p: Tensor) -> Tensor:
    return ((p >= -0.5) & (p < _get_spatial_shape(source, p) - 0.5)).all(0)


def _clamp_positions(source: Tensor, p: Tensor) -> Tensor:
    return torch.minimum(p.nan_to_num().clamp(min=0), _get_spatial_shape(source, p) - 1)


def _gather_voxels(source: Tensor, voxels: Tensor) -> Tensor:
    z, y, x = _clamp_positions(source, voxels).long()
    return source[:, z, y, x]


def gather_corners(source: Tensor, p: Tensor, zero_padded: bool) -> list[tuple[Tensor, Tensor]]:
    """Return the value and the trilinear weight (eq. 3) of each of the eight voxels around `p`.

    With `zero_padded`, voxels outside `source` have zero weight. Otherwise edge voxels are replicated.
    """
    sizes = _get_spatial_shape(source, p)
    p = p if zero_padded else _clamp_positions(source, p)
    low = p.detach().floor() if zero_padded else torch.minimum(p.detach().floor(), (sizes - 2).clamp(min=0))
    samples = []
    for upper in itertools.product((0, 1), repeat=3):
        offset = get_constant(upper, p)[:, None, None, None]
        q = low + offset
        weight = torch.where(offset > 0, p - low, 1 - (p - low)) * ((q >= 0) & (q < sizes))
        samples.append((_gather_voxels(source, q), weight[0] * weight[1] * weight[2]))
    return samples


def warp(source: Tensor, p: Tensor, border: BoundaryMode) -> Tensor:
    """Return `source` interpolated trilinearly at `p` (spatial transformer, eq. 3)."""
    moved = torch.stack(
        [value * weight for value, weight in gather_corners(source, p, border == BoundaryMode.ZERO)]
    ).sum(0)
    if border in (BoundaryMode.ITK, BoundaryMode.MISSING):
        return torch.where(_is_inside(source, p), moved, 0 if border == BoundaryMode.ITK else math.nan)
    return moved


def warp_labels(source: Tensor, p: Tensor, vote: bool) -> Tensor:
    """Return the label with the largest total trilinear weight at `p` or, without `vote`, the nearest label."""
    if vote:
        labels, weights = (torch.stack(part) for part in zip(*gather_corners(source, p, False), strict=True))
        votes = torch.stack([((labels == label)[:, 0] * weights).sum(0) for label in labels])
        selected_labels = labels[:, 0].gather(0, votes.argmax(0, keepdim=True))
    else:
        selected_labels = _gather_voxels(source, (p + 0.5).floor())
    return torch.where(_is_inside(source, p), selected_labels, 0)


def warp_cubic(spline: Tensor, p: Tensor) -> Tensor:
    """Return the cubic B-spline with the mirrored coefficients `spline` at `p`, and 0 outside the volume."""
    last_index = _get_spatial_shape(spline, p) - 1
    value = torch.zeros_like(p[:1])
    for offset in itertools.product((-1, 0, 1, 2), repeat=3):
        q = p.floor() + get_constant(offset, p)[:, None, None, None]
        t = (p - q).abs()
        weight = torch.where(t < 1, 2 / 3 - t**2 + t**3 / 2, (2 - t) ** 3 / 6)
        value = value + _gather_voxels(spline, (last_index - (last_index - q.abs()).abs()).abs()) * weight.prod(0)
    return torch.where(_is_inside(spline, p), value, 0)


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    """Return the field that applies `inner` and then `outer`."""
    return inner + warp(outer, compute_positions(inner, IDENTITY_MAP), BoundaryMode.EDGE)


@torch.inference_mode(False)
@torch.enable_grad()
def invert(field: Tensor, targets: Tensor) -> Tensor:
    """Solve `p + field(p) = target` by Newton's method, with a trust radius that shrinks if the error increases."""
    p = targets.clone()
    best = targets
    trust_radius = torch.full_like(targets[0], INVERSION_TRUST_RADIUS)
    min_error = previous_error = torch.full_like(trust_radius, math.inf)
    for _ in range(MAX_INVERSION_STEPS):
        mapped = p.requires_grad_() + warp(field, p, BoundaryMode.EDGE)
        a, b, c = (torch.autograd.grad(component.sum(), p, retain_graph=True)[0] for component in mapped)
        p = p.detach()
        residual = targets - mapped.detach()
        error = residual.square().sum(0)
        best = torch.where(error < min_error, p, best)
        min_error = torch.fmin(error, min_error)
        if min_error.max() <= INVERSION_TOLERANCE:
            break
        adjugate = torch.stack([torch.linalg.cross(*pair, dim=0) for pair in ((b, c), (c, a), (a, b))])
        determinant = (a * adjugate[0]).sum(0)
        step = torch.where(determinant > 1e-3, (adjugate * residual[:, None]).sum(0) / determinant, residual)
        step_length = step.square().sum(0).sqrt() + 1e-12
        trust_radius = torch.where(
            error < previous_error,
            (1.3 * trust_radius).clamp(max=INVERSION_TRUST_RADIUS),
            torch.minimum(trust_radius, step_length) / 2,
        )
        p = p + step * (trust_radius / step_length).clamp(max=1)
        previous_error = error
    return best


def convolve(source: Tensor, taps: SeparableKernel, border: BoundaryMode) -> Tensor:
    """Return each channel of `source` correlated with the separable kernel `taps`."""
    for axis, weights in zip(AXES, taps, strict=True):
        size = source.shape[axis]
        radius = len(weights) // 2
        indices = torch.arange(-radius, size + radius, device=source.device)
        if border == BoundaryMode.MIRROR:
            indices = size - 1 - (indices % max(2 * size - 2, 1) - size + 1).abs()
        padded = source.index_select(axis, indices.clamp(0, size - 1))
        if border == BoundaryMode.ZERO:
            padded = padded.masked_fill(((indices < 0) | (indices >= size)).view(-1, *[1] * (3 - axis)), 0)
        source = sum((padded.narrow(axis, k, size) * float(w) for k, w in enumerate(weights)), source.new_zeros(()))
    return source


def _mask_missing_voxels(fixed: Tensor, moved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return both images and a validity mask of ones. All three are 0 where either image is NaN."""
    valid = ~(fixed + moved).isnan()
    return torch.where(valid, fixed, 0), torch.where(valid, moved, 0), valid.to(fixed.dtype)


def mse(fixed: Tensor, moved: Tensor, weight: Tensor | None) -> Tensor:
    """Return the weighted squared error (MSE, eq. 5), summed over voxels and channels."""
    f, m, _ = _mask_missing_voxels(fixed, moved)
    return ((f - m).square() * (1 if weight is None else weight)).sum()


def local_cc(fixed: Tensor, moved: Tensor, weight: Tensor | None, window: LocalCCParameters) -> Tensor:
    """Return the negative LNCC (eq. 6), summed over voxels. Windows exclude voxels that are NaN in either image."""
    f, m, valid = _mask_missing_voxels(fixed, moved)
    taps = build_box_kernel(window.radii)
    count = math.prod(map(len, taps)) if window.zero_padded else convolve(valid, taps, BoundaryMode.ZERO).clamp(min=1)
    mean_f, mean_m, ff, mm, fm = (convolve(v, taps, BoundaryMode.ZERO) / count for v in (f, m, f * f, m * m, f * m))
    var_f = (ff - mean_f**2).clamp(min=0) + window.variance_floor
    var_m = (mm - mean_m**2).clamp(min=0) + window.variance_floor
    squared_covariance = (fm - mean_f * mean_m) ** 2
    # In a constant window, rounding can violate the Cauchy-Schwarz bound on the covariance.
    cc = torch.where(
        squared_covariance <= 1.01 * var_f * var_m, squared_covariance / (var_f * var_m + window.product_floor), 0
    )
    return -(cc * valid * (1 if weight is None else weight)).sum()


def mutual_information(fixed: Tensor, moved: Tensor, weight: Tensor | None) -> Tensor:
    """Return the negative mutual information times the total voxel weight.

    The joint histogram is filled with bilinear weights and then smoothed with a Parzen window.
    """
    f, m, valid = _mask_missing_voxels(fixed, moved)
    f, m = (
        (values.flatten() * (HISTOGRAM_BIN_COUNT - 1) / MAX_INTENSITY).clamp(0, HISTOGRAM_BIN_COUNT - 1)
        for values in (f, m)
    )
    row, column = (values.detach().floor().clamp(max=HISTOGRAM_BIN_COUNT - 2) for values in (f, m))
    counts = f.new_zeros(HISTOGRAM_BIN_COUNT**2)
    voxel_weights = (valid * (1 if weight is None else weight)).flatten()
    for row_offset, column_offset in itertools.product((0, 1), repeat=2):
        contribution = (
            voxel_weights * (f - row if row_offset else 1 - f + row) * (m - column if column_offset else 1 - m + column)
        )
        counts = counts.index_add(
            0, ((row + row_offset) * HISTOGRAM_BIN_COUNT + column + column_offset).long(), contribution
        )
    smoothing = get_constant(build_parzen_matrix(), f)
    joint = smoothing @ counts.view(HISTOGRAM_BIN_COUNT, HISTOGRAM_BIN_COUNT) @ smoothing.T + 1e-6
    return -(joint * (joint * joint.sum() / torch.outer(joint.sum(1), joint.sum(0))).log()).sum()


def compute_mind_descriptor(
    source: Tensor, dilations: tuple[int, ...], taps: SeparableKernel, variance_floor: float
) -> Tensor:
    """Return the MIND-SSC descriptor (Heinrich et al., MICCAI 2013) of `source`.

    Unlike the paper, it uses (1 + d/2)⁻² for exp(-d), and adds `variance_floor` to the local variance.
    """

    def gather_neighbours(axis: int, sign: int) -> Tensor:
        indices = torch.arange(source.shape[axis + 1], device=source.device)
        shifted_indices = indices + sign * dilations[axis]
        return source.index_select(
            axis + 1, torch.where((shifted_indices >= 0) & (shifted_indices < len(indices)), shifted_indices, indices)
        )

    differences = torch.cat([gather_neighbours(a, s) - gather_neighbours(b, t) for a, s, b, t in NEIGHBOUR_PAIRS])
    distances = convolve(differences.square(), taps, BoundaryMode.EDGE)
    distances = distances - distances.amin(0)
    return (1 + distances / (distances.mean(0) + variance_floor) / 2) ** -2


def compute_label_sums(fixed: Tensor, moving: Tensor, field: Tensor, label_count: int) -> Tensor:
    """Return the overlap, fixed volume and moved volume of the soft Dice loss (eq. 8) for each label.

    The result has shape (3, `label_count`), with zeros for label 0.
    """
    fixed_labels = fixed.long().flatten()
    zeros = field.new_zeros(label_count)
    overlap = zeros
    moved = zeros
    for labels, weight in gather_corners(moving, compute_positions(field, IDENTITY_MAP), zero_padded=True):
        moving_labels = labels.long().flatten()
        overlap = overlap.index_add(0, moving_labels, weight.flatten() * (moving_labels == fixed_labels))
        moved = moved.index_add(0, moving_labels, weight.flatten())
    sums = torch.stack([overlap, zeros.index_add(0, fixed_labels, field.new_ones(len(fixed_labels))), moved])
    return sums * (torch.arange(label_count, device=field.device) > 0)


def diffusion(field: Tensor, axis_weights: tuple[float, ...]) -> Tensor:
    """Return the diffusion regulariser (eq. 7): the sum of squared forward differences, weighted per axis."""
    terms = [field.diff(dim=axis).square().sum() * weight for axis, weight in zip(AXES, axis_weights, strict=True)]
    return torch.stack(terms).sum()


def compute_finite_differences(volume: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the central, forward and backward differences of `volume`, each of shape (C, 3, D, H, W).

    Where one neighbour is missing, the difference on the opposite side replaces it.
    """
    forward_differences = []
    backward_differences = []
    for axis in AXES:
        outside = torch.full_like(volume.narrow(axis, 0, 1), math.nan)
        forward, backward = volume.diff(dim=axis, append=outside), volume.diff(dim=axis, prepend=outside)
        forward_differences.append(torch.where(forward.isnan(), backward, forward).nan_to_num())
        backward_differences.append(torch.where(backward.isnan(), forward, backward).nan_to_num())
    forward, backward = torch.stack(forward_differences, 1), torch.stack(backward_differences, 1)
    return (forward + backward) / 2, forward, backward


def compute_displacement_gradient(moved: Tensor, grad: Tensor) -> Tensor:
    """Return the loss gradient with respect to each voxel's displacement, given `grad` with respect to `moved`."""
    return (compute_finite_differences(moved)[0] * grad[:, None]).sum(0)


def compute_affine_gradient(field_gradient: Tensor) -> Tensor:
    """Return the (3, 4) sum over voxels p of `outer(field_gradient(p), (p, 1))`, in float64."""
    voxels = torch.cat(
        [build_voxel_indices(field_gradient.shape[1:], field_gradient), torch.ones_like(field_gradient[:1])]
    )
    return field_gradient.flatten(1).double() @ voxels.flatten(1).double().T


def compute_jacobian_determinants(field: Tensor) -> Tensor:
    """Return det(I + ∇u) by central differences, and its minimum over central, forward and backward differences."""
    matrices = (s + get_constant(np.eye(3), field)[..., None, None, None] for s in compute_finite_differences(field))
    determinants = torch.stack([(a * torch.linalg.cross(b, c, dim=0)).sum(0) for a, b, c in matrices])
    return torch.stack([determinants[0], determinants.amin(0)])


def compute_adam_step(
    grad: Tensor, first_moment: Tensor, second_moment: Tensor, step: AdamStep
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the Adam update in voxels, and the new first and second moments.

    The moments are those of the gradient in a unit of length that all axes share.
    """
    scales = get_constant(step.axis_scales, grad)[:, None, None, None]
    first_moment = torch.lerp(grad * scales, first_moment, step.beta1)
    second_moment = torch.lerp((grad * scales).square().sum(0, keepdim=True), second_moment, step.beta2)
    denominator = (second_moment / (1 - step.beta2**step.step_number)).sqrt() + step.epsilon
    return (
        -step.learning_rate * scales * first_moment / (1 - step.beta1**step.step_number) / denominator,
        first_moment,
        second_moment,
    )
