"""The interface of a regulariser of the deformation, and the Gaussian default."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

from voxwarp.geometry.grid import Grid
from voxwarp.kernels.backend import (
    Backend,
    BoundaryMode,
    DeviceArray,
    FloatArray,
    SeparableKernel,
    build_gaussian_kernel,
)


@dataclass(frozen=True, eq=False)
class RegularizerContext:
    """What a regulariser may use on one pyramid level.

    Attributes:
        backend: The kernels of the device.
        grid: The grid of the field.
        update_sigmas: The schedule's smoothing of the update, in voxels along the array axes (Z, Y, X).
        field_sigmas: The same for the field. They include the user's `smoothness`.
    """

    backend: Backend
    grid: Grid
    update_sigmas: FloatArray
    field_sigmas: FloatArray

    @cached_property
    def update_kernel(self) -> SeparableKernel:
        return build_gaussian_kernel(self.update_sigmas)

    @cached_property
    def field_kernel(self) -> SeparableKernel:
        return build_gaussian_kernel(self.field_sigmas)


class Regularizer(ABC):
    """Smoothing that is applied in every iteration of the deformable stage.

    Arrays are (3, Z, Y, X) float32 arrays of `context.backend`, in voxels along the array axes. On a GPU they are
    tensors, and the calls are captured as a CUDA graph, so they must not read values back to the host.

    Attributes:
        name: The name under which results record the regulariser.
    """

    name: str

    @abstractmethod
    def smooth_update(self, gradient: DeviceArray, out: DeviceArray, context: RegularizerContext) -> None:
        """Write the smoothed `gradient` of the loss into `out` (fluid regularisation)."""

    @abstractmethod
    def smooth_field(self, field: DeviceArray, out: DeviceArray, context: RegularizerContext) -> None:
        """Write the smoothed displacement `field` into `out` (diffusion regularisation)."""


@dataclass(frozen=True)  # Equal to its copy on a worker
class GaussianRegularizer(Regularizer):
    """Smoothing the field in every iteration acts like the diffusion penalty (eq. 7), with λ proportional to σ²."""

    name = "gaussian"

    def smooth_update(self, gradient: DeviceArray, out: DeviceArray, context: RegularizerContext) -> None:
        context.backend.convolve(gradient, context.update_kernel, BoundaryMode.EDGE, out)

    def smooth_field(self, field: DeviceArray, out: DeviceArray, context: RegularizerContext) -> None:
        context.backend.convolve(field, context.field_kernel, BoundaryMode.EDGE, out)


GAUSSIAN_REGULARIZER = GaussianRegularizer()
