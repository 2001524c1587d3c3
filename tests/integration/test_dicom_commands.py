"""Commands select one series of a DICOM directory with --series or with DIRECTORY#SERIES."""

import json

import numpy as np
import pytest
from dicom_files import write_series
from numpy.testing import assert_allclose
from phantoms import make_grid, make_head_phantom

from voxwarp import load_result, load_study

AXES = np.eye(3) * 8
OPTIONS = ["--transform", "rigid", "--preset", "fast"]


@pytest.fixture(scope="module")
def exam(tmp_path_factory):
    """A directory with the series 2 and 3 of one head, with different numbers of slices."""
    directory = tmp_path_factory.mktemp("dicom") / "exam"
    volumes = (1000 * make_head_phantom(make_grid((16, 18, 14), 8))[0].data.T[None].clip(0)).astype(np.uint16)
    write_series(directory, volumes, AXES, number=2, SeriesDescription="T1")
    return write_series(directory, volumes[:, :13], AXES, number=3, SeriesDescription="FLAIR")


def test_error_names_the_flag(run_failing_command, exam, tmp_path):
    assert "with --series, or as exam#2" in run_failing_command("register", exam, exam, "-o", tmp_path / "result")


def test_register_reads_two_series_of_one_directory(run_cli, exam, tmp_path):
    assert run_cli("register", f"{exam}#T1", exam, "--series", 3, "-o", tmp_path / "result", *OPTIONS)[0] == 0
    result = load_result(tmp_path / "result")
    assert (result.fixed_grid.shape[2], result.moving_grid.shape[2]) == (14, 13)
    assert_allclose(result.transform.linear.matrix, np.eye(4), atol=0.5)
    assert json.loads((tmp_path / "result/summary.json").read_text())["settings"]["series"] == "3"


@pytest.mark.slow
def test_batch_reads_the_series_in_its_workers(run_cli, exam, tmp_path):
    arguments = ["--series", "flair", "--workers", 1, "-o", tmp_path / "study", *OPTIONS]
    assert run_cli("batch", f"{exam}#2", exam, *arguments)[0] == 0
    (result_directory,) = (load_study(tmp_path / "study").folder / "pairs").iterdir()
    result = load_result(result_directory)
    assert (result.fixed_grid.shape[2], result.moving_grid.shape[2]) == (14, 13)
