"""Concurrent, interrupted and killed runs."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import voxwarp
import voxwarp.registration.pipeline
from voxwarp.cli import run

# Runs the command line, and sends itself a signal where it would call the function that argv names.
SIGNALLING_SCRIPT = """
import importlib, os, sys, time
from voxwarp.cli import main
signal_number, module, function = sys.argv[1:4]
del sys.argv[1:4]
def send_signal(*_, **__):
    os.kill(os.getpid(), int(signal_number))
    time.sleep(60)
setattr(importlib.import_module(module), function, send_signal)
main()
"""


def run_until_signal(signal_number, function_path, *arguments):
    command = [sys.executable, "-c", SIGNALLING_SCRIPT, int(signal_number), *function_path.rsplit(".", 1), *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)


def get_register_command(cohort, output_directory, image_name="s0"):
    images = cohort / "atlas_images.nii.gz", cohort / f"images/{image_name}.nii.gz"
    return list(map(str, ["register", *images, "--transform", "rigid", "-o", output_directory]))


@pytest.mark.parametrize("directory_exists", [False, True])
def test_one_of_two_concurrent_registrations_is_rejected(cohort, tmp_path, monkeypatch, capsys, directory_exists):
    output_directory = tmp_path / "result"
    if directory_exists:
        output_directory.mkdir()
    statuses = []
    render_report = voxwarp.registration.pipeline.render_report

    def start_second_run(*arguments, **options):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as executor:
            statuses.append(executor.submit(run, get_register_command(cohort, output_directory, "s1")).result())
        return render_report(*arguments, **options)

    monkeypatch.setattr("voxwarp.registration.pipeline.render_report", start_second_run)
    statuses.append(run(get_register_command(cohort, output_directory)))
    assert statuses == [1, 0]
    assert "another run is writing" in capsys.readouterr().err
    assert voxwarp.load_result(output_directory).summary["inputs"]["moving"].endswith("s0.nii.gz")


def test_later_run_removes_the_staging_directory_of_a_killed_run(run_cli, cohort, tmp_path):
    command = get_register_command(cohort, tmp_path / "result")
    process = run_until_signal(signal.SIGKILL, "voxwarp.io.transforms.itk.write_affine", *command)
    assert process.returncode == -signal.SIGKILL
    assert list(tmp_path.rglob("warp.nii.gz"))
    assert run_cli(*get_register_command(cohort, tmp_path / "other"))[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["other"]


def test_sigterm_exits_143_and_leaves_no_files(cohort, tmp_path):
    command = get_register_command(cohort, tmp_path / "new/result")
    process = run_until_signal(signal.SIGTERM, "voxwarp.io.transforms.itk.write_affine", *command)
    assert process.returncode == 143
    assert "resume" not in process.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["batch", "template"])
def test_ctrl_c_prints_how_to_resume(run_cli, cohort, tmp_path, monkeypatch, command):
    monkeypatch.setattr("voxwarp.cohort.executor.TaskExecutor.run", lambda *_: signal.raise_signal(signal.SIGINT))
    fixed = [cohort / "atlas_images.nii.gz"] if command == "batch" else []
    status, _, messages = run_cli(command, *fixed, cohort / "images", "-o", tmp_path / "study", "--overwrite")
    assert status == 130
    assert messages.endswith("To resume, repeat the command without --overwrite.\n")
