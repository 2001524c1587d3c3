"""Label values and voxel counts. They are computed from runs of equal voxels, which avoids sorting every voxel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxwarp.errors import InputError
from voxwarp.geometry.image import Image, LabelMap

_INTEGER_TOLERANCE = 1e-3
_LABEL_DTYPES = (np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64)  # In order of preference


def find_run_starts(*arrays: NDArray[Any]) -> NDArray[np.intp]:
    """Return index 0, and the indices at which any of the flat `arrays` differs from its previous element."""
    is_run_start = np.zeros(arrays[0].size, bool)
    is_run_start[0] = True
    for values in arrays:
        is_run_start[1:] |= values[1:] != values[:-1]
    return np.flatnonzero(is_run_start)


def is_integral(values: NDArray[Any]) -> bool:
    """Return whether every value other than NaN is within 0.001 of an integer."""
    if values.dtype.kind != "f":
        return True
    with np.errstate(invalid="ignore"):
        return not ((np.abs(values - np.rint(values)) > _INTEGER_TOLERANCE) | np.isinf(values)).any()


def list_label_values(image: Image) -> NDArray[Any]:
    """Return the distinct values of `image` in ascending order, including 0 if it occurs."""
    values = image.data.ravel("K")
    return np.unique(values[find_run_starts(values)])


def count_label_voxels(image: Image) -> dict[int, int]:
    """Return the voxel count of each label of `image` other than 0."""
    values = to_label_map(image).data.ravel("K")
    run_starts = find_run_starts(values)
    labels, label_indices = np.unique(values[run_starts], return_inverse=True)
    counts = np.bincount(label_indices, np.diff(run_starts, append=values.size))
    return {int(label): int(count) for label, count in zip(labels, counts, strict=True) if label}


def to_label_map(image: Image) -> LabelMap:
    """Return `image` as a label map, in an integer type that NIfTI readers support. Missing voxels become 0.

    Raises:
        InputError: If `image` has values that are not integers.
    """
    data = image.data
    if data.dtype.kind not in "iu" or data.dtype.itemsize == 8:
        dtype = _select_label_dtype(image)
        data = (np.rint(np.nan_to_num(data)) if data.dtype.kind == "f" else data).astype(dtype)
    return LabelMap(data, image.grid, image.name, header_info=image.header_info)


def _select_label_dtype(image: Image) -> type:
    values = np.nan_to_num(list_label_values(image), posinf=0.5, neginf=0.5)  # Infinity is not an integer.
    if not is_integral(values):
        raise InputError(f"{image.name}: has fractional values, so it is not a label map. Give integer labels.")
    minimum = round(float(values.min()))
    maximum = round(float(values.max()))
    for dtype in _LABEL_DTYPES:
        if np.iinfo(dtype).min <= minimum and maximum <= np.iinfo(dtype).max:
            return dtype
    raise InputError(f"{image.name}: has values beyond 64 bits, so it is not a label map. Renumber its labels.")
