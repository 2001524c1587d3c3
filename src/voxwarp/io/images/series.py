"""Images of several volumes, which are read and written one volume at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from voxwarp.geometry.image import Image, LabelMap
from voxwarp.io.images import nifti
from voxwarp.io.images.conversion import ReadOptions, SeriesSelector, to_series_selector
from voxwarp.io.images.dispatch import ImageLike, open_image, read_image
from voxwarp.io.images.formats import select_writer
from voxwarp.io.images.stored import StoredImage, VolumeStream
from voxwarp.io.images.templates import is_template
from voxwarp.kernels.backend import FloatArray


@dataclass(frozen=True, kw_only=True)
class Series(StoredImage):
    """A 4-D image, or an image of colours, vectors or tensors, whose volumes are not in memory."""

    @property
    def affine(self) -> FloatArray:
        """The 4×4 matrix from voxel indices to RAS mm."""
        return self.grid.affine

    @property
    def first_volume(self) -> Image:
        """The first volume, which is read on each access."""
        return next(self.read_volumes())

    def write_volumes(self, volumes: Iterator[Image], path: Path) -> None:
        """Write `volumes`, one for each volume of this series, with its layout and repetition time."""
        write_file = select_writer(path, self.components)
        write_file(self._build_stream(volumes), path)

    def to_nibabel(self, volumes: Iterator[Image]) -> Any:
        """Return in memory the NIfTI image that `write_volumes` would write."""
        return nifti.build_nibabel_image(self._build_stream(volumes))

    def _build_stream(self, volumes: Iterator[Image]) -> VolumeStream:
        first_volume = next(volumes)
        if isinstance(first_volume, LabelMap) and self.components == "volumes":  # Later ones may have larger labels.
            dtype = np.promote_types(first_volume.data.dtype, np.int32)
            first_volume = replace(first_volume, data=first_volume.data.astype(dtype))
        return VolumeStream(first_volume, volumes, self.layout)


def open_series(source: ImageLike, name: str = "series", *, series: SeriesSelector = None) -> Series | None:
    """Return `source` as a `Series`, or None if it is a single volume or a 2-D raster image.

    Args:
        name: The name in messages of a source that has no path.
        series: The series to read from a DICOM directory that holds several.
    """
    if isinstance(source, Image) or is_template(source):
        return None
    stored = open_image(source, name, ReadOptions(series=to_series_selector(series)))
    return Series(**vars(stored)) if stored.volume_count > 1 else None


def open_series_or_image(source: ImageLike, name: str = "image", *, series: SeriesSelector = None) -> Series | Image:
    """Return the result of `open_series`, or else that of `read_image`. The headers are read only once."""
    if isinstance(source, Image) or is_template(source):
        return read_image(source, name)
    stored = open_image(source, name, ReadOptions(series=to_series_selector(series)))
    return Series(**vars(stored)) if stored.volume_count > 1 else stored.read_image()
