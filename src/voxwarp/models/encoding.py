"""A network's encoding of one image, with its position in the image's space."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from voxwarp.geometry.grid import Grid
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, FloatArray, get_namespace
from voxwarp.networks.embedding import embed_classes
from voxwarp.networks.operations import Batch, Operations
from voxwarp.networks.predictor import NetworkFeatures
from voxwarp.preprocessing.pyramid import ImagePyramid, PyramidLevel

# The weight of a class is (its fraction of the voxels / _TYPICAL_CLASS_FRACTION) to this power.
_CLASS_WEIGHT_EXPONENT = -0.15
_TYPICAL_CLASS_FRACTION = 1.1e-3
_MIN_CLASS_FRACTION = 5e-5


@dataclass(frozen=True, eq=False)
class ImageEncoding:
    """The features of one image. They do not depend on the other image of a pair, so a caller may cache them."""

    grid: Grid  # The network's input voxels, in the image's space
    features: NetworkFeatures
    operations: Operations  # Of the network that computed `features`

    @property
    def _flat_probabilities(self) -> Batch:
        """The class probabilities as (classes, voxels)."""
        probabilities = self.features.class_probabilities
        assert probabilities is not None
        return probabilities.reshape(probabilities.shape[1], -1)

    @cached_property
    def class_sizes(self) -> FloatArray:
        """The expected number of voxels of each class, at the resolution of the class probabilities."""
        return cpu.to_device(self._flat_probabilities.sum(1))

    @cached_property
    def confidence(self) -> float:
        """The segmentation confidence in [0, 1]: the median over foreground classes of sum(p²) / sum(p).

        Out-of-distribution images give a low value.
        """
        probabilities = self._flat_probabilities
        squared_norms = cpu.to_device(get_namespace(probabilities).einsum("ij,ij->i", probabilities, probabilities))
        return float(np.percentile((squared_norms / (self.class_sizes + 1e-9))[1:], 50, method="lower"))

    def drop_segmentation(self) -> "ImageEncoding":
        """Return the encoding without the class probabilities, which take most of its memory."""
        return replace(self, features=replace(self.features, class_probabilities=None))

    def compute_class_weights(self) -> FloatArray:
        """Return a weight for each class, higher for small structures, since Dice counts all structures equally."""
        fractions = np.maximum(self.class_sizes / self._flat_probabilities.shape[1], _MIN_CLASS_FRACTION)
        return (fractions / _TYPICAL_CLASS_FRACTION) ** _CLASS_WEIGHT_EXPONENT

    def get_class_grid(self, stride: tuple[int, ...]) -> Grid:
        """Return the grid of the class probabilities, each of which covers `stride` input voxels."""
        assert self.features.class_probabilities is not None
        shape = np.array((*self.features.class_probabilities.shape[:1:-1], 1)[:3])
        return self.grid.crop_to_bounds([0, 0, 0], shape * (*stride[::-1], 1)[:3]).resize(shape)

    def compute_foreground_probability(self, stride: tuple[int, ...], backend: Backend) -> PyramidLevel:
        """Return the probability that each voxel of the class grid is not background."""
        grid = self.get_class_grid(stride)
        return PyramidLevel(backend.to_device(1 - self._flat_probabilities[0].reshape(1, *grid.array_shape)), grid)

    def build_class_pyramid(
        self, image: ImagePyramid, class_weights: FloatArray, stride: tuple[int, ...]
    ) -> ImagePyramid:
        """Return the embedded class probabilities in the space of `image`, with NaN where that is missing."""
        backend = image.backend
        probabilities = self.features.class_probabilities
        grid = self.get_class_grid(stride)
        weights = self.operations.to_constant(class_weights, probabilities)
        volume = backend.to_device(
            embed_classes(self.operations, probabilities, weights).reshape(-1, *grid.array_shape)
        )
        volume += 0 * image.finest_level.resample(grid, backend).volume
        return ImagePyramid(PyramidLevel(volume, grid), image.foreground_bounds, True, backend, image.name)
