"""Reruns of `batch`, `template` and `apply` on a study lose nothing, and identify their inputs by content."""

import json
import os
import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from released import copy_moved_project, restore_project
from studies import create_empty_files, read_table, use_in_process_pool

import voxwarp
from voxwarp.io.bundled import BUNDLED_MODELS

BATCH = ["batch", "atlas.nii.gz", "scans", "-o", "study", "--transform", "affine"]
TEMPLATE = ["template", "scans", "-o", "template", "--rounds", "1"]
APPLY = ["apply", "atlas_labels.nii.gz", "study", "--inverse", "-o", "propagated"]
RELEASED_BATCH = ["batch", "atlas.nii.gz", "scans", "-o", "study", "--labels", "atlas_labels.nii.gz", "labels"]


def read_files(directory, pattern="*"):
    """Return the content and modification time of each visible file below `directory`."""
    paths = [path for path in Path(directory).rglob(pattern) if path.is_file() and ".voxwarp" not in path.parts]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def append_bytes(path, suffix=b"\0"):
    Path(path).write_bytes(Path(path).read_bytes() + suffix)


def add_column(path):
    Path(path).write_text("".join(f"{line},rating\n" for line in Path(path).read_text().splitlines()))


def swap_files(first, second):
    for source, target in ((first, "swap"), (second, first), ("swap", second)):
        Path(source).rename(target)


@pytest.fixture(autouse=True)
def in_process_pool(monkeypatch):
    use_in_process_pool(monkeypatch)


@pytest.fixture
def project(cohort, tmp_path, monkeypatch):
    """The working directory. Its three images have equal sizes and modification times."""
    root = tmp_path / "project"
    (root / "scans").mkdir(parents=True)
    shutil.copy(cohort / "atlas_images.nii.gz", root / "atlas.nii.gz")
    shutil.copy(cohort / "atlas_labels.nii.gz", root)
    for index in range(3):
        nib.load(cohort / f"images/s{index}.nii.gz").to_filename(root / f"scans/s{index}.nii")
        os.utime(root / f"scans/s{index}.nii", (10**9, 10**9))
    monkeypatch.chdir(root)
    return root


@pytest.fixture
def run_command(run_cli):
    """A function that runs a command, asserts that it exits with `status`, and returns its output."""

    def run_and_check_status(*arguments, status=0):
        actual_status, stdout, stderr = run_cli(*arguments)
        assert actual_status == status, stderr
        return stdout + stderr

    return run_and_check_status


@pytest.fixture
def assert_rejected(run_failing_command):
    """A function that asserts that a command fails with `cause`, and changes no file in the working directory."""

    def check_rejection(*arguments, cause="--overwrite"):
        expected = read_files(".")
        assert cause in run_failing_command(*arguments)
        assert read_files(".") == expected

    return check_rejection


def test_batch_with_other_inputs_or_options_needs_overwrite(project, cohort, run_command, assert_rejected):
    run_command(*BATCH)
    assert_rejected("batch", "scans/s0.nii", *BATCH[2:])
    assert_rejected(*BATCH, "--metric", "mse")
    assert_rejected(*BATCH, "--fixed-mask", "atlas_labels.nii.gz")
    assert_rejected(*BATCH[:2], cohort / "images/s4.nii.gz", *BATCH[3:])
    Path("pairs.csv").write_text("fixed,moving\nscans/s1.nii,scans/s0.nii\n")
    assert_rejected("batch", "--pairs", "pairs.csv", *BATCH[3:])
    run_command("batch", "scans/s0.nii", *BATCH[2:], "--overwrite")
    assert {row["fixed"] for row in read_table("study/results.csv")} == {str(project / "scans/s0.nii")}


def test_batch_reports_images_that_leave_the_table(project, run_command):
    run_command(*BATCH)
    expected = read_files("study/pairs")
    Path("scans/s0.nii").unlink()
    assert "No longer listed: 1 finished" in run_command(*BATCH)
    assert read_files("study/pairs") == expected


def test_interrupted_overwrite_resumes_without_overwrite(project, run_command):
    def interrupt_run(stage, fraction):
        if stage == "pairs" and fraction > 0:
            raise KeyboardInterrupt

    run_command(*BATCH)
    with pytest.raises(KeyboardInterrupt):
        options = {"transform": "rigid", "overwrite": True, "progress": interrupt_run}
        voxwarp.batch("atlas.nii.gz", "scans", "study", **options)
    assert "already finished: 1" in run_command(*BATCH, "--transform", "rigid")
    for directory in Path("study/pairs").iterdir():
        assert voxwarp.load_result(directory).summary["settings"]["transform"] == "rigid"


def test_template_with_other_inputs_or_options_needs_overwrite(project, run_command, assert_rejected):
    run_command(*TEMPLATE)
    assert_rejected(*TEMPLATE, "--smoothness", 2)
    assert_rejected(*TEMPLATE, "--rounds", 2)
    assert_rejected("template", "scans/s0.nii", "scans/s1.nii", *TEMPLATE[2:])
    swap_files("scans/s0.nii", "scans/s1.nii")
    assert_rejected(*TEMPLATE)


def test_modified_template_is_replaced_only_with_overwrite(project, run_command, assert_rejected):
    run_command(*TEMPLATE)
    append_bytes("template/template.nii.gz")
    shutil.rmtree(next(Path("template/pairs").iterdir()))
    assert_rejected(*TEMPLATE, cause="template.nii.gz: has changed")
    run_command(*TEMPLATE, "--smoothness", 2, "--overwrite")
    assert len(list(Path("template/pairs").iterdir())) == 3


@pytest.mark.parametrize("name", ["results.csv", "index.html"])
def test_modified_overview_file_is_kept(project, cohort, run_command, assert_rejected, name):
    run_command(*BATCH)
    add_column(f"study/{name}")
    expected = read_files("study")
    run_command(*BATCH)
    assert read_files("study") == expected
    shutil.copy(cohort / "images/s4.nii.gz", "scans")
    assert_rejected(*BATCH, cause=f"{name}: has changed")
    Path("study", name).rename("study/rated")
    assert "already finished: 3" in run_command(*BATCH)
    assert len(read_table("study/results.csv")) == 4


def test_table_that_is_modified_during_the_run_is_kept(project):
    def edit_table(stage, fraction):
        if stage == "pairs" and 0 < fraction < 1:
            Path("study/results.csv").write_text("edited")

    with pytest.warns(voxwarp.InputWarning, match="results.csv: was changed during the run"):
        voxwarp.batch("atlas.nii.gz", "scans", "study", transform="rigid", progress=edit_table)
    assert Path("study/results.csv").read_text() == "edited"
    assert voxwarp.load_study("study").is_finished


def test_modified_and_foreign_files_of_a_pair_are_kept(project, run_command, assert_rejected):
    run_command(*BATCH)
    directory = next(Path("study/pairs").iterdir())
    (directory / "report.html").unlink()
    append_bytes(directory / "moved.nii.gz")
    assert_rejected(*BATCH, cause="moved.nii.gz: has changed")
    (directory / "moved.png").write_text("a screenshot")
    assert_rejected(*BATCH, "--overwrite", cause="moved.png: is not part of")


def test_modified_propagated_files_are_kept(project, run_command, assert_rejected):
    run_command(*BATCH)
    run_command(*APPLY)
    edited_path = min(Path("propagated").glob("*.nii.gz"))
    append_bytes(edited_path)
    add_column("propagated/volumes.csv")
    expected = read_files("propagated")
    Path("atlas_labels.nii.gz").touch()
    run_command(*APPLY)
    assert read_files("propagated") == expected
    max(Path("propagated").glob("*.nii.gz")).unlink()
    assert_rejected(*APPLY, cause="volumes.csv: has changed")
    Path("propagated/volumes.csv").unlink()
    run_command(*APPLY)
    assert read_files("propagated")[edited_path] == expected[edited_path]
    atlas = nib.load("atlas_labels.nii.gz")
    nib.Nifti1Image(np.asarray(atlas.dataobj) * 2, atlas.affine).to_filename("atlas_labels.nii.gz")
    assert_rejected(*APPLY)
    run_command(*APPLY, "--overwrite")
    assert "20_mm3" in read_table("propagated/volumes.csv")[0]
    assert edited_path.read_bytes() != expected[edited_path][0]


def test_output_of_a_pair_that_now_fails_is_deleted_only_with_overwrite(project, run_command, assert_rejected):
    run_command(*BATCH)
    run_command(*APPLY)
    edited_path = min(Path("propagated").glob("*.nii.gz"))
    append_bytes(edited_path)
    Path("scans/s0.nii").write_bytes(b"corrupt")
    shutil.rmtree(min(Path("study/pairs").iterdir()))
    run_command(*BATCH, status=3)
    assert_rejected(*APPLY, cause=f"{edited_path.name}: has changed")
    run_command(*APPLY, "--overwrite")
    assert not edited_path.exists()


def test_fill_value_is_applied_and_identifies_the_output(project, run_command, assert_rejected):
    atlas = nib.load("atlas.nii.gz")
    nib.Nifti1Image(atlas.get_fdata()[:35], atlas.affine).to_filename("left_half.nii.gz")
    run_command(*BATCH)
    command = ["apply", "left_half.nii.gz", *APPLY[2:]]
    run_command(*command, "--fill", -7)
    assert [nib.load(path).get_fdata()[-1].max() for path in Path("propagated").glob("*.nii.gz")] == [-7] * 3
    assert_rejected(*command)
    result = voxwarp.load_result(min(Path("study/pairs").iterdir()))
    assert result.apply("left_half.nii.gz", fill=-7).data[-1].max() == -7


def test_swapped_images_are_detected(project, run_command, assert_rejected):
    run_command(*BATCH)
    run_command(*APPLY)
    swap_files("scans/s0.nii", "scans/s1.nii")
    assert_rejected(*BATCH, cause="2 of 3 results for other inputs")
    assert_rejected(*APPLY, cause="s0.nii: has changed since")
    run_command(*APPLY, "--force")
    for directory in sorted(Path("study/pairs").iterdir())[:2]:
        shutil.rmtree(directory)
    assert "already finished: 1" in run_command(*BATCH)
    assert_rejected(*APPLY, cause="was written for other inputs")


@pytest.mark.parametrize("command", [BATCH, TEMPLATE], ids=["batch", "template"])
def test_replaced_image_is_detected_by_apply(project, cohort, run_command, run_failing_command, command):
    run_command(*command)
    nib.load(cohort / "images/s5.nii.gz").to_filename("scans/s2.nii")
    study_name = command[command.index("-o") + 1]
    assert "s2.nii: has changed since" in run_failing_command(*APPLY[:2], study_name, *APPLY[3:])


def test_moved_and_touched_project_resumes(project, tmp_path, run_command, monkeypatch):
    Path("pairs.csv").write_text("fixed,moving\nscans/s1.nii,scans/s0.nii\nscans/s2.nii,scans/s0.nii\n")
    commands = [BATCH, TEMPLATE, APPLY, ["batch", "--pairs", "pairs.csv", "--transform", "rigid", "-o", "table"]]
    for command in commands:
        run_command(*command)
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "moved", copy_function=shutil.copyfile))
    expected = read_files(".", "*.nii.gz")
    for command in commands * 2:
        run_command(*command)
    assert read_files(".", "*.nii.gz") == expected
    for path in ("study/results.csv", "template/results.csv", "table/results.csv", "propagated/volumes.csv"):
        assert all(Path(row["moving"]).is_relative_to(tmp_path / "moved") for row in read_table(path))
    run_command(*BATCH[:3], project / "scans/s0.nii", *BATCH[3:])
    assert len({row["folder"] for row in read_table("study/results.csv")}) == 4


def test_output_named_after_a_bundled_resource_resumes(project, run_command):
    """The image is corrupt, so nothing is registered to the large template. Rows have fingerprints regardless."""
    Path("corrupt.nii").write_bytes(b"corrupt")
    fingerprints = set()
    for _ in range(2):
        run_command("batch", "mni152", "corrupt.nii", "-o", "mni152", status=3)
        fingerprints.add(voxwarp.load_study("mni152").rows[0].fingerprint)
        Path("mni152/notes.txt").write_text("notes")
    assert len(fingerprints) == 1


@pytest.mark.parametrize("command", [BATCH, TEMPLATE], ids=["batch", "template"])
def test_results_of_two_algorithm_revisions_are_not_mixed(project, run_command, assert_rejected, monkeypatch, command):
    run_command(*command)
    expected = read_files(".")
    monkeypatch.setattr("voxwarp.cohort.fingerprints.ALGORITHM_REVISION", 10**6)
    assert "another version of the algorithm" in run_command(*command)
    assert read_files(".") == expected
    shutil.rmtree(next(Path().glob("*/pairs/*")))
    assert_rejected(*command, cause="new ones cannot be added")
    run_command(*command, "--overwrite")
    assert "another version" not in run_command(*command)


@pytest.mark.parametrize(
    ("options", "depends_on_weights"),
    [({"model": "brain"}, True), ({}, True), ({"model": None}, False), ({"same_subject": True}, False)],
)
def test_fingerprint_has_the_bundled_weights_if_they_may_be_used(
    project, monkeypatch, tmp_path, options, depends_on_weights
):
    Path("corrupt.nii").write_bytes(b"corrupt")
    Path("pairs.csv").write_text("fixed,moving\ncorrupt.nii,corrupt.nii\n")
    monkeypatch.setattr("voxwarp.cohort.executor.TaskExecutor.run", lambda *_: [])
    weights = Path(shutil.copy(BUNDLED_MODELS["brain"], tmp_path))

    def compute_fingerprint():
        return voxwarp.batch(pairs="pairs.csv", output="study", **options).rows[0].fingerprint

    expected = compute_fingerprint()
    monkeypatch.setitem(BUNDLED_MODELS, "brain", weights)
    assert compute_fingerprint() == expected
    content = bytearray(weights.read_bytes())
    content[-4] ^= 1
    weights.write_bytes(content)
    assert (compute_fingerprint() != expected) == depends_on_weights


@pytest.mark.parametrize("command", [BATCH, TEMPLATE], ids=["batch", "template"])
def test_auto_and_none_are_different_options(project, run_command, assert_rejected, command):
    assert "none for 3" in run_command(*command, "--model", "NONE")
    assert_rejected(*command)
    run_command(*command, "--overwrite")
    assert_rejected(*command, "--model", "none")


@pytest.mark.parametrize("keyword", ["auto", "none"])
@pytest.mark.parametrize(
    "command",
    [["register", "atlas.nii.gz", "scans/s0.nii"], BATCH[:3], [*TEMPLATE[:2], "--rounds", 1]],
    ids=["register", "batch", "template"],
)
def test_model_keyword_is_not_a_path(project, run_command, keyword, command):
    Path(keyword).write_text("not a model")
    run_command(*command, "--model", keyword, "-o", "output")
    Path(keyword).unlink()
    Path("output").rename(keyword)
    run_command(*command, "--model", keyword, "-o", keyword, "--overwrite")


def test_images_beside_results_and_foreign_manifests_are_found(project, run_cli, run_command):
    for index in range(3):
        Path(f"scans/sub-{index}").mkdir()
        Path(f"scans/s{index}.nii").rename(f"scans/sub-{index}/t1.nii")
    assert (
        run_cli("register", "atlas.nii.gz", "scans/sub-0/t1.nii", "--transform", "rigid", "-o", "scans/sub-0")[0] == 0
    )
    Path("scans/sub-1/study.json").write_text(json.dumps({"name": "unrelated"}))
    run_command(*BATCH[:2], "scans/sub-2/t1.nii", "-o", "scans/sub-2", *BATCH[5:])
    run_command(*APPLY[:2], "scans/sub-2", "--inverse", "-o", "scans/sub-2/labels")
    create_empty_files(Path("scans"), "derivatives/t1.nii", ".trash/t1.nii", "sub-1/t1_seg.nii")
    messages = run_command(*BATCH)
    expected = [str(project / f"scans/sub-{index}/t1.nii") for index in range(3)]
    assert [row["moving"] for row in read_table("study/results.csv")] == expected
    for name in ("derivatives", ".trash", "sub-1/t1_seg.nii", "sub-0/moved.nii.gz"):
        assert str(project / "scans" / name) in messages
    assert "Skipped 2 (no match for sub-0/*)" in run_command(*BATCH, "--pattern", "sub-0/*")


def test_warnings_of_every_pair_are_kept_and_shown(project, run_command):
    for path, factor in (("scans/s0.nii", 1), ("scans/s1.nii", 0)):  # The blank image fails after its warning.
        image = nib.load(path, mmap=False)
        image.header.set_zooms((1.9, 1.9))
        nib.Nifti1Image(image.get_fdata() * factor, None, image.header).to_filename(path)
    for _ in range(2):
        assert "Warnings    in 2 of 3" in run_command(*BATCH, status=3)
        assert ["pixdim" in row["warnings"] for row in read_table("study/results.csv")] == [True, True, False]
        assert Path("study/index.html").read_text("utf-8").count("Warning: ") == 2


@pytest.mark.parametrize("is_moved", [False, True], ids=["in_place", "moved"])
def test_finished_released_studies_are_not_recomputed(tmp_path, run_command, assert_rejected, monkeypatch, is_moved):
    root = restore_project(tmp_path)
    monkeypatch.chdir(root.rename(tmp_path / "moved") if is_moved else root)
    commands = [RELEASED_BATCH, TEMPLATE] if is_moved else [RELEASED_BATCH, TEMPLATE, APPLY]
    pattern = "*.nii.gz" if is_moved else "*"
    expected = read_files(".", pattern)
    for command in commands:
        run_command(*command)
    assert read_files(".", pattern) == expected
    for path in Path("scans").iterdir():  # They are identified by content from now on.
        path.touch()
    expected = read_files(".")
    for command in commands:
        run_command(*command)
    assert read_files(".") == expected
    assert_rejected(*RELEASED_BATCH, "--smoothness", 2)
    assert_rejected(*TEMPLATE, "--smoothness", 2)
    assert_rejected(*APPLY, "--interpolation", "nearest")


def list_model_options(directory):
    return [json.loads(path.read_text())["settings"]["model"] for path in Path(directory).glob("pairs/*/summary.json")]


@pytest.mark.parametrize("missing_count", [1, 3])
@pytest.mark.parametrize("command", [RELEASED_BATCH, TEMPLATE], ids=["batch", "template"])
def test_released_study_is_continued_without_a_model(tmp_path, run_command, monkeypatch, command, missing_count):
    monkeypatch.setattr("voxwarp.cohort.fingerprints.ALGORITHM_REVISION", 1)  # A later one cannot add pairs to it.
    monkeypatch.chdir(restore_project(tmp_path))
    directory = Path(command[command.index("-o") + 1])
    for result_directory in sorted(directory.glob("pairs/*"))[:missing_count]:
        shutil.rmtree(result_directory)
    assert "defaults to none" in run_command(*command)
    assert list_model_options(directory) == [None] * 3
    expected = read_files(".")
    run_command(*command)
    run_command(*command, "--model", "none")
    assert read_files(".") == expected
    run_command(*command, "--overwrite")
    assert list_model_options(directory) == ["auto"] * 3
    assert "defaults to none" not in run_command(*command)


@pytest.mark.parametrize("command", [RELEASED_BATCH, TEMPLATE], ids=["batch", "template"])
def test_released_study_with_the_brain_model_is_kept(tmp_path, run_command, assert_rejected, monkeypatch, command):
    monkeypatch.chdir(restore_project(tmp_path, bundled_model="brain"))
    expected = read_files(".")
    assert "They are kept" in run_command(*command, "--model", "brain")
    assert read_files(".") == expected
    assert_rejected(*command)


def test_unverifiable_released_studies_need_overwrite(tmp_path, run_command, assert_rejected, monkeypatch):
    monkeypatch.chdir(copy_moved_project(tmp_path))
    for command in (RELEASED_BATCH, TEMPLATE, APPLY):
        assert_rejected(*command)
    run_command(*RELEASED_BATCH, "--overwrite")
    assert all(Path(row["moving"]).exists() for row in read_table("study/results.csv"))


def test_modified_files_of_a_released_study_are_kept(tmp_path, assert_rejected, monkeypatch):
    monkeypatch.setattr("voxwarp.cohort.fingerprints.ALGORITHM_REVISION", 1)
    monkeypatch.chdir(restore_project(tmp_path))
    add_column("study/results.csv")
    shutil.rmtree(min(Path("study/pairs").iterdir()))
    assert_rejected(*RELEASED_BATCH, cause="results.csv: has changed")


@pytest.mark.parametrize("study_name", ["study", "template"])
def test_apply_verifies_the_images_of_a_released_study(
    tmp_path, run_command, run_failing_command, monkeypatch, study_name
):
    monkeypatch.chdir(restore_project(tmp_path))
    command = [*APPLY[:2], study_name, "--inverse", "-o", "repeated"]
    Path("scans/s0.nii.gz").touch()
    run_command(*command)
    shutil.copy("scans/s1.nii.gz", "scans/s0.nii.gz")
    assert "s0.nii.gz: has changed since" in run_failing_command(*command)
