"""A regulariser that confines the deformation to chosen directions, such as the phase-encoding axis of EPI."""

import numpy as np

from voxwarp.kernels.backend import DeviceArray, FloatArray, SamplingMap
from voxwarp.optimization.regularizer import Regularizer, RegularizerContext


class RestrictedRegularizer(Regularizer):
    """Follows `inner` with an orthogonal projection onto `directions`, the (3, N) columns in the fixed RAS space."""

    def __init__(self, inner: Regularizer, directions: FloatArray) -> None:
        self.name = inner.name
        self._inner = inner
        self._projection = directions @ np.linalg.pinv(directions)

    def smooth_update(self, gradient: DeviceArray, out: DeviceArray, context: RegularizerContext) -> None:
        self._inner.smooth_update(gradient, out, context)
        context.backend.compute_positions(out, SamplingMap(np.zeros((3, 4)), self._to_voxel_basis(context).T), 0, out)

    def smooth_field(self, field: DeviceArray, out: DeviceArray, context: RegularizerContext) -> None:
        self._inner.smooth_field(field, out, context)
        context.backend.compute_positions(out, SamplingMap(np.zeros((3, 4)), self._to_voxel_basis(context)), 0, out)

    def _to_voxel_basis(self, context: RegularizerContext) -> FloatArray:
        """Return the projection of displacements in voxels. That of gradients is its transpose."""
        to_world = context.grid.array_affine[:3, :3]
        return np.linalg.solve(to_world, self._projection @ to_world)
