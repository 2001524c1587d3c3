"""Fixtures that several test modules share."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from phantoms import Pair, make_grid, make_head_phantom, make_smooth_deformation, save_image

from voxwarp.cli import run

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
if not torch.cuda.is_available():  # This must precede any import of Triton, which PyTorch itself may trigger.
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def data():
    """The directory of real images, which are not part of the project."""
    directory = Path(os.environ.get("VOXWARP_DATA", Path(__file__).parents[2] / "shared/data"))
    if not directory.is_dir():
        pytest.skip("no real data: set VOXWARP_DATA")
    return directory


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """The files of two phantoms on oblique, anisotropic and differently ordered grids."""
    return Pair.write(tmp_path_factory.mktemp("pair"))


@pytest.fixture(scope="session")
def saved_result(pair, tmp_path_factory):
    """The result directory of `pair`."""
    directory = tmp_path_factory.mktemp("saved") / "result"
    assert run(["register", *map(str, [pair.fixed, pair.moving, "-o", directory, "--labels", *pair.labels])]) == 0
    return directory


@pytest.fixture
def run_cli(capsys):
    """A function that runs a command, and returns its exit status, standard output and standard error."""

    def run_command(*arguments):
        status = run(list(map(str, arguments)))
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def run_failing_command(run_cli):
    """A function that runs a command, asserts that it fails with one error line, and returns that line."""

    def run_command(*arguments):
        status, _, stderr = run_cli(*arguments)
        lines = [line for line in stderr.splitlines() if not line.startswith("  ")]
        assert status != 0
        assert lines[-1].startswith("error: ")
        assert sum(line.startswith("error") for line in lines) == 1
        return lines[-1]

    return run_command


@pytest.fixture(scope="session")
def scheduler(tmp_path_factory):
    """The address of a Dask scheduler with two workers, on loopback, started as the manual describes."""
    from distributed import Client

    directory = tmp_path_factory.mktemp("cluster")
    scheduler_file = directory / "scheduler.json"
    options = ["--host", "127.0.0.1", "--scheduler-file", scheduler_file]
    options += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    subcommands = [["scheduler", "--port", "0"], ["worker", "--nworkers", "2", "--nthreads", "2"]]
    with (directory / "log").open("w") as log:
        processes = [
            subprocess.Popen([sys.executable, "-m", "dask", *subcommand, *options], cwd=directory, stderr=log)
            for subcommand in subcommands
        ]
    try:
        with Client(scheduler_file=str(scheduler_file), set_as_default=False, timeout=60) as client:
            client.wait_for_workers(2, timeout=60)
            address = client.scheduler.address
        yield address
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture(scope="session")
def cohort(tmp_path_factory):
    """A directory with six deformed slices in images/ and labels/, and the undeformed atlas beside them."""
    directory = tmp_path_factory.mktemp("cohort")
    grid = make_grid((70, 80), 1.8)
    kinds = ("images", "labels")
    for kind, image in zip(kinds, make_head_phantom(grid), strict=True):
        (directory / kind).mkdir()
        save_image(image, directory / f"atlas_{kind}.nii.gz")
    for index in range(6):
        subject = make_head_phantom(grid, make_smooth_deformation(2.5, index, flat=True))
        for kind, image in zip(kinds, subject, strict=True):
            save_image(image, directory / kind / f"s{index}.nii.gz")
    return directory


@pytest.fixture
def triton(monkeypatch):
    """The Triton backend: on a GPU if there is one, and otherwise under Triton's interpreter."""
    if sys.platform != "linux":
        pytest.skip("Triton needs Linux")
    from voxwarp.kernels.gpu import TritonBackend

    if not torch.cuda.is_available():  # The interpreter's time is proportional to the number of programs.
        monkeypatch.setattr("voxwarp.kernels.gpu.launch.BLOCK", 1024)
    with np.errstate(all="ignore"):  # The interpreter also computes the masked lanes.
        yield TritonBackend("cuda:0" if torch.cuda.is_available() else "cpu")
