"""Checks of the sizes and versions that a file declares. They run before any memory is allocated for its content."""

import math

from voxwarp.errors import InputError

MAX_UNVERIFIED_BYTES = 2**28  # A larger array is allocated only once the decompressed size of its data is known.

_MAX_VOLUME_VOXELS = 1024**3
_MAX_TOTAL_VOXELS = 2**33  # Of all the volumes that are in memory at once
_MAX_COMPRESSION_RATIO = 1040  # The limit of the deflate format


def require_within_limit(shape: tuple[int, ...], name: str) -> None:
    """Raise `InputError` if an image of `shape` has too many voxels. The message starts with `name`."""
    if math.prod(map(int, shape[:3])) > _MAX_VOLUME_VOXELS or math.prod(map(int, shape)) > _MAX_TOTAL_VOXELS:
        raise InputError(
            f"{name}: has {'×'.join(map(str, shape))} voxels, and the limit is 1024³ in a volume. "
            "Crop or downsample it."
        )


def require_enough_data(expected_bytes: int, available_bytes: int, name: object, compressed: bool = False) -> None:
    """Raise `InputError` if `available_bytes` cannot hold `expected_bytes`, at any compression if `compressed`."""
    if expected_bytes > available_bytes * (_MAX_COMPRESSION_RATIO if compressed else 1):
        raise InputError(
            f"{name}: truncated file: the header declares {expected_bytes} bytes of data, but the file holds "
            f"{available_bytes}{' compressed bytes' if compressed else ''}. Copy or export it again."
        )


def require_known_format(name: object, version: int, newest_version: int) -> None:
    """Raise `InputError` if the stored format `version` is newer than this release can read."""
    if version > newest_version:
        raise InputError(f"{name}: was written by a newer voxwarp (format {version}). Upgrade voxwarp.")
