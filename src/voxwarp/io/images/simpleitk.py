"""In-memory images of SimpleITK and ANTsPy, and ITK's geometry."""

from dataclasses import replace
from typing import Any

import numpy as np

from voxwarp.io.images.conversion import from_lps_axes
from voxwarp.io.images.stored import StoredImage, classify_channels
from voxwarp.kernels.backend import FloatArray


def build_ras_affine(spacing: Any, origin: Any, direction: Any) -> FloatArray:
    """Return the 4×4 voxel-to-RAS matrix of ITK's LPS geometry, from the first three of any number of axes."""
    ndim = min(len(spacing), 3)
    axes = np.reshape(direction, (len(spacing), -1)) * spacing
    return from_lps_axes(axes[:ndim, :ndim], np.array(origin[:ndim]))


def is_itk_image(source: object) -> bool:
    """Return whether `source` is a SimpleITK or an ANTsPy image, without importing either."""
    return hasattr(source, "GetDirection") or (hasattr(source, "direction") and hasattr(source, "components"))


def convert_image(source: Any, name: str) -> StoredImage:
    """Return the image of a SimpleITK or ANTsPy image. The components of its voxels are volumes."""
    if hasattr(source, "GetDirection"):
        import SimpleITK

        data = SimpleITK.GetArrayFromImage(source).T
        component_count = source.GetNumberOfComponentsPerPixel()
        if component_count > 1:
            data = np.moveaxis(data, 0, -1)
        affine = build_ras_affine(source.GetSpacing(), source.GetOrigin(), source.GetDirection())
    else:
        data = source.numpy()
        component_count = source.components
        affine = build_ras_affine(source.spacing, source.origin, source.direction)
    if component_count == 1:
        return StoredImage.from_array(data, affine, name)
    stored = StoredImage.from_array(data if data.ndim > 3 else data[:, :, None], affine, name)
    components = classify_channels(stored.volume_count, data.dtype, stored.grid)
    return replace(stored, layout=replace(stored.layout, components=components))
