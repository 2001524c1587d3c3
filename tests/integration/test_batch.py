"""`batch`, and `apply` on its study: the results, reruns, and the reporting of errors."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from phantoms import make_grid, make_head_phantom, save_image
from studies import create_empty_files, get_result_times, read_table, use_in_process_pool

import voxwarp
from voxwarp import Image, InputError
from voxwarp.cohort.directory import lock_study
from voxwarp.errors import ResourceError
from voxwarp.io.files import stage_output


def copy_three_subjects(source_directory, target_directory):
    return shutil.copytree(source_directory, target_directory, ignore=shutil.ignore_patterns("s[345].nii.gz"))


@pytest.fixture
def fixed_path(cohort):
    return cohort / "atlas_images.nii.gz"


@pytest.fixture
def image_directory(cohort, tmp_path):
    return copy_three_subjects(cohort / "images", tmp_path / "scans")


@pytest.fixture
def study_directory(tmp_path):
    return tmp_path / "study"


@pytest.fixture
def batch_command(fixed_path, image_directory, study_directory):
    return ["batch", fixed_path, image_directory, "-o", study_directory]


@pytest.fixture
def run_batch(run_cli, batch_command, monkeypatch):
    use_in_process_pool(monkeypatch)
    return lambda *options: run_cli(*batch_command, *options)


@pytest.mark.parametrize("pool_name", ["local", "cluster"])
def test_each_result_equals_that_of_register(
    request, run_cli, batch_command, cohort, image_directory, study_directory, pool_name
):
    fixed_labels = cohort / "atlas_labels.nii.gz"
    labels_directory = copy_three_subjects(cohort / "labels", study_directory.with_name("labels"))
    options = ["--labels", fixed_labels, labels_directory, "--smoothness", 2]
    if pool_name == "cluster":
        options += ["--scheduler", request.getfixturevalue("scheduler")]
    assert run_cli(*batch_command, *options)[0] == 0
    rows = read_table(study_directory / "results.csv")
    assert [row["moving"] for row in rows] == list(map(str, sorted(image_directory.iterdir())))
    for row in rows:
        labels = fixed_labels, row["moving_labels"]
        expected = voxwarp.register(row["fixed"], row["moving"], labels=labels, smoothness=2)
        actual = voxwarp.load_result(study_directory / row["folder"])
        assert_array_equal(actual.transform.vectors, expected.transform.vectors)
        assert float(row["dice"]) == pytest.approx(expected.summary["dice"]["after"], abs=1e-6)
        assert float(row["dice"]) > float(row["dice_before"])


@pytest.fixture
def corrupt_path(image_directory):
    path = image_directory / "bad.nii.gz"
    path.write_bytes((image_directory / "s0.nii.gz").read_bytes()[:900])
    return path


@pytest.mark.usefixtures("corrupt_path")
def test_corrupt_image_fails_alone(run_batch, study_directory):
    status, _, stderr = run_batch()
    assert status == 3
    assert "bad.nii.gz: is corrupt" in stderr
    assert [row["verdict"] for row in read_table(study_directory / "results.csv")] == ["failed", "ok", "ok", "ok"]


def test_rerun_computes_only_incomplete_and_failed_pairs(run_batch, corrupt_path, cohort, study_directory):
    run_batch()
    first_times = get_result_times(study_directory)
    names = sorted(first_times)
    (study_directory / "pairs" / names[0] / "summary.json").unlink()
    (study_directory / "pairs" / names[1] / "warp.nii.gz").unlink()
    notes_path = study_directory / "pairs" / names[0] / "my notes.txt"
    notes_path.write_text("kept")
    shutil.copy(cohort / "images/s5.nii.gz", corrupt_path)
    assert run_batch()[0] == 0
    second_times = get_result_times(study_directory)
    assert [first_times[name] == second_times[name] for name in names] == [False, False, True]
    assert len(second_times) == 4
    assert notes_path.read_text() == "kept"
    assert run_batch()[0] == 0
    assert get_result_times(study_directory) == second_times


def test_overwrite_recomputes_every_pair(run_batch, study_directory):
    run_batch()
    first_times = get_result_times(study_directory)
    assert run_batch("--transform", "affine", "--overwrite")[0] == 0
    second_times = get_result_times(study_directory)
    assert second_times.keys() == first_times.keys()
    assert not second_times.items() & first_times.items()


def test_pair_table_from_a_spreadsheet_with_masks(run_cli, cohort, fixed_path, image_directory, tmp_path, monkeypatch):
    use_in_process_pool(monkeypatch)
    mask_path = cohort / "labels/s0.nii.gz"
    shutil.copy(image_directory / "s1.nii.gz", tmp_path / "=1+1 <b>.nii.gz")
    lines = ["My study;;", "Fixed;MOVING;Moving Mask", f"{fixed_path};scans/s0.nii.gz;{mask_path}", ";;"]
    lines += ["scans/s2.nii.gz;=1+1 <b>.nii.gz;", f"{fixed_path};missing.nii.gz;"]
    (tmp_path / "pairs.csv").write_text("\r\n".join(lines), "utf-8-sig")
    status, _, stderr = run_cli("batch", "--pairs", tmp_path / "pairs.csv", "-o", tmp_path / "out")
    masked_row, markup_row, missing_row = read_table(tmp_path / "out/results.csv")
    assert (status, markup_row["verdict"], missing_row["verdict"], missing_row["folder"]) == (3, "ok", "failed", "")
    assert "missing.nii.gz: no such file" in stderr
    assert "<b>" not in (tmp_path / "out/index.html").read_text("utf-8")
    expected = voxwarp.register(fixed_path, image_directory / "s0.nii.gz", moving_mask=mask_path)
    assert_array_equal(voxwarp.load_result(tmp_path / "out" / masked_row["folder"]).moved, expected.moved)


def test_warning_of_a_task_is_printed_and_stored(run_batch, image_directory, study_directory):
    image = nib.load(image_directory / "s1.nii.gz")
    image.header.set_zooms((1.9, 1.9))
    nib.Nifti1Image(image.get_fdata(), None, image.header).to_filename(image_directory / "s1.nii.gz")
    assert f"warning: {image_directory / 's1.nii.gz'}: its sform and pixdim disagree" in run_batch()[2]
    assert [bool(row["warnings"]) for row in read_table(study_directory / "results.csv")] == [False, True, False]


def test_missing_fixed_image_is_rejected_before_any_output(run_failing_command, batch_command, study_directory):
    assert "no such file" in run_failing_command("batch", study_directory.with_name("no.nii"), *batch_command[2:])
    assert not study_directory.exists()


def test_moving_images_are_required(run_failing_command, fixed_path, study_directory):
    assert "FIXED and MOVING" in run_failing_command("batch", fixed_path, "-o", study_directory)
    assert not study_directory.exists()


def test_input_directory_cannot_be_the_output(run_failing_command, batch_command, image_directory):
    assert "cannot be the output" in run_failing_command(*batch_command[:-1], image_directory)


def test_foreign_table_is_not_replaced(run_failing_command, batch_command, study_directory):
    create_empty_files(study_directory, "results.csv")
    assert "is not part of a voxwarp output" in run_failing_command(*batch_command)


def test_pair_table_is_not_replaced(run_failing_command, fixed_path, study_directory):
    [table_path] = create_empty_files(study_directory, "results.csv")
    table_path.write_text(f"fixed,moving\n{fixed_path},{fixed_path}\n")
    assert "is an input" in run_failing_command("batch", "--pairs", table_path, "-o", study_directory)


def test_concurrent_run_is_rejected(run_failing_command, batch_command, study_directory):
    with lock_study(study_directory, "batch", [], overwrite=False), ThreadPoolExecutor(1) as executor:
        assert "another run is writing" in executor.submit(run_failing_command, *batch_command).result()


def test_study_of_another_command_is_rejected(run_failing_command, image_directory, study_directory):
    study_directory.mkdir()
    voxwarp.Study(study_directory, "batch", []).save()
    assert "written by voxwarp batch" in run_failing_command("template", image_directory, "-o", study_directory)


def test_full_disk_stops_the_run_and_the_study_resumes(cohort, fixed_path, image_directory, tmp_path, monkeypatch):
    def fail_with_full_disk(_image, path):
        with stage_output(path.parent, path):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    use_in_process_pool(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr("voxwarp.registration.result.write_image", fail_with_full_disk)
        with pytest.raises(ResourceError, match="No space left"):
            voxwarp.batch(fixed_path, image_directory, tmp_path / "out")
    assert not get_result_times(tmp_path / "out")
    assert {row["verdict"] for row in read_table(tmp_path / "out/results.csv")} == {"pending"}
    with pytest.raises(InputError, match="not a finished study"):
        voxwarp.apply_to_study(cohort / "atlas_labels.nii.gz", tmp_path / "out", tmp_path / "propagated")
    study = voxwarp.batch(fixed_path, image_directory, tmp_path / "out")
    assert [row.verdict for row in study.rows] == ["ok"] * 3


def test_client_of_the_caller_runs_a_study_and_stays_open(cohort, fixed_path, image_directory, scheduler, tmp_path):
    from distributed import Client

    with Client(scheduler, set_as_default=False) as client:
        study = voxwarp.batch(fixed_path, image_directory, tmp_path / "out", transform="rigid", scheduler=client)
        labels = voxwarp.apply_to_study(cohort / "atlas_labels.nii.gz", study, tmp_path / "labels", scheduler=client)
        assert client.status == "running"
    assert [bool(row.output) for row in labels.rows] == [True] * 3


@pytest.fixture
def apply_command(cohort, study_directory, tmp_path):
    return ["apply", cohort / "atlas_labels.nii.gz", study_directory, "-o", tmp_path / "propagated", "--inverse"]


def test_atlas_is_propagated_to_each_image_that_did_not_fail(
    run_batch, run_cli, apply_command, cohort, image_directory, study_directory, tmp_path
):
    distant_grid = make_grid((70, 80), 1.8, centre=(400, 0, 0))
    distant_image = Image(make_head_phantom(make_grid((70, 80), 1.8))[0].data, distant_grid)
    save_image(distant_image, image_directory / "distant.nii.gz")
    save_image(make_head_phantom(make_grid((50, 60), 2.5, (0, 0, 20)))[0], image_directory / "rotated.nii.gz")
    assert run_batch("--aligned")[0] == 3
    status, _, stderr = run_cli(*apply_command)
    assert status == 0
    assert f"left out: {image_directory / 'distant.nii.gz'}" in stderr
    rows = read_table(tmp_path / "propagated/volumes.csv")
    assert len(rows) == len(list(tmp_path.glob("propagated/*.nii.gz"))) == 4
    for row in rows:
        actual = nib.load(tmp_path / "propagated" / row["file"])
        result_directory = study_directory / "pairs" / row["file"].removesuffix(".nii.gz")
        expected = voxwarp.apply(cohort / "atlas_labels.nii.gz", result_directory, inverse=True)
        assert_array_equal(actual.dataobj, expected)
        voxel_volume = np.prod(nib.load(row["moving"]).header["pixdim"][1:4])
        assert float(row["1_mm3"]) == pytest.approx((actual.get_fdata() == 1).sum() * voxel_volume, rel=1e-5)


def test_propagation_requires_inverse(run_failing_command, apply_command, study_directory):
    study_directory.mkdir()
    voxwarp.Study(study_directory, "batch", []).save()
    assert "--inverse" in run_failing_command(*apply_command[:-1])


def test_propagated_files_are_kept_by_later_runs(
    run_batch, run_cli, run_failing_command, apply_command, fixed_path, tmp_path
):
    run_batch("--transform", "rigid")
    run_cli(*apply_command)
    expected_times = {path: path.stat().st_mtime_ns for path in tmp_path.glob("propagated/*.nii.gz")}
    assert len(expected_times) == 3
    assert run_cli(*apply_command)[0] == 0
    assert "--overwrite" in run_failing_command("apply", fixed_path, *apply_command[2:])
    assert {path: path.stat().st_mtime_ns for path in expected_times} == expected_times


def test_atlas_of_another_space_is_propagated_through_onward_transforms(
    run_batch, cohort, fixed_path, study_directory, tmp_path
):
    assert run_batch()[0] == 0
    image, labels = make_head_phantom(make_grid((60, 66), 2.2, (0, 0, 10)))
    atlas_path = save_image(labels, tmp_path / "labels.nii.gz")
    voxwarp.register(fixed_path, image).save(tmp_path / "onward")
    onward = [f"inv:{tmp_path / 'onward'}"]
    study = voxwarp.apply_to_study(atlas_path, study_directory, tmp_path / "propagated", onward=onward)
    for row in study.rows:
        expected = voxwarp.read_labels(cohort / "labels" / Path(row.inputs["moving"]).name).data
        assert (voxwarp.read_labels(study.folder / row.output).data == expected).mean() > 0.95
