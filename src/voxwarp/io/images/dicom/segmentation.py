"""DICOM segmentations, which store a frame for each segment and slice, and may omit the empty ones."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxwarp.geometry.grid import Grid
from voxwarp.geometry.image import HeaderInfo
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.images.dicom.frames import Frame
from voxwarp.io.images.dicom.lattice import Lattice
from voxwarp.io.images.dicom.pixels import FrameDecoder
from voxwarp.io.images.stored import StoredImage, VolumeLayout


def open_segmentation(frames: list[Frame], lattice: Lattice, grid: Grid, name: str) -> StoredImage:
    """Return a label map of segment numbers, or a volume for each segment if they overlap or are fractional."""
    segment_numbers = [int(frame.attributes.get_number("ReferencedSegmentNumber", 1)) for frame in frames]
    segments = sorted(set(segment_numbers))
    attributes = frames[0].attributes
    is_fractional = attributes.get_text("SegmentationType") == "FRACTIONAL"

    def iterate_planes(segment: int | None = None) -> Iterator[tuple[int, NDArray[Any]]]:
        """Yield the slice index and the values of each frame of `segment`, or of all segments."""
        decoder = FrameDecoder()
        for frame, number, slice_index in zip(frames, segment_numbers, lattice.slice_indices, strict=True):
            if segment in (None, number):
                with translate_parse_errors(frame.header.path, "a DICOM segmentation"):
                    values = decoder.decode_frame(frame.header, frame.index, frame.format.pixel_format)
                    if is_fractional:
                        values = values / np.float32(attributes.get_number("MaximumFractionalValue") or 255)
                    elif attributes.get_text("SegmentationType") == "BINARY":  # Otherwise the values are labels.
                        values = (values > 0) * np.uint16(number)
                yield slice_index, values

    def read_segments(indices: range) -> Iterator[NDArray[Any]]:
        for index in indices:
            volume = np.zeros(grid.array_shape, np.float32 if is_fractional else np.uint16)
            for slice_index, values in iterate_planes(segments[index]):
                volume[slice_index] = values
            yield volume.T

    labels = None if is_fractional else _merge_planes(iterate_planes(), grid)
    return StoredImage(
        name=name,
        grid=grid,
        read_arrays=read_segments if labels is None else lambda indices: (labels.T for _ in indices),
        layout=VolumeLayout(shape=(len(segments),) if labels is None else ()),
        header_info=HeaderInfo(declares_labels=not is_fractional),
    )


def _merge_planes(planes: Iterator[tuple[int, NDArray[Any]]], grid: Grid) -> NDArray[Any] | None:
    """Return the (Z, Y, X) label map of `planes`, or None if any two overlap."""
    labels = np.zeros(grid.array_shape, np.uint16)
    for slice_index, values in planes:
        if labels[slice_index][values > 0].any():
            return None
        labels[slice_index] += values.astype(np.uint16)
    return labels
