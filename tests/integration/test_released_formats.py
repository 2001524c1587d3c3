"""Files in format version 1, as the released code wrote them, still open, apply and resume."""

import json
import logging
from functools import partial
from pathlib import Path

import msgspec
import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from released import EXPECTED, copy_moved_project, restore_project
from studies import read_table, use_in_process_pool

import voxwarp
from voxwarp.nn.networks import to_module


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = restore_project(tmp_path)
    monkeypatch.chdir(root)
    use_in_process_pool(monkeypatch)
    return root


def read_array(path):
    return np.asarray(nib.load(path).dataobj)


def assert_matches_recorded_result(directory, expected):
    result = voxwarp.load_result(directory)
    assert result.verdict == expected["verdict"]
    assert_allclose(result.transform(expected["points"]), expected["transformed_points"], atol=1e-3)
    assert_allclose(result.transform.linear.matrix, expected["linear"], atol=1e-9)
    assert result.moved.data.sum(dtype=np.float64) == pytest.approx(expected["moved_sum"])
    assert result.report() == (Path(directory) / "report.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["result_2d", "result_3d"])
def test_moved_result_opens_and_applies(tmp_path, monkeypatch, name):
    monkeypatch.chdir(copy_moved_project(tmp_path))
    expected = EXPECTED[name]
    assert_matches_recorded_result(name, expected)
    moved = voxwarp.apply(expected["moving"], name)
    assert_allclose(moved.data, read_array(f"{name}/moved.nii.gz"), atol=1)
    fixed_labels, moving_labels = expected["labels"]
    scores = voxwarp.evaluate(labels=(fixed_labels, voxwarp.apply(moving_labels, name, interpolation="nearest")))
    assert scores["dice"] == pytest.approx(expected["dice"], abs=0.002)
    inverse = voxwarp.load_result(name).inverse
    assert_allclose(inverse(expected["transformed_points"]), expected["points"], atol=0.05)


@pytest.mark.parametrize("name", ["result_2d", "result_3d"])
def test_saved_copy_of_result_keeps_every_summary_value(project, name):
    voxwarp.load_result(name).save("copy")
    assert_matches_recorded_result("copy", EXPECTED[name])
    original, copy = (json.loads(Path(directory, "summary.json").read_text()) for directory in (name, "copy"))
    for key in original.keys() - {"seconds", "files", "format_version", "voxwarp_version", "grids"}:
        assert copy[key] == original[key], key


@pytest.mark.parametrize("name", ["study", "template"])
def test_moved_study_opens_with_all_rows(tmp_path, name):
    study = voxwarp.load_study(copy_moved_project(tmp_path) / name)
    rows = {Path(row.inputs["moving"]).name: row for row in study.rows}
    assert rows.keys() == EXPECTED[name].keys()
    for image_name, expected in EXPECTED[name].items():
        row = rows[image_name]
        assert (row.verdict, row.scores) == (expected["verdict"], expected["scores"])
        assert_matches_recorded_result(study.folder / row.output, expected)


def test_study_propagates_the_recorded_labels(project):
    actual = voxwarp.apply_to_study("atlas_labels.nii.gz", "study", "repeated")
    expected = voxwarp.load_study("propagated")
    assert len(actual.rows) == 3
    for actual_row, expected_row in zip(actual.rows, expected.rows, strict=True):
        assert expected_row.scores == EXPECTED["propagated"][Path(actual_row.inputs["moving"]).name]["scores"]
        assert actual_row.scores == pytest.approx(expected_row.scores)
        assert_array_equal(
            read_array(actual.folder / actual_row.output), read_array(expected.folder / expected_row.output)
        )


def test_study_keeps_its_results_and_does_not_mix_them_with_new_ones(project):
    def read_results():
        return {path: path.read_bytes() for path in Path("study/pairs").glob("*/*")}

    run_batch = partial(voxwarp.batch, "atlas.nii.gz", "scans", "study", labels=("atlas_labels.nii.gz", "labels"))
    expected = read_results()
    assert [row.verdict for row in run_batch().rows] == ["ok"] * 3
    assert read_results() == expected
    min(Path("study/pairs").iterdir()).rename(project / "removed")
    expected = read_results()
    with pytest.raises(voxwarp.InputError, match="new ones cannot be added"):
        run_batch()
    assert read_results() == expected
    assert [row.verdict for row in run_batch(overwrite=True).rows] == ["ok"] * 3


def test_template_is_the_fixed_image_of_its_results(project):
    study = voxwarp.load_study("template")
    template = voxwarp.read_image(study.template)
    for row in study.rows:
        moved = voxwarp.apply(row.inputs["moving"], study.folder / row.output)
        assert moved.grid.matches(template.grid)
        assert np.corrcoef(moved.data.ravel(), template.data.ravel())[0, 1] > 0.99


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_model_predicts_the_recorded_field(project, name):
    expected = EXPECTED["models"][name]
    path = f"models/{name}.safetensors"
    model = voxwarp.load_model(path)
    assert type(to_module(model.network)).__name__ == expected["network"]
    refinement = msgspec.to_builtins(model.refinement)  # It may have keys that were added after the release.
    assert (refinement and {key: refinement[key] for key in expected["refinement"]}) == expected["refinement"]
    images = [np.float32(read_array(f"scans/s{index}.nii.gz") / 1000)[None, None] for index in (0, 1)]
    assert_allclose(model.network.forward(*images)[0, :, 4::8, 4::8], expected["field_samples"], atol=1e-3)
    result = voxwarp.register("scans/s0.nii.gz", "scans/s1.nii.gz", model=path, refine=False)
    assert_allclose(result.transform(expected["points"]), expected["transformed_points"], atol=0.2)


@pytest.mark.filterwarnings("ignore::voxwarp.InputWarning")  # 20 steps do not beat registration without a model.
def test_interrupted_training_resumes(project, caplog):
    caplog.set_level(logging.INFO, "voxwarp")
    expected = EXPECTED["interrupted"]
    earlier_rows = read_table("interrupted/model.csv")
    voxwarp.train(output="interrupted/model.safetensors", **expected["options"])
    assert f"Resuming from step {expected['step']}" in caplog.messages
    rows = read_table("interrupted/model.csv")
    assert rows[: len(earlier_rows)] == earlier_rows
    assert [int(row["step"]) for row in rows] == list(range(0, expected["options"]["steps"] + 1, 2))
    assert not Path("interrupted/.model.safetensors.training").exists()
