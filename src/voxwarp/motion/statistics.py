"""Temporal statistics of a series, which are accumulated one volume at a time."""

import math

import numpy as np

from voxwarp.geometry.image import Image
from voxwarp.kernels.backend import FloatArray

_CARPET_ROW_COUNT = 160
_DVARS_MEDIAN_INTENSITY = 1000  # The scale of Power et al. (NeuroImage 2012), which fMRIPrep uses too


class TemporalStatistics:
    """The temporal SNR, the DVARS and the carpet of the voxels in `mask`.

    A voxel that is not finite, or has the value `fill` because it has left the field of view, keeps its last value.
    Before the first volume, that is its value in `reference`.

    Attributes:
        carpet: The (volumes, rows) differences from `reference` of a few voxels, from the first slice to the last.
    """

    def __init__(self, reference: Image, mask: Image, volume_count: int, fill: float) -> None:
        self._grid = mask.grid
        self._indices = np.flatnonzero(mask.array)
        self._fill = fill
        self._volume_count = 0
        # Sums of differences from the reference are small, so that the variance does not cancel in float32.
        self._origin = np.nan_to_num(reference.array.take(self._indices).astype(np.float32), posinf=0, neginf=0)
        self._previous = np.zeros_like(self._origin)
        self._sums = np.zeros((2, len(self._indices)), np.float32)  # Of the differences and of their squares
        self._rms_changes = np.empty(volume_count)
        self._carpet_rows = np.linspace(0, len(self._indices) - 1, _CARPET_ROW_COUNT).astype(int)
        self.carpet = np.empty((volume_count, _CARPET_ROW_COUNT), np.float32)

    def add_volume(self, volume: Image) -> None:
        """Add the next volume of the series."""
        values = volume.array.take(self._indices)
        differences = np.subtract(values, self._origin, dtype=np.float32)
        is_missing = (values == self._fill) | ~np.isfinite(differences)
        if is_missing.all():  # A blank volume must show.
            differences = self._fill - self._origin
        else:
            np.copyto(differences, self._previous, where=is_missing)
        changes = differences - self._previous
        self._rms_changes[self._volume_count] = math.sqrt(changes @ changes / len(changes))
        self.carpet[self._volume_count] = differences[self._carpet_rows]
        self._sums[0] += differences
        self._sums[1] += differences * differences
        self._previous = differences
        self._volume_count += 1

    def compute_dvars(self) -> FloatArray:
        """Return the RMS change from the previous volume, at a median intensity of 1000. The first value is NaN."""
        median = compute_median(np.abs(self._origin + self._sums[0] / self._volume_count))
        return np.append(np.nan, self._rms_changes[1:] * (_DVARS_MEDIAN_INTENSITY / (median or 1)))

    def compute_median_snr(self) -> float:
        """Return the median of the temporal SNR in the mask."""
        return compute_median(self._compute_snr())

    def build_snr_map(self) -> Image:
        """Return the image of the temporal SNR, which is 0 outside the mask."""
        array = np.zeros((1, *self._grid.array_shape), np.float32)
        array.put(self._indices, self._compute_snr())
        return Image.from_array(array, self._grid)

    def _compute_snr(self) -> FloatArray:
        """Return each voxel's mean over its standard deviation, or 0 if it is constant."""
        means, mean_squares = self._sums / self._volume_count
        deviations = np.sqrt(np.maximum(mean_squares - means**2, 0))
        return np.abs(self._origin + means) / np.where(deviations, deviations, np.inf)


def compute_median(values: FloatArray) -> float:
    """Return the upper median of a flat array. `np.median` would import `numpy.ma`, which takes longer than this."""
    return float(np.sort(values)[len(values) // 2])
