"""`voxwarp motion`: its files, its rules for replacing them, and its messages."""

import csv
import json
import shutil
import tracemalloc
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from motion_series import SERIES_GRID, compute_errors_mm, make_random_walk, make_series, save_series
from numpy.testing import assert_allclose
from phantoms import make_grid, make_head_phantom, make_smooth_deformation, save_image
from scipy.spatial.transform import Rotation

import voxwarp
from voxwarp import Affine, Image, InputError
from voxwarp.cli import run
from voxwarp.io.locks import get_lock_path, hold_lock

MATRICES = make_random_walk(5)
FILE_NAMES = {"corrected.nii.gz", "reference.nii.gz", "transforms.tfm", "motion.tsv", "report.html", "summary.json"}


@pytest.fixture(scope="module")
def corrected_directory(tmp_path_factory):
    """A directory with bold.nii.gz, dwi.bvec and their result in motion/."""
    directory = tmp_path_factory.mktemp("motion")
    series_path = save_series(make_series(MATRICES).astype(np.int16), directory / "bold.nii.gz")
    np.savetxt(directory / "dwi.bvec", np.eye(3, 5, 1))
    assert run(["motion", *map(str, [series_path, "-o", directory / "motion", "--bvecs", directory / "dwi.bvec"])]) == 0
    return directory


@pytest.fixture(autouse=True)
def working_directory(corrected_directory, tmp_path, monkeypatch):
    shutil.copytree(corrected_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def read_itk_transforms(path):
    """Return the SimpleITK transform of each record. SimpleITK itself reads only the first of a list."""
    header, *records = Path(path).read_text().split("#Transform ")
    transforms = []
    for record in records:
        Path("record.tfm").write_text(f"{header}#Transform {record}")
        transforms.append(sitk.ReadTransform("record.tfm"))
    return transforms


def test_itk_reproduces_the_corrected_series_from_the_transforms():
    raw, corrected = (sitk.ReadImage(path, sitk.sitkFloat32) for path in ("bold.nii.gz", "motion/corrected.nii.gz"))
    reference = sitk.ReadImage("motion/reference.nii.gz")
    transforms = read_itk_transforms("motion/transforms.tfm")
    assert len(transforms) == len(MATRICES)
    assert corrected.GetSpacing()[3] == 2.5
    for index, transform in enumerate(transforms):
        expected = sitk.Resample(raw[:, :, :, index], reference, transform, sitk.sitkBSpline)
        assert_allclose(sitk.GetArrayFromImage(corrected)[index], sitk.GetArrayFromImage(expected), atol=0.05)


def test_table_has_fmripreps_columns_and_describes_the_motion():
    with Path("motion/motion.tsv").open() as file:
        header, *rows = csv.reader(file, delimiter="\t")
    assert " ".join(header) == "trans_x trans_y trans_z rot_x rot_y rot_z framewise_displacement dvars"
    assert rows[0][6:] == ["n/a", "n/a"]
    centre = np.array(json.loads(Path("motion/summary.json").read_text())["rotation_centre"])
    transforms = []
    for parameters in np.array([row[:6] for row in rows], float):
        rotation = Rotation.from_euler("xyz", parameters[3:]).as_matrix()
        transforms.append(Affine(nib.affines.from_matvec(rotation, centre + parameters[:3] - rotation @ centre)))
    assert compute_errors_mm(transforms, MATRICES).max() < 0.1


def test_bvecs_are_rotated_and_keep_their_length():
    vectors = np.loadtxt("motion/rotated.bvec")
    assert_allclose(np.linalg.norm(vectors, axis=0), [0, 1, 1, 1, 0], atol=1e-7)
    assert 1e-3 < np.abs(vectors - np.loadtxt("dwi.bvec")).max() < 0.1


def test_summary_lists_the_files_and_is_printed(run_cli):
    status, output, _ = run_cli("motion", "bold.nii.gz", "-o", "new/run", "--reference", "2")
    summary = json.loads(Path("new/run/summary.json").read_text())
    assert status == 0
    assert (summary["format"], summary["format_version"], summary["reference"]) == ("voxwarp-motion", 1, 2)
    assert {"summary.json", *summary["files"]} == set(read_files("new/run")) == FILE_NAMES
    assert f"{summary['temporal_snr_after']:.1f}" in output


def test_report_has_its_figures_and_escapes_the_file_name(run_cli):
    shutil.copy("bold.nii.gz", "<b>bold.nii.gz")
    assert run_cli("motion", "<b>bold.nii.gz", "-o", "escaped")[0] == 0
    html = Path("escaped/report.html").read_text("utf-8")
    assert "&lt;b&gt;bold" in html
    assert "<b>bold" not in html
    assert (html.count("<polyline"), html.count("data:image/jpeg")) == (8, 11)
    outliers = json.loads(Path("escaped/summary.json").read_text())["outliers"]
    assert outliers
    assert all(f"<tr><td>{outlier['volume']}</td>" in html for outlier in outliers)


def test_only_overwrite_replaces_a_result_and_other_files_stay(run_cli, run_failing_command):
    Path("motion/notes.txt").write_text("mine")
    before = read_files("motion")
    assert "--overwrite" in run_failing_command("motion", "bold.nii.gz", "-o", "motion")
    assert read_files("motion") == before
    assert run_cli("motion", "bold.nii.gz", "-o", "motion", "--overwrite")[0] == 0
    assert set(read_files("motion")) == {*FILE_NAMES, "notes.txt"}


def test_inputs_and_foreign_files_are_never_replaced(run_failing_command, saved_result):
    before = read_files("motion")
    for arguments in (["motion/corrected.nii.gz"], ["bold.nii.gz", "--reference", "motion/reference.nii.gz"]):
        assert "is an input" in run_failing_command("motion", *arguments, "-o", "motion", "--overwrite")
    assert read_files("motion") == before
    shutil.copytree(saved_result, "registration")
    assert "never replaced" in run_failing_command("motion", "bold.nii.gz", "-o", "registration", "--overwrite")
    assert read_files("registration") == read_files(saved_result)


def test_concurrent_run_is_rejected(run_failing_command):
    with hold_lock(get_lock_path(Path("motion").resolve(), "")):
        assert "another run" in run_failing_command("motion", "bold.nii.gz", "-o", "motion", "--overwrite")


def test_failure_during_the_pass_leaves_the_old_result(run_failing_command):
    before = read_files("motion")
    Path("truncated.nii.gz").write_bytes(Path("bold.nii.gz").read_bytes()[:-20_000])
    arguments = ("-o", "motion", "--overwrite", "--reference", shutil.copy("motion/reference.nii.gz", "."))
    assert "truncated.nii.gz" in run_failing_command("motion", "truncated.nii.gz", *arguments)
    assert read_files("motion") == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("motion/reference.nii.gz", "holds one volume"),
        ("absent.nii.gz", "no such file"),
        ("blank.nii.gz", "are blank"),
        ("blank.nii.gz --reference 1", "volume 1: every voxel has the same value"),
        ("bold.nii.gz --reference 5", "has no volume 5"),
        ("bold.nii.gz --reference -1", "has no volume -1"),
        ("bold.nii.gz --reference distant.nii.gz", "does not lie on the series"),
        ("bold.nii.gz --mask distant.nii.gz", "distant.nii.gz: does not lie on"),
        ("bold.nii.gz --mask empty.nii.gz", "empty.nii.gz: "),
        ("bold.nii.gz --bvecs motion/motion.tsv", "not a table of numbers"),
    ],
)
def test_invalid_input_gives_one_line_and_no_directory(run_failing_command, arguments, cause):
    save_series(np.zeros((*SERIES_GRID.shape, 3), np.int16), "blank.nii.gz")
    save_image(Image(np.zeros(SERIES_GRID.shape), SERIES_GRID), "empty.nii.gz")
    save_image(Image(np.ones((4, 4, 4)), make_grid((4, 4, 4), centre=(900, 0, 0))), "distant.nii.gz")
    assert cause in run_failing_command("motion", *arguments.split(), "-o", "rejected")
    assert not Path("rejected").exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"transform": "rigd"}, "Choose from"),
        ({"reference": True}, "has no volume True"),
        ({"reference": 1.5}, "has no volume 1.5"),
        ({"affine": np.eye(4)}, "has its own geometry"),
        ({"bvecs": np.zeros((3, 4))}, "has 5 volumes"),
    ],
)
def test_invalid_arguments_are_rejected(options, cause):
    with pytest.raises(InputError, match=cause):
        voxwarp.correct_motion("bold.nii.gz", **options)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("summary.json", '"format_version": 1', '"format_version": 2', "newer voxwarp"),
        ("summary.json", '"volume_count": 5', '"volume_count": 6', "holds 5 transforms"),
        ("summary.json", '"series_grid"', '"other"', "summary.json: is corrupt"),
    ],
)
def test_apply_rejects_a_corrupt_or_newer_directory(run_failing_command, name, old, new, cause):
    path = Path("motion", name)
    path.write_text(path.read_text().replace(old, new))
    assert cause in run_failing_command("apply", "bold.nii.gz", "motion", "-o", "moved.nii.gz")


def test_deformable_directory_has_a_field_for_each_phase(run_cli):
    grid = make_grid((40, 46, 1), 3)
    volumes = [make_head_phantom(grid, make_smooth_deformation(size, flat=True))[0].data for size in (0, 2, 3)]
    save_series(np.stack(volumes, -1), "cine.nii.gz", grid)
    result = voxwarp.correct_motion("cine.nii.gz", "motion", transform="deformable", overwrite=True)
    fields = {f"warp_000{index}.nii.gz" for index in range(3)}
    assert set(read_files("motion")) == FILE_NAMES - {"transforms.tfm"} | fields
    assert np.abs(result.transforms[-1].displacement).max() > 1
    assert run_cli("apply", "cine.nii.gz", "motion", "--interpolation", "cubic", "-o", "moved.nii.gz")[0] == 0
    assert_allclose(nib.load("moved.nii.gz").dataobj, result.corrected.dataobj, atol=1e-4)
    assert run_cli("jacobian", "motion", "-o", "jacobian.nii.gz")[0] == 0
    assert nib.load("jacobian.nii.gz").shape == (*grid.shape, 3)
    assert run_cli("motion", "cine.nii.gz", "-o", "motion", "--overwrite")[0] == 0
    assert set(read_files("motion")) == FILE_NAMES


def test_memory_does_not_grow_with_the_series(monkeypatch):
    monkeypatch.setattr("voxwarp.motion.streaming._BATCH_VOXELS", 1)
    monkeypatch.setattr("voxwarp.motion.streaming._MAX_MMAP_THRESHOLD_BYTES", 1)
    monkeypatch.setattr("voxwarp.motion.job._MAX_CACHED_VOXELS", 1)
    series = np.asarray(nib.load("bold.nii.gz").dataobj)
    peaks = []
    for repeat_count in (2, 40):
        save_series(series.repeat(repeat_count, 3), "long.nii")
        tracemalloc.start()
        try:
            voxwarp.correct_motion("long.nii", "long", overwrite=True, threads=1)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert peaks[1] - peaks[0] < 0.1 * 38 * series.nbytes
