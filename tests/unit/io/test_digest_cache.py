"""Content digests of inputs, and their cache."""

import os
from unittest.mock import Mock

import pytest

from voxwarp.io import identity
from voxwarp.io.identity import DigestCache


@pytest.fixture
def input_paths(tmp_path, monkeypatch):
    """Two files with equal size and modification time, which the cache stores however new they are."""
    monkeypatch.setattr(identity, "_MIN_CACHED_AGE_NS", -(10**9))
    paths = [tmp_path / "first", tmp_path / "second"]
    for index, path in enumerate(paths):
        path.write_text(str(index))
        os.utime(path, (1, 1))
    return paths


def test_unchanged_files_are_read_once(input_paths, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "compute_file_digest", Mock(wraps=identity.compute_file_digest))
    digests = DigestCache(tmp_path / "cache.json").get_digests(input_paths)
    assert DigestCache(tmp_path / "cache.json").get_digests(input_paths) == digests
    assert identity.compute_file_digest.call_count == 2


def test_swapped_files_are_detected(input_paths, tmp_path):
    first, second = input_paths
    digests = DigestCache(tmp_path / "cache.json").get_digests([first, second])
    temporary_path = first.rename(tmp_path / "swap")
    second.rename(first)
    temporary_path.rename(second)
    assert DigestCache(tmp_path / "cache.json").get_digests([second, first]) == digests


@pytest.mark.parametrize(
    ("header_name", "header", "data_name"),
    [
        ("image.HDR", "", "image.IMG"),
        ("image.img", "", "image.hdr"),
        ("image.mhd", "NDims = 3\r\nElementDataFile = other name.bin\r\n", "other name.bin"),
        ("image.mhd", "ElementDataFile = slice%03d.raw 1 9 1\n", "slice002.raw"),
        ("image.nhdr", "NRRD0004\ndata file: LIST\na.raw\nb.raw\n", "b.raw"),
    ],
)
def test_digest_covers_detached_data(tmp_path, header_name, header, data_name):
    (tmp_path / header_name).write_text(header)
    digests = set()
    for content in ("1", "2"):
        (tmp_path / data_name).write_text(content)
        digests.update(DigestCache().get_digests([tmp_path / header_name]))
    assert len(digests) == 2
