"""The interface between devices: every operation that reads or writes a volume.

A volume is a contiguous float32 array of shape (C, D, H, W), and a 2-D image has D = 1. A field is a volume whose
channel k is the displacement along array axis k, in voxels. NaN marks a missing voxel. Results are written to `out`,
which must not overlap an input. The `reference` module specifies each operation. Equation numbers refer to Balakrishnan
et al., IEEE TMI 2019.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from enum import IntEnum
from functools import cache
from importlib import import_module
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

# This is the backend's array type. Each one supports NumPy's slicing and arithmetic.
type DeviceArray = Any
type Scalar = Any  # A scalar stays on the device until `float()` is called on it.
type FloatArray = NDArray[np.floating[Any]]
type SeparableKernel = tuple[FloatArray, ...]  # A separable kernel has one odd-length weight vector per axis.


MAX_INTENSITY = 1.5  # Normalised intensities lie from 0 to this value, with the brightest tissue at 1.
HISTOGRAM_BIN_COUNT = 48  # The joint histogram has this many bins per axis over that range.
# Each entry is (axis, sign, axis, sign) for one of the twelve pairs of a voxel's six neighbours that share an edge.
NEIGHBOUR_PAIRS = tuple((a, s, b, t) for a, b in ((0, 1), (0, 2), (1, 2)) for s in (-1, 1) for t in (-1, 1))

# Newton's method for field inversion has a tolerance on the squared residual (voxels²), a maximum step length (voxels)
# and an iteration limit.
INVERSION_TOLERANCE = 1e-7
INVERSION_TRUST_RADIUS = 4.0
MAX_INVERSION_STEPS = 80


class BoundaryMode(IntEnum):
    """The values that a volume takes beyond its outermost voxel centres."""

    ZERO = 0  # The volume is padded with zeros, as in the spatial transformer (eq. 3).
    EDGE = 1  # Edge voxels are replicated indefinitely.
    MIRROR = 2  # The volume is reflected about its outermost voxel centres. Only filters support this.
    ITK = 3  # Edge voxels extend half a voxel, followed by 0. Only sampling supports this.
    MISSING = 4  # Edge voxels extend half a voxel, followed by NaN. Only sampling supports this.


@dataclass(frozen=True, eq=False)
class SamplingMap:
    """The map from output voxel p with displacement u to the source position `points @ (p, 1) + vectors @ u`."""

    points: FloatArray  # (3, 4)
    vectors: FloatArray  # (3, 3)

    @classmethod
    def from_matrix(cls, matrix: FloatArray) -> "SamplingMap":
        """Return the map to `matrix @ (p + u, 1)`, for a (3, 4) or (4, 4) `matrix` in voxel units."""
        return cls(matrix[:3], matrix[:3, :3])


IDENTITY_MAP = SamplingMap.from_matrix(np.eye(4))


@dataclass(frozen=True, kw_only=True)
class LocalCCParameters:
    """The window radii of LNCC in voxels, and the constants a and b in cov² / ((var f + a)(var m + a) + b)."""

    radii: tuple[int, ...]
    variance_floor: float = 0.0  # a
    product_floor: float = 0.0  # b
    # If true, voxels outside the volume count as zeros, as in the paper. Otherwise they are excluded.
    zero_padded: bool = False


@dataclass(frozen=True, kw_only=True)
class AdamStep:
    """The parameters of one Adam step on a field. The components of a voxel share one second moment."""

    # This one-element array counts from 1. It is on the device, so that a captured graph can increment it.
    step_number: DeviceArray
    learning_rate: float
    epsilon: float
    beta1: float
    beta2: float
    axis_scales: tuple[float, ...]  # Each entry is the common unit of length, in voxels of one axis.


def get_namespace(array: Any) -> Any:
    """Return NumPy for an array and PyTorch for a tensor, for the functions that have the same API in both."""
    return np if isinstance(array, np.ndarray) else import_module("torch")


def build_gaussian_kernel(sigmas: FloatArray) -> SeparableKernel:
    """Return a normalised Gaussian kernel with standard deviations `sigmas` in voxels, one per axis.

    A standard deviation below about 0.3 voxels gives the identity along its axis.
    """
    taps = []
    for sigma in sigmas:
        radius = int(2.5 * sigma + 0.3)
        weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / max(sigma, 0.1)) ** 2)
        taps.append(weights / weights.sum())
    return tuple(taps)


@cache
def build_parzen_matrix() -> FloatArray:
    """Return the matrix of a Gaussian Parzen window (sigma = 1 bin) that preserves a histogram's total."""
    weights = np.exp(-0.5 * np.subtract.outer(np.arange(HISTOGRAM_BIN_COUNT), np.arange(HISTOGRAM_BIN_COUNT)) ** 2)
    return weights / weights.sum(0)


def compute_mutual_information(counts: Any, smoothing: Any, log: Callable[[Any], Any]) -> tuple[Scalar, Any]:
    """Return the negative mutual information times the sample count, and its gradient with respect to `counts`.

    `counts` is the joint histogram, `smoothing` the Parzen matrix, and `log` the logarithm of their array library.
    """
    joint = smoothing @ counts @ smoothing.T + 1e-6
    log_ratio = log(joint * joint.sum() / (joint.sum(1)[:, None] * joint.sum(0)))
    return -(joint * log_ratio).sum(), -smoothing.T @ log_ratio @ smoothing


def build_box_kernel(radii: tuple[int, ...]) -> SeparableKernel:
    """Return the unnormalised kernel that sums a window with the given `radii` in voxels."""
    return tuple(np.ones(2 * radius + 1) for radius in radii)


def capture_graph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` unchanged, which implements `Backend.capture_graph` on devices without graphs."""
    return function


class Backend(Hashable, Protocol):
    """The operations on volumes that every device implements."""

    @property
    def device(self) -> str:
        """The device name in PyTorch's notation, such as "cpu" or "cuda:0"."""

    @property
    def xp(self) -> Any:
        """The array library, NumPy or PyTorch, for small computations that have the same API in both."""

    def empty(self, shape: tuple[int, ...]) -> DeviceArray:
        """Return an uninitialised float32 array of `shape` on the device."""

    def zeros(self, shape: tuple[int, ...]) -> DeviceArray:
        """Return a float32 array of zeros of `shape` on the device."""

    def to_device(self, array: Any) -> DeviceArray:
        """Return an array or tensor as a contiguous float32 device array, which may share memory with `array`."""

    def to_host(self, volume: DeviceArray) -> NDArray[Any]:
        """Return `volume` as a NumPy array, which may share memory with it."""

    def sample_normal(self, shape: tuple[int, ...], rng: np.random.Generator) -> DeviceArray:
        """Return standard normal samples of `shape`, seeded by `rng`. The values differ between backends."""

    def capture_graph(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return `function`, captured as a CUDA graph and replayed if the device supports that.

        `function` may read and write only volumes, and returns a volume or None. Between calls, the values of its
        volume arguments may change, as may a `SamplingMap` that it passes to `warp`. Any other change captures a new
        graph.
        """

    def copy_where(self, out: DeviceArray, values: DeviceArray, mask: DeviceArray) -> None:
        """Copy `values` into `out` where the boolean `mask` is true."""

    def rescale(self, source: DeviceArray, low: float, high: float, ceiling: float, out: DeviceArray) -> None:
        """Map intensity `low` to 0 and `high` to 1, and clip to [0, `ceiling`]. `out` may be `source`."""

    def warp(
        self,
        source: DeviceArray,
        field: DeviceArray | None,
        mapping: SamplingMap,
        border: BoundaryMode,
        out: DeviceArray,
    ) -> None:
        """Interpolate `source` trilinearly at the positions of `mapping` and `field` (spatial transformer, eq. 3).

        `field` has the spatial shape of `out`, and None means zero displacement.
        """

    def warp_cubic(
        self, spline: DeviceArray, field: DeviceArray | None, mapping: SamplingMap, out: DeviceArray
    ) -> None:
        """Evaluate the cubic B-spline coefficients `spline` at the positions of `warp`, with `BoundaryMode.ITK`."""

    def warp_labels(
        self, source: DeviceArray, field: DeviceArray | None, mapping: SamplingMap, vote: bool, out: DeviceArray
    ) -> None:
        """Resample the label map `source` at the positions of `warp`, with `BoundaryMode.ITK`.

        With `vote`, each voxel takes the label with the largest total trilinear weight. Otherwise it takes the nearest
        label.
        """

    def compute_positions(
        self, field: DeviceArray | None, mapping: SamplingMap, quantum: float, out: DeviceArray
    ) -> None:
        """Write the (3, D, H, W) sampling positions of `mapping` and `field`, in source voxels.

        A non-zero `quantum` rounds them to its multiples. `out` may be `field`.
        """

    def compose(self, outer: DeviceArray, inner: DeviceArray, out: DeviceArray) -> None:
        """Write the field `inner(p) + outer(p + inner(p))`, which applies `inner` and then `outer`."""

    def invert(self, field: DeviceArray, targets: DeviceArray, out: DeviceArray) -> None:
        """Solve `p + field(p) = target` for each position in the (3, D, H, W) `targets`, and write p to `out`.

        Positions are in voxels of `field`, whose edge voxels are replicated.
        """

    def convolve(self, source: DeviceArray, taps: SeparableKernel, border: BoundaryMode, out: DeviceArray) -> None:
        """Correlate each channel of `source` with the separable kernel `taps`."""

    def mse(
        self, fixed: DeviceArray, moved: DeviceArray, weight: DeviceArray | None, grad: DeviceArray | None
    ) -> Scalar:
        """Return the squared error (MSE, eq. 5), summed over channels and over voxels valid in both images.

        `weight`, if given, is a (1, D, H, W) factor per voxel. `grad`, if given, receives the gradient with respect to
        `moved`.
        """

    def local_cc(
        self,
        fixed: DeviceArray,
        moved: DeviceArray,
        weight: DeviceArray | None,
        window: LocalCCParameters,
        grad: DeviceArray | None,
        scratch: DeviceArray,
    ) -> Scalar:
        """Return the negative local normalised cross-correlation (LNCC, eq. 6), summed over voxels.

        The images have one channel. `weight` and `grad` are as in `mse`. `scratch` is a (3, D, H, W) work buffer.
        """

    def mutual_information(
        self, fixed: DeviceArray, moved: DeviceArray, weight: DeviceArray | None, grad: DeviceArray | None
    ) -> Scalar:
        """Return the negative mutual information in nats, times the total weight of the valid voxels.

        The images have one channel, with intensities in [0, `MAX_INTENSITY`]. `weight` and `grad` are as in `mse`.
        """

    def compute_mind_descriptor(
        self,
        source: DeviceArray,
        dilations: tuple[int, ...],
        taps: SeparableKernel,
        variance_floor: float,
        out: DeviceArray,
    ) -> None:
        """Write the (12, D, H, W) MIND-SSC descriptor of the single-channel `source`.

        Each channel compares two neighbouring patches, so it is independent of the modality. `dilations` is the
        neighbour distance in voxels per axis, `taps` weights a patch, and `variance_floor` is added to the local
        variance.
        """

    def diffusion(self, field: DeviceArray, axis_weights: tuple[float, ...], grad: DeviceArray | None) -> Scalar:
        """Return the diffusion regulariser (eq. 7): the sum of squared forward differences of `field`.

        `axis_weights` has one factor per spatial axis. `grad`, if given, receives the gradient with respect to `field`.
        """

    def compute_displacement_gradient(self, moved: DeviceArray, grad: DeviceArray, out: DeviceArray) -> None:
        """Write the (3, D, H, W) gradient of a loss with respect to a small displacement of each voxel.

        `grad` is the gradient of that loss with respect to `moved`.
        """

    def compute_affine_gradient(self, field_gradient: DeviceArray) -> DeviceArray:
        """Return the (3, 4) sum over voxels p of `outer(field_gradient(p), (p, 1))`, in float64."""

    def apply_adam(
        self, grad: DeviceArray, first_moment: DeviceArray, second_moment: DeviceArray, step: AdamStep
    ) -> None:
        """Update the Adam moments in place, and replace `grad` with the displacement update in voxels.

        `grad` and `first_moment` have shape (3, D, H, W), and `second_moment` has shape (1, D, H, W).
        """

    def compute_jacobian_determinants(self, field: DeviceArray, out: DeviceArray) -> None:
        """Write the Jacobian determinants det(I + ∇u) of `field` to the (2, D, H, W) `out`.

        Channel 0 uses central differences. Channel 1 is the minimum over central, forward and backward differences.
        """


class GradientBackend(Backend, Protocol):
    """A `Backend` with explicit backward kernels. The reference implementations use autograd instead."""

    def compute_warp_field_gradient(
        self,
        source: DeviceArray,
        field: DeviceArray,
        mapping: SamplingMap,
        border: BoundaryMode,
        grad: DeviceArray,
        out: DeviceArray,
    ) -> None:
        """Write the loss gradient with respect to the sampling positions of `warp`.

        `grad` is the gradient with respect to the output of `warp`. The result is also the gradient with respect to
        `field` if `mapping.vectors` is the identity.
        """

    def accumulate_warp_source_gradient(
        self, field: DeviceArray | None, mapping: SamplingMap, border: BoundaryMode, grad: DeviceArray, out: DeviceArray
    ) -> None:
        """Add to `out` the loss gradient with respect to the source of `warp`, given `grad` for its output."""

    def compute_label_sums(
        self, fixed: DeviceArray, moving: DeviceArray, field: DeviceArray, label_count: int
    ) -> DeviceArray:
        """Return the (3, `label_count`) sums of the soft Dice loss (eq. 8), with zeros for label 0.

        The rows are each label's overlap, fixed volume and moved volume, in voxels.
        """

    def compute_label_sums_gradient(
        self, fixed: DeviceArray, moving: DeviceArray, field: DeviceArray, grad: DeviceArray, out: DeviceArray
    ) -> None:
        """Write the loss gradient with respect to `field`, given `grad` for the result of `compute_label_sums`."""
