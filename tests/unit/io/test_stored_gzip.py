"""gzip files of stored blocks, against the standard library's reader."""

import gzip

import numpy as np
import pytest

from voxwarp.io.stored_gzip import StoredGzipWriter, is_compressible


@pytest.mark.parametrize("sizes", [(), (0, 1), (65_535, 65_536), (352, 300_001)])
def test_standard_library_reads_stored_blocks(tmp_path, sizes):
    chunks = [np.random.default_rng(size).bytes(size) for size in sizes]
    with StoredGzipWriter(tmp_path / "data.gz") as writer:
        for chunk in chunks:
            writer.write(memoryview(chunk))
    assert gzip.decompress((tmp_path / "data.gz").read_bytes()) == b"".join(chunks)


def test_only_noise_in_every_voxel_is_incompressible():
    noise = np.random.default_rng(0).normal(500, 20, (20, 30, 30)).astype(np.float32)
    assert not is_compressible(noise)
    assert is_compressible(noise.round())
    assert is_compressible(np.pad(noise, 8))
