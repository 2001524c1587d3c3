"""PNG and JPEG images, through Pillow. 16-bit colour, which Pillow reduces to 8 bits, goes through imagecodecs."""

import logging
import struct
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

from voxwarp.errors import InputError
from voxwarp.io.files import capture_log_records, translate_parse_errors
from voxwarp.io.images import raster
from voxwarp.io.images.conversion import ReadOptions
from voxwarp.io.images.stored import StoredImage, VolumeStream
from voxwarp.io.limits import MAX_UNVERIFIED_BYTES, require_enough_data

SUFFIXES = (".png", ".jpg", ".jpeg")
SIGNATURES = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff")

_PNG_SIGNATURE, _JPEG_SIGNATURE = SIGNATURES
_PNG_HEADER = struct.Struct(">16xIIBB")  # Width, height, bit depth and colour type
_PNG_CHANNEL_COUNTS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}  # By colour type
_PNG_CHUNK_HEADER = struct.Struct(">I4s")  # Length and type
_PNG_CHECKSUM_BYTES = 4
_COMPRESSED_BLOCK_BYTES = 2**14
_PILLOW_BYTES_PER_PIXEL = 4
_MAX_JPEG_PIXELS_PER_BYTE = 512  # Each block of 8×8 pixels takes at least one bit.


def open_image(path: Path, options: ReadOptions) -> StoredImage:
    """Open a PNG or JPEG image. Their resolution is ignored, since it is usually that of a screen or a printer."""
    from PIL import Image as Pillow

    with translate_parse_errors(path, "a PNG or JPEG image"), _open_file(path) as file:
        if (frame_count := getattr(file, "n_frames", 1)) > 1:
            raise InputError(f"{path}: is an animation of {frame_count} frames. Save one frame, or a TIFF stack.")
        orientation = Pillow.Image.getexif(file).get(raster.ORIENTATION_TAG)  # PNG's own method decodes the pixels.
        grid = raster.build_raster_grid(file.size, orientation, (None, None, None), str(path), options)
        palette = _read_palette(file) if file.mode == "P" else None
    return raster.open_picture(str(path), grid, partial(_read_pixels, path, orientation), options, palette)


def _open_file(path: Path) -> Any:
    """Return Pillow's image of `path`. `Image.open` would apply a lower size limit than voxwarp."""
    from PIL.JpegImagePlugin import JpegImageFile
    from PIL.PngImagePlugin import PngImageFile

    with path.open("rb") as file:
        is_jpeg = file.read(len(_JPEG_SIGNATURE)) == _JPEG_SIGNATURE
    return JpegImageFile(path) if is_jpeg else PngImageFile(path)


def _read_palette(file: Any) -> NDArray[np.uint8]:
    """Return the (n, 3) colours of the palette of a PNG image, composited on white."""
    colors = np.frombuffer(file.palette.getdata()[1], np.uint8).reshape(-1, 3)
    transparency = file.info.get("transparency", b"")  # One transparent index, or the alpha of the first colours
    alpha = b"\xff" * transparency + b"\0" if isinstance(transparency, int) else transparency
    alpha_column = np.frombuffer(alpha.ljust(len(colors), b"\xff"), np.uint8)[: len(colors)]
    return raster.composite_on_white(np.column_stack([colors, alpha_column]))


def _read_pixels(path: Path, orientation: object) -> NDArray[Any]:
    with translate_parse_errors(path, "a PNG or JPEG image"), _open_file(path) as file:
        if file.format == "JPEG":
            require_enough_data(file.width * file.height // _MAX_JPEG_PIXELS_PER_BYTE, path.stat().st_size, path)
            return raster.orient_pixels(_decode_with_pillow(file), orientation)
        with _open_file(path) as verified_file:
            verified_file.verify()  # The decoders ignore the checksums.
        content = path.read_bytes()
        width, height, bit_depth, color_type = _PNG_HEADER.unpack_from(content)
        channel_count = _PNG_CHANNEL_COUNTS[color_type]
        if width * height * _PILLOW_BYTES_PER_PIXEL > MAX_UNVERIFIED_BYTES:
            require_enough_data(width * height * channel_count * bit_depth // 8, _measure_png_data(content), path)
        is_wide_color = bit_depth == 16 and channel_count > 1
        pixels = _decode_16_bit_png(content) if is_wide_color else _decode_with_pillow(file)
        return raster.orient_pixels(pixels, orientation)


def _decode_with_pillow(file: Any) -> NDArray[Any]:
    if file.mode in ("1", "LA"):
        return np.asarray(file.convert("L"))
    if len(file.getbands()) == 1:
        return np.asarray(file)
    if file.has_transparency_data:
        return raster.composite_on_white(np.asarray(file.convert("RGBA")))
    return np.asarray(file if file.mode == "RGB" else file.convert("RGB"))


def _decode_16_bit_png(content: bytes) -> NDArray[Any]:
    import imagecodecs

    with capture_log_records(logging.getLogger("imagecodecs")):  # libpng warns of harmless colour profiles.
        pixels = imagecodecs.png_decode(content)
    if pixels.shape[2] == 4:
        return raster.composite_on_white(pixels)
    return pixels if pixels.shape[2] == 3 else pixels[..., 0]


def _measure_png_data(content: bytes) -> int:
    """Return the decompressed size of the pixel data of a PNG file, without keeping that data."""
    decompressor = isal_zlib.decompressobj()
    byte_count = 0
    position = len(_PNG_SIGNATURE)
    while position + _PNG_CHUNK_HEADER.size <= len(content):
        length, chunk_type = _PNG_CHUNK_HEADER.unpack_from(content, position)
        position += _PNG_CHUNK_HEADER.size
        data = content[position : position + length] if chunk_type == b"IDAT" else b""
        for start in range(0, len(data), _COMPRESSED_BLOCK_BYTES):
            byte_count += len(decompressor.decompress(data[start : start + _COMPRESSED_BLOCK_BYTES]))
        position += length + _PNG_CHECKSUM_BYTES
    return byte_count


def write_png(volumes: VolumeStream, path: Path) -> None:
    """Write a 2-D image with 8 or 16 bits, or raise `InputError` if those cannot hold its values."""
    from PIL import Image as Pillow

    if volumes.grid.shape[2] > 1 or (volumes.layout.volume_count > 1 and volumes.layout.components != "colors"):
        raise InputError(f"{path.name}: PNG cannot hold a 3-D image or a series. Write .nii.gz or .tif.")
    pixels = _to_unsigned(raster.collect_pixels(volumes), path)
    if pixels.ndim == 3 and pixels.dtype == np.uint16:
        import imagecodecs

        path.write_bytes(imagecodecs.png_encode(pixels))
        return
    file = Pillow.fromarray(pixels)
    if (palette := raster.build_output_palette(volumes.first_volume)) is not None:
        file.putpalette(palette.tobytes())
    file.save(path)


def _to_unsigned(pixels: NDArray[Any], path: Path) -> NDArray[Any]:
    """Return `pixels` as contiguous uint8 or uint16: their own type, or the first that holds every value."""
    for dtype in (np.uint16,) if pixels.dtype == np.uint16 else (np.uint8, np.uint16):
        with np.errstate(invalid="ignore"):
            converted = np.ascontiguousarray(pixels, dtype)
        if np.array_equal(converted, pixels):
            return converted
    raise InputError(f"{path.name}: PNG holds only integers from 0 to 65535. Write .tif or .nii.gz.")
