"""The base class of all transforms."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from voxwarp.geometry.grid import Grid, to_points
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, DeviceArray, FloatArray, SamplingMap

if TYPE_CHECKING:
    from voxwarp.geometry.transform import Affine, Dense


class Transform(ABC):
    """A map T from points of the fixed space to their matches in the moving space: moved(x) = moving(T(x)).

    Attributes:
        linear: The linear part, as an `Affine`. Outside its grid, a displacement field transform equals it.
    """

    if TYPE_CHECKING:  # A subclass may define it as a dataclass field, which would take a property for its default.

        @property
        def linear(self) -> "Affine": ...

    def __call__(self, points: ArrayLike) -> FloatArray:
        """Map (..., 3) points in RAS mm from the fixed to the moving space."""
        points = to_points("points", points)
        volume = cpu.to_device(points.reshape(-1, 3).T[:, None, None])
        return self.transform_points(volume).reshape(3, -1).T.reshape(points.shape).astype(np.float64)

    @abstractmethod
    def transform_points(self, points: DeviceArray, backend: Backend = cpu) -> DeviceArray:
        """Map a (3, D, H, W) float32 array of points in RAS mm to a new array on the device of `backend`."""

    @abstractmethod
    def on(self, grid: Grid, backend: Backend = cpu) -> "Dense":
        """Return this transform as a displacement field on `grid`."""

    def get_sampling_map(
        self, grid: Grid, source: Grid, backend: Backend = cpu
    ) -> tuple[DeviceArray | None, SamplingMap]:
        """Return the field and the map with which a kernel finds the array index in `source` of each voxel of `grid`.

        The field is None if the map suffices.
        """
        mm_to_indices = np.linalg.inv(source.array_affine[:3, :3])
        return self.on(grid, backend).volume, SamplingMap(grid.get_index_map(source)[:3], mm_to_indices)
