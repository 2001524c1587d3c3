"""Assembly of the frames of a DICOM series into volumes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxwarp.errors import InputError
from voxwarp.geometry.image import HeaderInfo
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.images.conversion import ReadOptions, build_grid, from_lps_axes
from voxwarp.io.images.dicom.frames import Frame, read_frames
from voxwarp.io.images.dicom.lattice import arrange_volumes, fit_lattice
from voxwarp.io.images.dicom.mosaic import Mosaic
from voxwarp.io.images.dicom.pixels import FrameDecoder, has_modality_lut
from voxwarp.io.images.dicom.segmentation import open_segmentation
from voxwarp.io.images.dicom.selection import select_frames
from voxwarp.io.images.stored import StoredImage, VolumeLayout

_INTEGER_TYPES = (np.iinfo("i2"), np.iinfo("u2"), np.iinfo("i4"))  # For rescaled values, in order of preference


@np.errstate(all="raise", under="ignore")  # An infinite or huge attribute is then reported as corrupt.
def open_series(path: Path, options: ReadOptions) -> StoredImage:
    """Read the headers of a DICOM file or directory, and return the series that `options` selects."""
    name = str(path)
    if not (frames := read_frames(path)):
        if path.is_dir():
            raise InputError(
                f"{path}: is a directory with no DICOM images directly in it. "
                "Give an image file, or the directory of one series."
            )
        raise InputError(f"{path}: is a DICOM file without pixel data, such as a report or contours. Give an image.")
    with translate_parse_errors(path, "a DICOM image"):
        frames = select_frames(frames, path, options)
        first_frame = frames[0]
        is_segmentation = first_frame.attributes.get_text("Modality") == "SEG"
        lattice = fit_lattice(frames, name, allow_gaps=is_segmentation)
        mosaic = Mosaic.from_frame(first_frame, lattice) if "MOSAIC" in first_frame.format.image_types else None
        shape = mosaic.shape if mosaic else (*first_frame.format.pixel_format.shape[::-1], lattice.slice_count)
        grid = build_grid(shape, from_lps_axes((mosaic or lattice).axes, (mosaic or lattice).origin), name)
        if is_segmentation:
            return open_segmentation(frames, lattice, grid, name)
        volumes = arrange_volumes(frames, lattice, name)
        stored = StoredImage(
            name=name,
            grid=grid,
            read_arrays=_VolumeReader(volumes, _select_dtype(frames), mosaic).read_volumes,
            layout=_build_layout(first_frame, len(volumes)),
            header_info=HeaderInfo(has_orientation=first_frame.format.has_orientation),
        )
    return stored.split_colors() if first_frame.format.pixel_format.is_color else stored


def _build_layout(frame: Frame, volume_count: int) -> VolumeLayout:
    layout = VolumeLayout(shape=(volume_count,))
    time_step_ms = frame.attributes.get_number("FrameTime") or frame.attributes.get_number("RepetitionTime")
    return replace(layout, time_step=time_step_ms / 1000, time_unit="sec") if time_step_ms > 0 else layout


def _select_dtype(frames: list[Frame]) -> np.dtype[Any] | None:
    """Return a type that holds the rescaled values of all `frames`, or None for colours, which keep their own."""
    if frames[0].format.pixel_format.is_color:
        return None
    dtypes = []
    for frame_format, (slope, intercept) in {(frame.format, frame.get_rescaling()) for frame in frames}:
        pixel_format = frame_format.pixel_format
        dtype = pixel_format.dtype.newbyteorder("=")
        if not np.isfinite(np.array([slope, intercept], np.float32)).all():
            raise ValueError("RescaleSlope or RescaleIntercept is not finite")
        if (slope, intercept) == (1, 0):
            dtypes.append(dtype)
        elif dtype.kind == "f" or slope % 1 or intercept % 1:
            dtypes.append(np.dtype(np.float32))
        else:
            lowest = -(2 ** (pixel_format.bits_stored - 1)) if dtype.kind == "i" else 0
            limits = [value * slope + intercept for value in (lowest, lowest + 2**pixel_format.bits_stored - 1)]
            fitting = (info.dtype for info in _INTEGER_TYPES if info.min <= min(limits) and max(limits) <= info.max)
            dtypes.append(next(fitting, np.dtype(np.float32)))
    if has_modality_lut(frames[0].attributes):
        dtypes.append(np.dtype(np.uint16))
    return np.dtype(np.float32) if np.dtype(np.float32) in dtypes else np.result_type(*set(dtypes))


@dataclass(frozen=True)
class _VolumeReader:
    volumes: list[tuple[Frame, ...]]
    dtype: np.dtype[Any] | None
    mosaic: Mosaic | None

    def read_volumes(self, indices: range) -> Iterator[NDArray[Any]]:
        """Yield rescaled (X, Y, Z) volumes, or (X, Y, Z, 3) colours."""
        decoder = FrameDecoder()
        for index in indices:
            frames = self.volumes[index]
            volume = None
            for slice_index, frame in enumerate(frames):
                pixels = _read_rescaled_frame(decoder, frame)
                if volume is None:  # It is allocated only once a frame has been decoded with the declared size.
                    volume = np.empty((len(frames), *pixels.shape), self.dtype or pixels.dtype)
                volume[slice_index] = pixels
            assert volume is not None
            yield (self.mosaic.split_tiles(volume[0]) if self.mosaic else volume).swapaxes(0, 2)


def _read_rescaled_frame(decoder: FrameDecoder, frame: Frame) -> NDArray[Any]:
    pixel_format = frame.format.pixel_format
    with translate_parse_errors(frame.header.path, "a DICOM image"):
        pixels = decoder.decode_frame(frame.header, frame.index, pixel_format)
        if pixel_format.is_color or (rescaling := frame.get_rescaling()) == (1, 0):
            return pixels
        slope, intercept = rescaling
        return pixels * np.float64(slope) + intercept
