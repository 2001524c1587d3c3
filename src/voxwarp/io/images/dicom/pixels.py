"""Decoding of DICOM pixel data. pydicom splits compressed data into frames, and imagecodecs decodes those."""

import math
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_color_lut, apply_modality_lut, convert_color_space

from voxwarp.errors import InputError
from voxwarp.io.images.dicom.attributes import Attributes, get_tag
from voxwarp.io.images.dicom.headers import DataSet, FileHeader
from voxwarp.io.limits import MAX_UNVERIFIED_BYTES, require_enough_data, require_within_limit

KEYWORDS = (
    *("TransferSyntaxUID", "Rows", "Columns", "SamplesPerPixel", "PhotometricInterpretation"),
    *("PlanarConfiguration", "BitsAllocated", "BitsStored", "PixelRepresentation"),
)

_CODECS: dict[str, str] = {
    **dict.fromkeys(("", uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian), "native"),
    uid.DeflatedExplicitVRLittleEndian: "deflated",
    uid.RLELossless: "rle",
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k"),
}
_MODALITY_LUT_TAG = get_tag("ModalityLUTSequence")
_ITEM_HEADER_BYTES = 8  # Of each fragment of compressed data
_MAX_CACHED_FILES = 256  # The frames of one volume may be spread over as many files as it has slices.


@dataclass(frozen=True, kw_only=True)
class PixelFormat:
    """The encoding of a frame."""

    syntax: str
    shape: tuple[int, int]  # Rows and columns
    sample_count: int
    photometric: str
    is_planar: bool
    dtype: np.dtype[Any]
    bits_allocated: int
    bits_stored: int

    @classmethod
    def from_header(cls, header: FileHeader) -> "PixelFormat":
        """Return the format that `header` declares, or raise `ValueError` if it is invalid."""
        attributes = header.attributes
        bits_allocated = int(attributes.get_number("BitsAllocated"))
        kind = "f" if header.pixel_vr in ("OF", "OD") else "i" if attributes.get_number("PixelRepresentation") else "u"
        shape = (int(attributes.get_number("Rows")), int(attributes.get_number("Columns")))
        sample_count = int(attributes.get_number("SamplesPerPixel", 1))
        if bits_allocated not in (1, 8, 16, 32, 64) or sample_count not in (1, 3) or not all(shape):
            raise ValueError(f"it declares {shape} pixels with {sample_count} samples of {bits_allocated} bits")
        if bits_allocated == 8 and header.pixel_vr == "OW" and not attributes.is_little_endian:
            raise InputError(f"{header.path}: 8-bit pixels in big-endian words are not supported. Export it again.")
        require_within_limit(shape, header.path)
        return cls(
            syntax=attributes.get_text("TransferSyntaxUID"),
            shape=shape,
            sample_count=sample_count,
            photometric=attributes.get_text("PhotometricInterpretation"),
            is_planar=bool(attributes.get_number("PlanarConfiguration")),
            dtype=np.dtype(f"{'><'[attributes.is_little_endian]}{kind}{max(bits_allocated // 8, 1)}"),
            bits_allocated=bits_allocated,
            bits_stored=min(int(attributes.get_number("BitsStored")) or bits_allocated, bits_allocated),
        )

    @property
    def is_color(self) -> bool:
        """Whether the frames are read as RGB."""
        return self.sample_count == 3 or self.photometric == "PALETTE COLOR"

    @property
    def is_compressed(self) -> bool:
        """Whether each frame is compressed on its own."""
        return _CODECS.get(self.syntax) not in ("native", "deflated")

    @property
    def frame_bits(self) -> int:
        """The size of a frame that is not compressed. YBR_FULL_422 has two samples for each pixel."""
        is_subsampled = self.photometric == "YBR_FULL_422" and not self.is_compressed
        return math.prod(self.shape) * (2 if is_subsampled else self.sample_count) * self.bits_allocated

    def require_frames(self, header: FileHeader, frame_count: int) -> None:
        """Raise `InputError` if the file is too short for `frame_count` frames."""
        expected_bytes = frame_count * _ITEM_HEADER_BYTES if self.is_compressed else frame_count * self.frame_bits // 8
        require_enough_data(expected_bytes, header.stream_bytes - (header.pixel_offset or 0), header.path)


class FrameDecoder:
    """Decodes frames. It caches the compressed frames of recent multi-frame files."""

    def __init__(self) -> None:
        self._split_frames = lru_cache(_MAX_CACHED_FILES)(_split_frames)
        self._read_content = lru_cache(1)(lambda path: DataSet.read(path).content)

    def decode_frame(self, header: FileHeader, index: int, pixel_format: PixelFormat) -> NDArray[Any]:
        """Return the stored (row, column) values of a frame, or its (row, column, 3) RGB colours."""
        codec = _CODECS.get(pixel_format.syntax)
        if codec is None:
            name = uid.UID(pixel_format.syntax, validation_mode=0).name
            raise InputError(f"{header.path}: its transfer syntax, {name!r}, is not supported. Export it uncompressed.")
        if pixel_format.is_compressed:
            frame_count = int(header.attributes.get_number("NumberOfFrames")) or 1
            split_frames = self._split_frames if frame_count > 1 else _split_frames
            compressed = split_frames(header.path, header.pixel_offset or 0, frame_count)[index]
            pixels = _decompress_frame(compressed, codec, pixel_format, header.path)
        else:
            pixels = _unpack_frame(self._read_frame(header, index, pixel_format), index, pixel_format)
        if pixel_format.sample_count == 3:
            is_ybr = pixel_format.photometric.startswith("YBR_FULL") and codec != "jpeg"
            return convert_color_space(pixels, "YBR_FULL", "RGB") if is_ybr else pixels
        unused_bits = pixel_format.bits_allocated - pixel_format.bits_stored
        if unused_bits and pixels.dtype.kind != "f":  # They may hold an overlay, or lack the sign.
            pixels = pixels << unused_bits >> unused_bits
        if pixel_format.is_color:
            return apply_color_lut(pixels, pydicom.dcmread(header.path, stop_before_pixels=True, force=True))[..., :3]
        if has_modality_lut(header.attributes):
            return apply_modality_lut(pixels, pydicom.dcmread(header.path, stop_before_pixels=True, force=True))
        return pixels

    def _read_frame(self, header: FileHeader, index: int, pixel_format: PixelFormat) -> bytes:
        """Return the bytes that contain a frame. One with 1 bit for each pixel may start within a byte."""
        frame_bits = pixel_format.frame_bits
        start = (header.pixel_offset or 0) + index * frame_bits // 8
        byte_count = (index * frame_bits % 8 + frame_bits + 7) // 8
        if pixel_format.syntax == uid.DeflatedExplicitVRLittleEndian:
            return self._read_content(header.path)[start : start + byte_count]
        with open(header.path, "rb", buffering=0) as file:  # noqa: PTH123
            file.seek(start)
            return file.read(byte_count)


def has_modality_lut(attributes: Attributes) -> bool:
    """Return whether a table maps the stored values to the image's values, in place of a slope and an intercept."""
    return bool(attributes.values.get(_MODALITY_LUT_TAG))


def _unpack_frame(content: bytes, index: int, pixel_format: PixelFormat) -> NDArray[Any]:
    shape = pixel_format.shape
    if pixel_format.bits_allocated == 1:
        bits = np.unpackbits(np.frombuffer(content, np.uint8), bitorder="little")
        return bits[index * pixel_format.frame_bits % 8 :][: math.prod(shape)].reshape(shape)
    samples = np.frombuffer(content, pixel_format.dtype)
    if pixel_format.sample_count == 1:
        return samples.reshape(shape)
    if pixel_format.photometric == "YBR_FULL_422":  # Y Y Cb Cr for each pair of pixels
        return samples.reshape(-1, 4)[:, [0, 2, 3, 1, 2, 3]].reshape(*shape, 3)
    return np.moveaxis(samples.reshape(3, *shape), 0, 2) if pixel_format.is_planar else samples.reshape(*shape, 3)


def _split_frames(path: str, offset: int, frame_count: int) -> list[bytes]:
    with Path(path).open("rb") as file:
        file.seek(offset)
        frames = list(generate_frames(file.read(), number_of_frames=frame_count))
    if len(frames) < frame_count:
        raise EOFError(f"it holds {len(frames)} of its {frame_count} frames")
    return frames


def _decompress_frame(compressed: bytes, codec: str, pixel_format: PixelFormat, path: str) -> NDArray[Any]:
    import imagecodecs

    frame_bytes = math.prod(pixel_format.shape) * pixel_format.sample_count * pixel_format.dtype.itemsize
    if frame_bytes > MAX_UNVERIFIED_BYTES:
        require_enough_data(frame_bytes, len(compressed), path, compressed=True)
    shape = (*pixel_format.shape, 3)[: 2 if pixel_format.sample_count == 1 else 3]
    output = bytearray(frame_bytes)  # It bounds the size that the compressed data may declare.
    if codec == "rle":
        samples = np.frombuffer(imagecodecs.dicomrle_decode(compressed, pixel_format.dtype), pixel_format.dtype)
        return np.moveaxis(samples.reshape(-1, *pixel_format.shape), 0, 2).reshape(shape)
    if codec == "jpeg":
        color_space = "YCbCr" if pixel_format.photometric.startswith("YBR") else "RGB"
        options = {"colorspace": color_space, "outcolorspace": "RGB"} if pixel_format.sample_count == 3 else {}
        pixels = imagecodecs.jpeg8_decode(compressed, out=output, **options)
    else:
        pixels = getattr(imagecodecs, f"{codec}_decode")(compressed, out=output)
    if pixels.shape != shape:
        raise ValueError(f"a compressed frame has shape {pixels.shape}, but the header declares {shape}")
    return pixels.astype(pixel_format.dtype, copy=False)
