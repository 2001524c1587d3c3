"""Siemens mosaics, in which one frame holds the slices of a volume as a square of tiles."""

import math
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxwarp.errors import InputError, warn
from voxwarp.io.images.dicom.frames import Frame
from voxwarp.io.images.dicom.headers import DataSet
from voxwarp.io.images.dicom.lattice import Lattice
from voxwarp.kernels.backend import FloatArray

_CSA_GROUP = 0x0029
_SLICE_COUNT_TAG = 0x0019100A
_CSA_FIELD = struct.Struct("<76xi4x")  # Its name, multiplicity and type; its number of items
_CSA_ITEM = struct.Struct("<4xi8x")  # The length of its text, which is padded to four bytes


@dataclass(frozen=True)
class Mosaic:
    """The tiling of a mosaic, and the geometry of its volume in LPS mm."""

    shape: tuple[int, int, int]  # Columns, rows and slices
    axes: FloatArray
    origin: FloatArray

    @classmethod
    def from_frame(cls, frame: Frame, lattice: Lattice) -> "Mosaic":
        """Return the mosaic of `frame`. `lattice` is that of all the mosaics of its series."""
        path = frame.header.path
        if lattice.slice_count > 1:
            raise InputError(f"{path}: the mosaics of its series differ in position. Give one file at a time.")
        values = {element.tag: element.value for element in DataSet.read(path).elements if element.is_raw}
        csa_header = b"".join(value or b"" for tag, value in values.items() if tag.group == _CSA_GROUP)
        stated_count = int.from_bytes(values.get(_SLICE_COUNT_TAG) or b"", "little")
        slice_count = int(next(iter(_read_csa_numbers(csa_header, "NumberOfImagesInMosaic")), stated_count))
        if slice_count < 1:
            raise InputError(
                f"{path}: is a Siemens mosaic without the private header that gives its number of slices. "
                "Export it again, and keep private attributes."
            )
        mosaic_shape = np.array(frame.format.pixel_format.shape[::-1])
        column_count, row_count = (mosaic_shape // math.ceil(math.sqrt(slice_count))).tolist()
        axes = lattice.axes.copy()
        if len(slice_normal := _read_csa_numbers(csa_header, "SliceNormalVector")) != 3:
            warn(f"{path}: this mosaic has no SliceNormalVector, so its slices may be in reverse order.")
        elif slice_normal @ axes[:, 2] < 0:
            axes[:, 2] *= -1
        # The stated position is that of a slice with the size of the whole mosaic and the same centre.
        origin = lattice.origin + axes[:, :2] @ (mosaic_shape - [column_count, row_count]) / 2
        return cls((column_count, row_count, slice_count), axes, origin)

    def split_tiles(self, pixels: NDArray[Any]) -> NDArray[Any]:
        """Return the (slice, row, column) volume of a frame."""
        column_count, row_count, slice_count = self.shape
        side = math.ceil(math.sqrt(slice_count))
        tiles = pixels[: side * row_count, : side * column_count].reshape(side, row_count, side, column_count, -1)
        return tiles.swapaxes(1, 2).reshape(-1, row_count, column_count, *pixels.shape[2:])[:slice_count]


def _read_csa_numbers(csa_header: bytes, name: str) -> list[float]:
    """Return the values of a field of Siemens' CSA header. nibabel's reader warns when it is imported."""
    position = csa_header.find(name.encode() + b"\0")
    if position < 0:
        return []
    (item_count,) = _CSA_FIELD.unpack_from(csa_header, position)
    position += _CSA_FIELD.size
    numbers = []
    for _ in range(min(item_count, 3)):
        (length,) = _CSA_ITEM.unpack_from(csa_header, position)
        position += _CSA_ITEM.size
        if text := csa_header[position : position + length].partition(b"\0")[0].strip():
            numbers.append(float(text))
        position += length + -length % 4
    return numbers
