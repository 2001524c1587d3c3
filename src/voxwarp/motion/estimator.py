"""The interface between the correction of a series and the registration of its volumes."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from voxwarp.geometry.image import Image
from voxwarp.geometry.transform import Affine, Dense

IDENTITY = Affine(np.eye(4))


@dataclass(frozen=True)
class VolumeFit:
    """The transform from the reference to one volume."""

    transform: Affine | Dense
    is_aligned: bool = True  # False if the volume does not show the reference's anatomy. It has the initial transform.


class MotionEstimator(Protocol):
    """Registers volumes to one reference. Several threads may call it."""

    def fit_volume(self, volume: Image, initial: Affine | Dense) -> VolumeFit:
        """Return the fit of `volume`, starting from `initial`, which is usually the transform of its neighbour."""
