"""The manual's `sh` and `python` examples run as written. Blocks marked `text` are synopses with placeholders."""

import logging
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
import torch
from motion_series import make_random_walk, make_series, save_series
from phantoms import make_affine, make_grid, make_head_phantom, make_smooth_deformation, save_image

import voxwarp
from voxwarp import Affine, LabelMap
from voxwarp.geometry.resample import resample

ROOT = Path(__file__).parents[2]
# The programs whose commands run in the tests of each page. test_install.py covers `pip` and `make`.
TESTED_PROGRAMS = {
    "README.md": {"voxwarp", "python", "pip", "make"},
    "docs/conventions.md": {"voxwarp", "antsApplyTransforms"},
    "docs/extending.md": {"python"},
    "docs/jobs.md": {"voxwarp"},
    "docs/motion.md": {"voxwarp", "python"},
    "docs/python.md": {"python"},
    "docs/results.md": {"voxwarp"},
    "docs/studies.md": {"voxwarp", "python"},
    "docs/training.md": {"voxwarp", "torchrun"},
}


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def read_commands(page):
    """Return the argument list of each shell command on `page`, with training shortened to two steps."""
    lines = "".join(read_code_blocks(page, "sh")).replace("--minutes 5", "--steps 2").splitlines()
    return [command for line in lines if (command := shlex.split(line, comments=True))]


def read_arguments(page, program):
    argument_lists = [arguments for name, *arguments in read_commands(page) if name == program]
    assert argument_lists, f"{page} has no {program} example"
    return argument_lists


def run_cli_examples(run_cli, page, scheduler=None):
    """Run the voxwarp commands of `page`. Studies use `scheduler`, which saves starting their workers."""
    for arguments in read_arguments(page, "voxwarp"):
        if arguments[0] in ("batch", "template") or arguments[2] == "study":
            arguments += ["--scheduler", scheduler]
        status, _, messages = run_cli(*arguments)
        assert status == 0, (arguments, messages)


def run_python_examples(page):
    """Run the Python blocks of `page` in order, and return their variables."""
    variables = {}
    for block in read_code_blocks(page, "python"):
        exec(block, variables)
    return SimpleNamespace(**variables)


def list_missing_files(*names):
    return [name for name in names if not Path(name).exists()]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def phantom_pair_files(pair):
    for path in (pair.fixed, pair.moving, pair.labels[1]):
        shutil.copy(path, ".")


@pytest.fixture
def slice_files():
    Path("scans").mkdir()
    for index in range(4):
        image, _ = make_head_phantom(make_grid((60, 70), 2), make_smooth_deformation(2, index, flat=True))
        save_image(image, Path(f"scans/{index}.nii.gz"))


@pytest.fixture
def brain_files():
    """Write coarse, displaced copies of the MNI152 template under the names that the pages use."""
    template = voxwarp.read_image("mni152")

    def write_brain(name, offset, spacing=3):
        transform = Affine(make_affine((offset, -offset, 2), (offset, 3, -4)))
        return save_image(resample(template, transform, template.grid.with_spacing(spacing)), Path(f"{name}.nii.gz"))

    Path("bids").mkdir()
    for offset, name in enumerate(["fixed", "moving", "t1", "baseline", "followup", "bids/sub-1_T1w"]):
        write_brain(name, offset)
    for name, source in {"moving_labels": "moving.nii.gz", "atlas_labels": "mni152"}.items():
        image = voxwarp.read_image(source)
        save_image(LabelMap((image.data > 0.7 * image.data.max()).astype("u1"), image.grid), Path(f"{name}.nii.gz"))
    volume = nib.load(write_brain("bold", 4, spacing=5))
    nib.concat_images([volume] * 3).to_filename("bold.nii.gz")


@pytest.fixture
def training_files(cohort):
    shutil.copytree(cohort / "images", "scans")
    shutil.copytree(cohort / "labels", "labels")
    for name, source in {"atlas": "atlas_images", "a": "images/s0", "b": "images/s1"}.items():
        shutil.copy(cohort / f"{source}.nii.gz", f"{name}.nii.gz")


@pytest.fixture
def study_files(cohort):
    shutil.copytree(cohort, "labelled")
    for name, source in {"atlas": "atlas_images", "atlas_labels": "atlas_labels", "subject": "images/s0"}.items():
        shutil.copy(cohort / f"{source}.nii.gz", f"{name}.nii.gz")
    for index in range(3):
        directory = Path(f"bids/sub-{index}/anat")
        directory.mkdir(parents=True)
        shutil.copy(cohort / f"images/s{index}.nii.gz", directory / f"sub-{index}_T1w.nii.gz")


@pytest.fixture
def restore_log_level():
    logger = logging.getLogger("voxwarp")
    level = logger.level
    yield
    logger.setLevel(level)


def test_every_page_with_examples_has_tests_for_them():
    pages = [path.relative_to(ROOT).as_posix() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))]
    pages.remove("docs/gpu.md")  # Its examples need a GPU.
    actual = {}
    for page in pages:
        programs = {command[0] for command in read_commands(page)}
        if read_code_blocks(page, "python"):
            programs.add("python")
        if programs:
            actual[page] = programs
    assert actual == TESTED_PROGRAMS


@pytest.mark.slow
def test_readme_examples_write_their_outputs(run_cli, brain_files):
    run_cli_examples(run_cli, "README.md")
    run_python_examples("README.md")
    assert not list_missing_files("labels_on_fixed.nii.gz", "result/report.html", "from_python/warp.nii.gz")


@pytest.mark.slow
def test_task_and_result_examples_write_their_outputs(run_cli, brain_files, training_files, scheduler):
    run_cli_examples(run_cli, "docs/jobs.md", scheduler)
    run_cli_examples(run_cli, "docs/results.md")  # It uses the results of the first page.
    assert nib.load("bold_in_mni.nii.gz").shape[3] == 3
    assert not list_missing_files("native_labels/volumes.csv", "change.nii.gz", "model_study/results.csv")
    assert not list_missing_files("labels_on_t1.nii.gz", "t1_to_mni_flirt.mat", "scores.csv")


def test_motion_examples_write_their_outputs(run_cli):
    save_series(make_series(make_random_walk(3)), "bold.nii.gz")
    shutil.copy("bold.nii.gz", "cine.nii.gz")
    run_cli_examples(run_cli, "docs/motion.md")
    assert not list_missing_files("motion/report.html", "volume_change.nii.gz")
    variables = run_python_examples("docs/motion.md")
    assert variables.corrected.shape == variables.corrected_array.shape == variables.bold.shape


@pytest.mark.skipif(not shutil.which("antsApplyTransforms"), reason="ANTs is not on PATH")
def test_ants_example_reproduces_the_moved_image(run_cli, phantom_pair_files):
    run_cli_examples(run_cli, "docs/conventions.md")
    (arguments,) = read_arguments("docs/conventions.md", "antsApplyTransforms")
    subprocess.run(["antsApplyTransforms", *arguments], check=True)
    actual = nib.load("moved_by_ants.nii.gz").get_fdata()
    expected = nib.load("result/moved.nii.gz").get_fdata()
    assert np.abs(actual - expected).mean() < 1e-3 * expected.max()


@pytest.mark.slow
def test_training_examples_write_their_outputs(run_cli, training_files):
    run_cli_examples(run_cli, "docs/training.md")
    assert not list_missing_files("result/warp.nii.gz", "any_contrast.safetensors")


@pytest.mark.slow
def test_torchrun_example_writes_a_model(training_files):
    (arguments,) = read_arguments("docs/training.md", "torchrun")
    free_loopback_port = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([sys.executable, "-m", "torch.distributed.run", *free_loopback_port, *arguments], check=True)
    assert not list_missing_files("parallel.safetensors")


@pytest.mark.slow
def test_study_examples_write_their_outputs(run_cli, study_files, scheduler):
    run_cli_examples(run_cli, "docs/studies.md", scheduler)
    assert not list_missing_files("native_labels/volumes.csv", "average/template.nii.gz", "fused.nii.gz")


def test_slurm_example_runs_on_a_substitute_cluster(study_files, scheduler, monkeypatch):
    class SchedulerAddress(str):
        def scale(self, jobs):
            """Do nothing, since the test's workers are already running."""

    @contextmanager
    def open_cluster(**_resources):
        yield SchedulerAddress(scheduler)

    monkeypatch.setitem(sys.modules, "dask_jobqueue", SimpleNamespace(SLURMCluster=open_cluster))
    example = run_python_examples("docs/studies.md")
    assert [row.verdict for row in example.study.rows] == ["ok"] * 3


@pytest.mark.slow
def test_python_examples_do_what_the_page_says(phantom_pair_files, slice_files, restore_log_level, capsys, caplog):
    torch.manual_seed(0)
    example = run_python_examples("docs/python.md")
    assert example.loaded.verdict == "ok"
    assert [row.verdict for row in example.study.rows] == ["ok"] * 4
    assert "ArgumentError" in capsys.readouterr().out
    assert any(record.name.startswith("voxwarp.") and "label" in record.getMessage() for record in caplog.records)
    compute_loss = example.similarity_loss
    fixed, moving = example.images[:1], example.images[1:2]
    assert compute_loss(fixed, example.warped) < compute_loss(fixed, moving) - 0.02
    fixed, moving = example.images.chunk(2)
    moved = example.warp(moving, example.network(fixed, moving))
    assert compute_loss(fixed, moved) < compute_loss(fixed, moving) - 0.02


def test_custom_metric_example_aligns_the_images(slice_files):
    result = run_python_examples("docs/extending.md").robust
    fixed, moving = (voxwarp.read_image(f"scans/{index}.nii.gz").data for index in range(2))
    assert result.summary["found"]["metric_used"] == "charbonnier"
    assert np.abs(result.moved.data - fixed).mean() < 0.5 * np.abs(moving - fixed).mean()


def test_custom_regularizer_example_displaces_along_one_axis(slice_files):
    result = run_python_examples("docs/extending.md").restricted
    right_mm, anterior_mm, _ = np.abs(result.transform.displacement).max(axis=(0, 1, 2))
    assert right_mm < 1e-3
    assert anterior_mm > 1
