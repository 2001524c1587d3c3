"""The input fingerprints that voxwarp 0.1.0 stored in studies and training runs, which are needed to resume those.

They hash paths and modification times, and must never change. New outputs use the content digests of `io.identity`.
"""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

# The suffix of a header, and that of a file that may hold its voxels
_DETACHED_SUFFIXES = [
    (".hdr", ".img"),
    (".hdr.gz", ".img.gz"),
    (".mhd", ".raw"),
    (".mhd", ".zraw"),
    (".nhdr", ".raw"),
    (".nhdr", ".raw.gz"),
]


def list_v1_file_signatures(path: Path) -> list[tuple[str, int, int]]:
    """Return the path, size and modification time in ns of each existing file of the input `path`."""
    if path.is_dir():
        paths = sorted(path.iterdir())
    else:
        paths = [path] + [
            path.with_name(path.name[: -len(header_suffix)] + data_suffix)
            for header_suffix, data_suffix in _DETACHED_SUFFIXES
            if path.name.lower().endswith(header_suffix)
        ]
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in paths if file.is_file()]


def compute_v1_input_fingerprint(inputs: Iterable[Path], description: object) -> str:
    """Return the SHA-256 of the file signatures of `inputs` and of a JSON-serialisable `description`."""
    return hashlib.sha256(json.dumps([list(map(list_v1_file_signatures, inputs)), description]).encode()).hexdigest()
