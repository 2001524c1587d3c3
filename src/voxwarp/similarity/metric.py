"""The interface of a similarity metric."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from voxwarp.kernels.backend import Backend, DeviceArray, FloatArray, Scalar
from voxwarp.preprocessing.pyramid import PyramidLevel


@dataclass(frozen=True, eq=False)
class MetricContext:
    """What a metric may use on one pyramid level.

    Attributes:
        backend: The kernels of the device.
        window_radii: The radii of a local window, in voxels along the array axes (Z, Y, X).
        initial_affine: (4, 4), fixed to moving in RAS mm. Every transform of this level is close to it.
        scratch: A (3, Z, Y, X) array that the metric may overwrite.
    """

    backend: Backend
    window_radii: tuple[int, ...]
    initial_affine: FloatArray
    scratch: DeviceArray


class SimilarityMetric(ABC):
    """A loss between the fixed and the moved image, for the affine and the deformable stage.

    Images are (C, Z, Y, X) float32 arrays of `context.backend`: NumPy arrays on the CPU, and tensors on a GPU, where
    the calls are captured as a CUDA graph and must not read values back to the host. Intensities are 0 in the
    background and 1 in the brightest tissue. NaN marks a missing voxel, whose gradient must be 0.

    Attributes:
        name: The name under which results record the metric.
        typical_gradient: The typical length of the loss's gradient by a voxel's displacement, in voxels. It is Adam's
            epsilon: with the usual 1e-8, homogeneous regions would take full steps on noise.
        min_shrink_factor: Above 1 for a costly metric, to make the finest level of a large image that much coarser.
    """

    name: str
    typical_gradient: float
    min_shrink_factor: float = 1

    def prepare_level(
        self, fixed: PyramidLevel, moving: PyramidLevel, context: MetricContext
    ) -> tuple[PyramidLevel, PyramidLevel]:
        """Return the images to compare on one level, such as feature maps. The first must keep the grid of `fixed`."""
        return fixed, moving

    @abstractmethod
    def compute_loss_and_gradient(
        self, fixed: DeviceArray, moved: DeviceArray, gradient: DeviceArray, context: MetricContext
    ) -> Scalar:
        """Return the loss, summed over voxels, and write its derivative by `moved` into `gradient`."""
