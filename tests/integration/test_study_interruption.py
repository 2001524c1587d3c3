"""Studies with real local workers, whose caller is killed, interrupted, or not an ordinary script."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from studies import get_result_times, has_exited, use_in_process_pool, wait_until

import voxwarp

pytestmark = pytest.mark.slow


def read_images(directory):
    return {
        path.relative_to(directory): voxwarp.read_image(path, volume=0).data.tobytes()
        for path in directory.rglob("*.nii.gz")
    }


@pytest.mark.parametrize(
    ("call", "progress_pattern"),
    [
        ("batch(FIXED, IMAGES, OUTPUT, workers=2)", "pairs/*/summary.json"),
        ("template(IMAGES, OUTPUT, rounds=2, workers=2)", ".voxwarp/rounds/1/views/*"),
    ],
    ids=["batch", "template"],
)
def test_killed_script_leaves_no_process_and_resumes(cohort, tmp_path, monkeypatch, call, progress_pattern):
    """The script has no `__main__` guard."""

    def build_script(output_directory):
        paths = str(cohort / "atlas_images.nii.gz"), str(cohort / "images"), str(output_directory)
        return f"import voxwarp\nFIXED, IMAGES, OUTPUT = {paths}\nvoxwarp.{call}\n"

    killed_directory = tmp_path / "killed"
    uninterrupted_directory = tmp_path / "uninterrupted"
    (tmp_path / "script.py").write_text(build_script(killed_directory))
    with subprocess.Popen([sys.executable, tmp_path / "script.py"]) as process:
        wait_until(lambda: any(killed_directory.glob(progress_pattern)))
        process.send_signal(signal.SIGSTOP)  # The study must not finish while its processes are listed.
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(children) >= 2
    wait_until(lambda: all(map(has_exited, children)))
    assert not voxwarp.load_study(killed_directory).is_finished
    finished_times = get_result_times(killed_directory)

    use_in_process_pool(monkeypatch)
    for directory in (killed_directory, uninterrupted_directory):
        exec(build_script(directory), {})
    assert read_images(killed_directory) == read_images(uninterrupted_directory)
    assert len(read_images(uninterrupted_directory)) >= 12
    assert finished_times.items() <= get_result_times(killed_directory).items()
    assert [path.name for path in killed_directory.rglob(".*")] == [".voxwarp"]


def test_ctrl_c_stops_all_processes_without_a_traceback(cohort, tmp_path):
    command = [sys.executable, "-m", "voxwarp", "template", cohort / "images", "-o", tmp_path, "--rounds", "50"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        wait_until((tmp_path / ".voxwarp/rounds/0").exists)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does
        _, stderr = process.communicate(timeout=60)
    assert process.returncode == 128 + signal.SIGINT
    assert stderr.strip().endswith("Interrupted. To resume, repeat the command.")
    assert "Traceback" not in stderr
    assert not (tmp_path / ".voxwarp/drafts").exists()
    wait_until(lambda: all(map(has_exited, children)))


def test_study_runs_in_a_process_like_a_notebook_kernel(cohort, tmp_path):
    """A kernel has no main file, has a running event loop, and has streams without file descriptors."""
    script = f"""if True:
        import asyncio, io, sys, voxwarp

        async def run_cell():
            sys.stdout = sys.stderr = io.StringIO()
            voxwarp.batch({str(cohort / "atlas_images.nii.gz")!r}, {str(cohort / "images/s0.nii.gz")!r}, "study")

        asyncio.run(run_cell())
    """
    subprocess.run([sys.executable, "-"], input=script, text=True, cwd=tmp_path, check=True, timeout=120)
    assert [row.verdict for row in voxwarp.load_study(tmp_path / "study").rows] == ["ok"]
