"""Arrays, tensors, MONAI's `MetaTensor` and TorchIO's images. None of those libraries is imported."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxwarp.arguments import to_real_array
from voxwarp.errors import InputError
from voxwarp.geometry.grid import LPS_TO_RAS
from voxwarp.geometry.image import HeaderInfo
from voxwarp.io.images.conversion import ReadOptions
from voxwarp.io.images.stored import StoredImage
from voxwarp.kernels.backend import FloatArray


def convert_tensor(source: Any, name: str, options: ReadOptions) -> StoredImage:
    """Return the image of an array, a tensor or a TorchIO image. Without an affine, its axes are taken as RAS."""
    data, affine = _unpack_tensor(source, name)
    if affine is None:
        affine = np.diag([options.spacing_mm or 1.0] * 3 + [1])
    header_info = HeaderInfo(declares_labels=_is_torchio_label_map(source))
    return replace(StoredImage.from_array(data, affine, name), header_info=header_info)


def _is_torchio_label_map(source: object) -> bool:
    if not hasattr(source, "affine"):
        return False
    return type(source).__name__ == "LabelMap" or getattr(source, "type", None) == "label"


def _unpack_tensor(source: Any, name: str) -> tuple[NDArray[Any], FloatArray | None]:
    """Return the (X, Y[, Z[, volume]]) data of `source`, and its voxel-to-RAS affine if it has one."""
    is_tensor = hasattr(source, "detach")
    if not hasattr(source, "affine"):
        data = to_real_array(name, source)
        while is_tensor and data.ndim > 3 and len(data) == 1:  # The batch and channel axes
            data = data[0]
        return data, None
    if is_tensor:
        return _unpack_meta_tensor(source, name)
    is_torchio_image = hasattr(getattr(source, "data", None), "detach")
    if not is_torchio_image:
        raise InputError(f"{name}: got {type(source).__name__}. Give an image, or use make_image(data, affine).")
    return np.moveaxis(to_real_array(name, source.data), 0, -1), to_real_array(f"{name} affine", source.affine)


def _unpack_meta_tensor(source: Any, name: str) -> tuple[NDArray[Any], FloatArray]:
    """Unpack a `MetaTensor`, which has a leading channel axis unless it is still as `LoadImage` returned it."""
    if getattr(source, "pending_operations", None):
        raise InputError(f"{name}: has lazy transforms that are not applied yet. Call MONAI's ApplyPending first.")
    metadata = getattr(source, "meta", {})
    data = to_real_array(name, source)
    affine = to_real_array(f"{name} affine", source.affine)
    if affine.ndim == 3 or data.ndim == 5:
        if len(data) > 1:
            raise InputError(f"{name}: is a batch of {len(data)} images. Give one of them.")
        data = data[0]
        affine = affine.reshape(affine.shape[-2:])
    is_planar = affine.shape == (3, 3)
    if is_planar:
        affine = np.insert(np.insert(affine, 2, 0, axis=0), 2, [0, 0, 1, 0], axis=1)
    loaded_shape = tuple(np.ravel(metadata.get("spatial_shape", ())).tolist())
    is_as_loaded = bool(loaded_shape) and data.shape[: len(loaded_shape)] == loaded_shape
    if not is_as_loaded and data.ndim == 4:
        data = np.moveaxis(data, 0, -1)
    elif not is_as_loaded and data.ndim == 3 and (len(data) == 1 or is_planar or len(loaded_shape) == 2):
        data = np.moveaxis(data, 0, -1)[:, :, None]
    is_lps = "LPS" in str(metadata.get("space", "RAS")).upper()
    return data, LPS_TO_RAS @ affine if is_lps and affine.shape == (4, 4) else affine
