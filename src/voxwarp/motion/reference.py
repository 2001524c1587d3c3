"""The mean reference of a series: the average of a few volumes, which are aligned first so that it is sharp."""

from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np

from voxwarp.errors import InputError
from voxwarp.geometry.image import Image
from voxwarp.kernels.backend import FloatArray
from voxwarp.motion.estimator import IDENTITY, MotionEstimator, VolumeFit
from voxwarp.motion.interpolation import resample_volume
from voxwarp.runtime.threads import map_in_threads

_SAMPLE_COUNT = 8  # The mean then has far less noise than a volume, so more would barely change a fit.
_COMPARED_VOXELS = 5000


def select_samples(volumes: Iterable[Image], volume_count: int) -> list[Image]:
    """Return volumes that are spread evenly over the series."""
    indices = {volume_count * (2 * sample + 1) // (2 * _SAMPLE_COUNT) for sample in range(_SAMPLE_COUNT)}
    return [volume for index, volume in enumerate(volumes) if index in indices]


def build_mean_reference(samples: list[Image], create_estimator: Callable[[Image], MotionEstimator]) -> Image:
    """Return the mean of `samples`, after aligning them to the most typical one. Blank samples are left out."""
    anchor = _find_medoid(samples)
    estimator = create_estimator(anchor)

    def align_sample(sample: Image) -> FloatArray | None:
        fit = VolumeFit(IDENTITY) if sample is anchor else estimator.fit_volume(sample, IDENTITY)
        return resample_volume(sample, fit.transform, anchor.grid, np.nan).array if fit.is_aligned else None

    arrays = [array for array in map_in_threads(align_sample, samples) if array is not None]
    return Image.from_array(_compute_trimmed_mean(arrays), anchor.grid, anchor.name)


def _compute_trimmed_mean(arrays: list[FloatArray]) -> FloatArray:
    """Return each voxel's mean without its lowest and highest value, which may be spikes. NaN marks a missing value."""
    total = np.zeros(arrays[0].shape)
    counts = np.zeros(total.shape, np.uint8)
    for array in arrays:
        is_valid = ~np.isnan(array)
        np.add(total, array, out=total, where=is_valid)
        counts += is_valid
    is_trimmed = counts > 2
    for select_extreme in (np.fmin, np.fmax):
        np.subtract(total, reduce(select_extreme, arrays), out=total, where=is_trimmed)
        counts -= is_trimmed
    with np.errstate(invalid="ignore"):  # A voxel that every array lacks stays missing.
        return (total / counts).astype(np.float32)


def _find_medoid(samples: list[Image]) -> Image:
    """Return the sample that correlates best with the others."""
    stride = samples[0].grid.size // _COMPARED_VOXELS | 1
    values = np.array([sample.array.flat[::stride] for sample in samples], np.float64)
    values = np.nan_to_num(values, posinf=0, neginf=0)
    values -= values.mean(1, keepdims=True)
    norms = np.linalg.vector_norm(values, axis=1, keepdims=True)
    if not norms.any():
        raise InputError(
            f"{samples[0].name}: the {len(samples)} volumes that were sampled for the mean are blank. "
            "Check the file, or give the index of a volume as `reference`."
        )
    values /= np.where(norms, norms, 1)
    return samples[int(np.abs(values @ values.T).sum(1).argmax())]
