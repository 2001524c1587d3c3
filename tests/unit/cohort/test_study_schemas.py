"""The stored formats of a study's manifest and of a template's iterations."""

import json
import math
import os

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from released import FIXTURE_DIRECTORY

from voxwarp import InputError, Study, load_study
from voxwarp.cohort.study import PairRecord
from voxwarp.cohort.templates.archive import read_header, read_moved_image, read_transform, write_archive
from voxwarp.cohort.templates.schema import IterationHeader, RegistrationHeader

INPUTS = {"fixed": "/f.nii", "moving": "/m.nii"}
# The headers as voxwarp 0.1.0 wrote them
V1_TRANSFORM = {"grid": {"shape": [4, 3, 2], "affine": np.eye(4).tolist()}, "linear": np.eye(4).tolist(), "step": 0.25}
V1_REGISTRATION = {
    "verdict": "check",
    "reasons": ["A reason."],
    "found": {"metric_used": "cc", "background_left_out": None, "device": "cpu"},
    "units": [0.0, 900.0],
    "same_grid": True,
}
V1_ITERATION = {"background": -1.0, "on_scans_grid": False, "errors": {"a": "b"}, "poses": {"c": np.eye(4).tolist()}}


def write_manifest(directory, **changes):
    Study(directory, "batch", []).save()
    path = directory / "study.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_v1_archive(path, header):
    field = np.full((3, 2, 3, 4), 32000, np.int16)
    np.savez(path, facts=json.dumps(header | V1_TRANSFORM), field=field, moved=np.ones((1, 2, 3, 4), np.float16))
    return path


@pytest.mark.parametrize("name", ["study", "template", "propagated"])
def test_saving_a_released_manifest_preserves_every_key(tmp_path, name):
    study = load_study(FIXTURE_DIRECTORY / "project" / name)
    Study(tmp_path, study.kind, study.rows, study.fingerprint).save()
    actual = json.loads((tmp_path / "study.json").read_text())
    expected = json.loads((study.folder / "study.json").read_text())
    assert [row.pop("model") for row in actual["rows"]] == [""] * 3  # The release did not record it.
    assert actual | {"voxwarp_version": ""} == expected | {"voxwarp_version": ""}


def test_manifest_preserves_nan_and_undecodable_paths(tmp_path):
    inputs = INPUTS | {"moving": os.fsdecode(b"/caf\xe9.nii")}
    Study(tmp_path, "batch", [PairRecord(name="pair", inputs=inputs, scores={"dice": math.nan})]).save()
    [row] = load_study(tmp_path).rows
    assert row.inputs == inputs
    assert math.isnan(row.scores["dice"])


def test_newer_manifest_is_rejected(tmp_path):
    write_manifest(tmp_path, format_version=2, rows="another schema")
    with pytest.raises(InputError, match="Upgrade"):
        load_study(tmp_path)


@pytest.mark.parametrize(
    "changes",
    [
        {"kind": "other"},
        {"format": "other"},
        {"rows": [{"name": "pair", "inputs": {}}]},
        {"rows": [{"name": "../pair", "inputs": INPUTS}]},
        {"rows": [{"name": "pair", "inputs": INPUTS, "verdict": "great"}]},
        {"rows": [{"name": "pair", "inputs": INPUTS, "scores": {"dice": "high"}}]},
    ],
)
def test_corrupt_manifest_is_named(tmp_path, changes):
    write_manifest(tmp_path, **changes)
    with pytest.raises(InputError, match=r"study\.json"):
        load_study(tmp_path)


def test_released_registration_archive_is_read(tmp_path):
    path = write_v1_archive(tmp_path / "pair.npz", V1_REGISTRATION)
    header = read_header(path, RegistrationHeader)
    assert (header.verdict, header.run.metric_name, header.intensity_range) == ("check", "cc", (0, 900))
    assert header.warnings == []
    assert_array_equal(read_transform(path).field, np.full((3, 2, 3, 4), 8000))
    assert_array_equal(read_moved_image(path), np.ones((1, 2, 3, 4)))


@pytest.mark.parametrize(
    ("header_type", "stored"), [(RegistrationHeader, V1_REGISTRATION), (IterationHeader, V1_ITERATION)]
)
def test_archive_is_written_with_the_released_keys(tmp_path, header_type, stored):
    source_path = write_v1_archive(tmp_path / "released.npz", stored)
    write_archive(tmp_path / "copy.npz", read_transform(source_path), read_header(source_path, header_type))
    with np.load(tmp_path / "copy.npz") as archive:
        assert json.loads(str(archive["facts"])).items() >= (stored | V1_TRANSFORM | {"format_version": 1}).items()
        assert_allclose(archive["field"], 32000)


def test_newer_archive_is_rejected(tmp_path):
    with pytest.raises(InputError, match="Upgrade"):
        read_header(write_v1_archive(tmp_path / "pair.npz", {"format_version": 2}), RegistrationHeader)


def test_truncated_archive_is_named(tmp_path):
    path = write_v1_archive(tmp_path / "pair.npz", V1_REGISTRATION)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(InputError, match=r"pair\.npz: is corrupt"):
        read_transform(path)
