"""The regularity of a deformation, measured by its Jacobian determinant."""

from dataclasses import dataclass

from voxwarp.geometry.transform import AffineAndField
from voxwarp.kernels import cpu
from voxwarp.kernels.backend import Backend, DeviceArray


@dataclass(frozen=True)
class Regularity:
    """Statistics of the Jacobian determinant, det J, over a region."""

    folded_percent: float  # Voxels with det J ≤ 0 by central differences, as the literature counts them
    folded_strict_percent: float  # Also by forward or backward differences, which detect a fold one voxel wide
    sd_log_j: float  # The standard deviation of log det J over the voxels that are not folded


def compute_regularity(transform: AffineAndField, region: DeviceArray, backend: Backend = cpu) -> Regularity:
    """Return the statistics over `region`, a (Z, Y, X) mask on the grid and the device of `transform`.

    They do not depend on the linear part of `transform`.
    """
    xp = backend.xp
    determinants = backend.empty((2, *transform.grid.array_shape))
    backend.compute_jacobian_determinants(transform.field, determinants)
    central_determinants = determinants[0][region]
    voxel_count = max(len(central_determinants), 1)
    log_determinants = xp.log(central_determinants[central_determinants > 0])
    variance = float(((log_determinants - log_determinants.mean()) ** 2).mean()) if len(log_determinants) else 0.0
    return Regularity(
        folded_percent=100 * (len(central_determinants) - len(log_determinants)) / voxel_count,
        folded_strict_percent=100 * int(xp.count_nonzero((determinants[1] <= 0) & region)) / voxel_count,
        sd_log_j=variance**0.5,
    )
