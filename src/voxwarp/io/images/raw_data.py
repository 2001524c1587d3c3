"""The voxel data of NRRD and MetaImage files: attached or detached, and raw, compressed or text."""

import bz2
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

import numpy as np
from isal import igzip_lib
from numpy.typing import NDArray

from voxwarp.errors import InputError
from voxwarp.io.files import translate_parse_errors
from voxwarp.io.limits import require_enough_data, require_within_limit

Encoding = Literal["raw", "deflate", "bzip2", "text", "hex"]

MAX_HEADER_BYTES = 2**22

_CHUNK_BYTES = 2**18
_GZIP_SIGNATURE = b"\x1f\x8b"
_MAX_DATA_FILES = 2**17
_FILE_PATTERN = re.compile(r"[^%]*%\d{0,2}[di][^%]*")
_MAX_REPORTED_NAME_LENGTH = 100


@dataclass(frozen=True, kw_only=True)
class RawData:
    """An array that is divided equally among one or more files."""

    header_path: Path
    paths: Sequence[Path]
    shape: tuple[int, ...]  # The first axis varies fastest.
    spatial_axes: tuple[int, ...]  # The others index volumes.
    dtype: np.dtype[Any]
    encoding: Encoding
    offset: int = 0  # Of the encoded data in each file
    skipped_lines: int = 0  # After `offset`
    skipped_bytes: int = 0  # Before the array, after decompression. With -1, a raw array ends with its file.

    def __post_init__(self) -> None:
        if min(self.shape) < 1 or not self.paths or math.prod(self.shape) % len(self.paths):
            raise ValueError(f"{len(self.paths)} data files cannot hold an array of shape {self.shape}")
        if min(self.offset, self.skipped_lines, self.skipped_bytes + (self.encoding == "raw")) < 0:
            raise ValueError("the offset of its data is negative")
        require_within_limit(self.volume_shape, str(self.header_path))
        if self.is_interleaved:  # All volumes are then in memory at once.
            require_within_limit((*(*self.volume_shape, 1)[:3], self.volume_count), str(self.header_path))

    @property
    def volume_shape(self) -> tuple[int, ...]:
        """The sizes of the spatial axes."""
        return tuple(self.shape[axis] for axis in self.spatial_axes)

    @property
    def volume_count(self) -> int:
        """The product of the sizes of the other axes."""
        return math.prod(self.shape) // math.prod(self.volume_shape)

    @property
    def is_interleaved(self) -> bool:
        """Whether the voxels of a volume are not contiguous."""
        return math.prod(self.shape[: max(self.spatial_axes) + 1]) > math.prod(self.volume_shape)

    def read_volumes(self, indices: range) -> Iterator[NDArray[Any]]:
        """Yield the volumes with the consecutive `indices`. Compressed data is read to its checksum."""
        with translate_parse_errors(self.header_path, "a complete image"):
            if self.is_interleaved:
                (array,) = self._read_blocks(self.shape, range(1))
                array = np.moveaxis(array, self.spatial_axes, range(len(self.spatial_axes)))
                volumes = array.reshape((*self.volume_shape, -1), order="F")
                yield from (volumes[..., index].copy("F") for index in indices)
            else:
                yield from self._read_blocks(self.volume_shape, indices)

    def _read_blocks(self, block_shape: tuple[int, ...], indices: range) -> Iterator[NDArray[Any]]:
        """Yield blocks of `block_shape`. A block grows with the data, so a false size allocates nothing."""
        block_bytes = math.prod(block_shape) * self.dtype.itemsize
        block = bytearray()
        position = 0
        for chunk in (chunk for path in self.paths for chunk in self._read_file(path)):
            selected = _slice_chunk(chunk, position, indices.start * block_bytes, indices.stop * block_bytes)
            position += len(chunk)
            while selected:
                missing_bytes = block_bytes - len(block)
                block += selected[:missing_bytes]
                selected = selected[missing_bytes:]
                if len(block) == block_bytes:
                    yield np.frombuffer(block, self.dtype).reshape(block_shape, order="F")
                    block = bytearray()

    def _read_file(self, path: Path) -> Iterator[memoryview]:
        """Yield exactly the bytes of the array that `path` holds."""
        if not path.is_file():
            name = path.name[:_MAX_REPORTED_NAME_LENGTH]
            raise InputError(f"{self.header_path}: its data file {name!r} is missing. Keep the two together.")
        expected_bytes = math.prod(self.shape) // len(self.paths) * self.dtype.itemsize
        with path.open("rb") as file:
            file.seek(self.offset)
            if not all(file.readline(MAX_HEADER_BYTES) for _ in range(self.skipped_lines)):
                raise EOFError("the file ends within the lines to skip")
            start = self.skipped_bytes
            available_bytes = path.stat().st_size - file.tell()
            if self.encoding in ("raw", "deflate"):
                is_compressed = self.encoding == "deflate"
                require_enough_data(max(start, 0) + expected_bytes, available_bytes, self.header_path, is_compressed)
            if self.encoding not in ("deflate", "bzip2"):
                file.seek(available_bytes - expected_bytes if start < 0 else start, os.SEEK_CUR)
                start = 0
            position = 0
            for chunk in self._decode_file(file, start + expected_bytes):
                yield _slice_chunk(chunk, position, start, start + expected_bytes)
                position += len(chunk)
        require_enough_data(start + expected_bytes, position, self.header_path)

    def _decode_file(self, file: BinaryIO, expected_bytes: int) -> Iterable[bytes]:
        match self.encoding:
            case "raw":
                return (file.read(_CHUNK_BYTES) for _ in range(0, expected_bytes, _CHUNK_BYTES))
            case "hex":
                return [bytes.fromhex("".join(file.read().decode("ascii").split()))]
            case "text":
                tokens = file.read().replace(b",", b" ").split()[: expected_bytes // self.dtype.itemsize]
                with np.errstate(over="raise"):
                    return [np.array(list(map(float if self.dtype.kind == "f" else int, tokens)), self.dtype).tobytes()]
        return _decompress_file(file, self.encoding, expected_bytes)


def _slice_chunk(chunk: bytes | memoryview, position: int, start: int, stop: int) -> memoryview:
    """Return the part of the `chunk` at `position` in a stream that lies between the offsets `start` and `stop`."""
    return memoryview(chunk)[max(start - position, 0) : max(stop - position, 0)]


def _decompress_file(file: BinaryIO, encoding: Encoding, expected_bytes: int) -> Iterator[bytes]:
    """Yield the content of whole gzip, zlib or bzip2 streams, until they have given `expected_bytes`."""
    compressed = file.read(_CHUNK_BYTES)
    while compressed and expected_bytes > 0:
        container = igzip_lib.DECOMP_GZIP if compressed.startswith(_GZIP_SIGNATURE[:1]) else igzip_lib.DECOMP_ZLIB
        decompressor: Any = bz2.BZ2Decompressor() if encoding == "bzip2" else igzip_lib.IgzipDecompressor(container)
        while not decompressor.eof:
            if decompressor.needs_input and not (compressed := compressed or file.read(_CHUNK_BYTES)):
                raise EOFError("the compressed data is truncated")
            chunk = decompressor.decompress(compressed, _CHUNK_BYTES)
            compressed = b""
            expected_bytes -= len(chunk)
            yield chunk
        compressed = decompressor.unused_data + file.read(_CHUNK_BYTES)


def list_data_files(header_path: Path, value: str, later_lines: Iterable[str]) -> list[Path]:
    """Return the files that the data file field of a header names.

    Args:
        value: A file name; `LIST`, for the names in `later_lines`; or a pattern with its first index, last index and
            step, as in `slice%03d.raw 1 40 1`.
    """
    pattern, *arguments = value.split() or [""]
    if pattern.upper() == "LIST":
        names = [line.strip() for line in later_lines if line.strip()]
    elif _FILE_PATTERN.fullmatch(pattern) and len(arguments) >= 2:
        first, last, step = [*map(int, arguments[:3]), 1][:3]
        indices = range(first, last + (1 if step > 0 else -1), step)[:_MAX_DATA_FILES]
        names = [pattern % index for index in indices]
    else:
        names = [value]
    return [header_path.parent / name for name in names]


def write_arrays(stream: Any, arrays: Iterable[NDArray[Any]], dtype: np.dtype[Any]) -> None:
    """Write `arrays` to a binary `stream` in C order, as `dtype`."""
    for array in arrays:
        stream.write(np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data)


def format_numbers(values: Any, separator: str = " ") -> str:
    """Return the floats in `values` as text that parses to the same values."""
    return separator.join(repr(value + 0.0) for value in np.ravel(values).tolist())
