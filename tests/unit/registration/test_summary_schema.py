"""The typed schema of summary.json."""

import json
from pathlib import Path

import pytest

import voxwarp
from voxwarp.registration.result_directory import load_summary
from voxwarp.registration.schema import HEADER_KEYS, StudyDetails

RELEASED_PROJECT = Path(__file__).parents[2] / "fixtures/format_v1/project"
RELEASED_RESULT = RELEASED_PROJECT / "result_2d"


def read_stored_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def test_python_names_map_to_the_released_keys():
    stored = read_stored_summary(RELEASED_RESULT)
    summary = load_summary(RELEASED_RESULT)
    assert summary.quality.overlap_fraction == stored["evidence"]["overlap"]
    assert summary.quality.interior_lncc == stored["evidence"]["match"]
    assert summary.quality.baseline_lncc == stored["evidence"]["chance"]
    assert summary.run.metric_name == stored["found"]["metric_used"]
    assert summary.dice.by_label == stored["dice"]["labels"]
    assert summary.config.transform == stored["settings"]["transform"]


def test_keys_that_the_release_did_not_write_have_defaults():
    summary = load_summary(next(RELEASED_PROJECT.glob("study/pairs/*")))
    assert summary.warnings == []
    assert summary.run.fill_value is None
    assert summary.dice.unmatched_labels == {}
    assert summary.study.digests == {}


def test_new_result_has_every_released_key(saved_result):
    released = read_stored_summary(RELEASED_RESULT)
    actual = read_stored_summary(saved_result)
    assert actual.keys() == released.keys() | {"warnings"}
    for key in ("settings", "found", "similarity", "evidence", "dice", "grids"):
        assert actual[key].keys() >= released[key].keys() - {"explained"}, key  # No longer measured, and undocumented


def test_new_summary_round_trips_through_the_schema(saved_result):
    expected = {key: value for key, value in read_stored_summary(saved_result).items() if key not in HEADER_KEYS}
    assert json.loads(json.dumps(load_summary(saved_result).to_json())) == expected


def test_replace_summary_changes_only_the_copy(saved_result):
    result = voxwarp.load_result(saved_result)
    copy = result.replace_summary(verdict="check", study=StudyDetails(fingerprint="abc", warnings=[]))
    assert (copy.verdict, copy.summary["study"]["fingerprint"]) == ("check", "abc")
    assert (result.verdict, result.typed_summary.study) == ("ok", None)


def test_keys_that_the_caller_added_are_saved(saved_result, tmp_path):
    result = voxwarp.load_result(saved_result)
    result.summary["subject"] = "sub-01"
    result.save(tmp_path / "copy")
    assert voxwarp.load_result(tmp_path / "copy").summary["subject"] == "sub-01"


@pytest.mark.parametrize(
    "change", [{"verdict": "good"}, {"reasons": "text"}, {"evidence": {}}, {"settings": {}}, {"linear": None}], ids=str
)
def test_invalid_value_is_reported_with_the_file_name(tmp_path, change):
    (tmp_path / "summary.json").write_text(json.dumps(read_stored_summary(RELEASED_RESULT) | change))
    with pytest.raises(voxwarp.InputError, match=r"summary\.json: is corrupt"):
        load_summary(tmp_path)


def test_newer_version_is_reported_before_its_keys_are_validated(tmp_path):
    (tmp_path / "summary.json").write_text(json.dumps({"format": "voxwarp-result", "format_version": 2, "files": []}))
    with pytest.raises(voxwarp.InputError, match="newer voxwarp"):
        load_summary(tmp_path)


def test_foreign_file_is_not_a_summary(tmp_path):
    (tmp_path / "summary.json").write_text('{"format": "other"}')
    assert load_summary(tmp_path) is None
