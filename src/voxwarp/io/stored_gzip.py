"""Writing of gzip files without compression, for data that would barely shrink.

Interpolated float32 voxels have random mantissas: deflate saves a tenth of their size, and takes as long as resampling
them. `gzip.open` at level 0 writes the same format, but its checksum alone takes twice as long as this whole writer.
"""

import struct
from pathlib import Path
from typing import Any, Self

import numpy as np
from isal import isal_zlib
from numpy.typing import NDArray

_HEADER = b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\xff"  # RFC 1952: deflate, no flags, no time, an unknown system
_BLOCK_HEADER = struct.Struct("<?HH")  # RFC 1951: whether the block is the last, its length, and the complement of that
_TRAILER = struct.Struct("<II")  # The checksum, and the size modulo 2³²
_MAX_BLOCK_BYTES = 0xFFFF
_BUFFER_BYTES = 2**19
_SAMPLED_PLANE_COUNT = 8
_MAX_COMPRESSED_FRACTION = 0.8


def is_compressible(volume: NDArray[Any]) -> bool:
    """Return whether deflate saves at least a fifth of some planes of a (Z, Y, X) `volume`."""
    sample = np.ascontiguousarray(volume[:: len(volume) // _SAMPLED_PLANE_COUNT + 1]).reshape(-1).view(np.uint8)
    return len(isal_zlib.compress(sample.data, 1)) <= _MAX_COMPRESSED_FRACTION * sample.nbytes


class StoredGzipWriter:
    """A context manager that writes `path` as a gzip file of stored blocks."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", _BUFFER_BYTES)
        self._file.write(_HEADER)
        self._checksum = 0
        self._byte_count = 0

    def write(self, data: bytes | memoryview) -> None:
        """Append the bytes `data`."""
        self._checksum = isal_zlib.crc32(data, self._checksum)
        self._byte_count += len(data)
        for start in range(0, len(data), _MAX_BLOCK_BYTES):
            self._write_block(data[start : start + _MAX_BLOCK_BYTES], is_last=False)

    def _write_block(self, block: bytes | memoryview, is_last: bool) -> None:
        self._file.write(_BLOCK_HEADER.pack(is_last, len(block), len(block) ^ _MAX_BLOCK_BYTES))
        self._file.write(block)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._write_block(b"", is_last=True)
            self._file.write(_TRAILER.pack(self._checksum, self._byte_count % 2**32))
