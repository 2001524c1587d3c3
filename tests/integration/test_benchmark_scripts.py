"""Quick runs of the scripts in benchmarks/ on phantoms, without peers. No test asserts a time."""

import contextlib
import importlib
import inspect
import io
import re
import runpy
import shutil
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from benchmark_data import VOLUME_GRID, create_narrow_network, write_benchmark_data, write_dataset
from phantoms import make_grid, make_head_phantom

import voxwarp
from voxwarp import cli, nn
from voxwarp.geometry.resample import resample
from voxwarp.models.input_space import ModelInputSpace
from voxwarp.models.model import Model
from voxwarp.models.serialization import save_model

REPOSITORY = Path(__file__).parents[2]
BENCHMARKS_DIRECTORY = REPOSITORY / "benchmarks"
MODULE_NAMES = sorted(path.stem for path in BENCHMARKS_DIRECTORY.glob("*.py"))
PEER_PACKAGES = {"ants", "fireants", "monai", "neurite", "picsl_greedy", "voxelmorph"}
TABLE_NAMES_BY_PAGE = {
    "benchmarks.md": [
        *("everything", "growth", "starting", "registration", "any-scan", "verdicts", "results"),
        *("anatomy", "verdicts-by-dice"),
        *("study-brains", "study-mni152", "study-slices", "study-template", "training", "layers"),
    ],
    "brain.md": ["accuracy", "consistency"],
    "motion.md": ["motion"],
    "paper.md": ["paper"],
    "results.md": ["series-chain"],
    "segmentation.md": ["segmentation"],
}


@pytest.fixture(scope="module", autouse=True)
def benchmarks_on_import_path():
    shadowed_modules = {name: sys.modules.pop(name) for name in MODULE_NAMES if name in sys.modules}
    with patch.object(sys, "path", [str(BENCHMARKS_DIRECTORY), *sys.path]):
        yield
    for name in MODULE_NAMES:  # Other tests must be free to use names such as `results`.
        sys.modules.pop(name, None)
    sys.modules.update(shadowed_modules)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("benchmark_data")
    write_benchmark_data(directory)
    return directory


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """An untrained model that replaces the bundled one, which rejects phantoms because they are not brains."""
    path = tmp_path_factory.mktemp("benchmark_model") / "model.safetensors"
    save_model(Model(create_narrow_network(), ModelInputSpace(VOLUME_GRID)), path)
    return path


@pytest.fixture
def docs_copy(monkeypatch, tmp_path):
    """A copy of the pages with tables, which the scripts use in place of docs/."""
    directory = tmp_path / "docs"
    directory.mkdir()
    for page in TABLE_NAMES_BY_PAGE:
        shutil.copy(REPOSITORY / "docs" / page, directory)
    for name in ("markdown_tables", "paper"):
        monkeypatch.setattr(importlib.import_module(name), "DOCS_DIRECTORY", directory)
    return directory


@pytest.fixture
def run_script(data_directory, docs_copy, monkeypatch, capsys):
    """A function that runs a script with `--quick`, and returns the rows of each printed table as dictionaries.

    The scripts start about 150 interpreters, whose imports would take minutes, so those run in this process instead.
    Commands with workers still start them, and `test_run_process_*` cover the real launcher.
    """
    processes = importlib.import_module("processes")

    def run_in_this_process(command, expected_status=0, environment=None):
        python, *arguments = map(str, command)
        assert python == sys.executable
        with contextlib.redirect_stdout(io.StringIO()) as output:
            if arguments[:2] == ["-m", "voxwarp"]:
                assert cli.run(arguments[2:]) == expected_status, arguments
            elif arguments[0] == "-c":
                with patch.object(sys, "argv", ["-c", *arguments[2:]]):
                    exec(arguments[1], {})
            else:
                with patch.object(sys, "argv", arguments):
                    runpy.run_path(arguments[0], run_name="__main__")
        return processes.Measurement(1.0, 1.0, output.getvalue().splitlines())

    def run(name, *arguments, directory=data_directory):
        script = importlib.import_module(name)  # First, so that its own imports of `run_process` get the real one
        monkeypatch.setattr(processes, "run_process", run_in_this_process)
        expected_docs = read_files(docs_copy)
        script.main([directory, *arguments, "--quick"])
        assert read_files(docs_copy) == expected_docs
        return parse_tables(capsys.readouterr().out)

    return run


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def parse_tables(text):
    """Return each Markdown table in `text` as a list of rows, which map each heading to its cell."""
    tables = []
    for block in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
        tables.append([dict(zip(header, row, strict=True)) for row in rows])
    assert not re.search(r"\b(nan|inf)\b", text)
    return tables


def get_min_dice(rows):
    return min(float(row["Dice"]) for row in rows)


@pytest.mark.parametrize("name", MODULE_NAMES)
def test_module_imports_no_peer(name):
    importlib.import_module(name)
    assert not PEER_PACKAGES & sys.modules.keys()


@pytest.mark.parametrize("page", TABLE_NAMES_BY_PAGE)
def test_docs_have_the_markers_of_every_table(page):
    read_published_rows = importlib.import_module("markdown_tables").read_published_rows
    assert [name for name in TABLE_NAMES_BY_PAGE[page] if not read_published_rows(name, page)] == []


def test_publish_replaces_only_its_own_table(docs_copy, tmp_path):
    tables, command_line = map(importlib.import_module, ("markdown_tables", "command_line"))
    expected_before, _, expected_after = tables.split_page("growth", "benchmarks.md")
    options = command_line.parse_options(command_line.create_parser("", []), [tmp_path, "--publish"])
    tables.report_table(options, "growth", ["Case", "Result"], [["first", 1]])
    before, _, after = tables.split_page("growth", "benchmarks.md")
    assert (before, after) == (expected_before, expected_after)
    assert tables.read_published_rows("growth") == [["first", "1"]]


@pytest.mark.parametrize(("arguments", "cause"), [([], "--peer-python"), (["--quick"], "--quick")])
def test_incomplete_run_cannot_be_published(docs_copy, tmp_path, capsys, arguments, cause):
    with pytest.raises(SystemExit):
        importlib.import_module("results").main([tmp_path, "--publish", *arguments])
    assert cause in capsys.readouterr().err.splitlines()[-1]


def test_full_run_names_the_missing_subjects(data_directory, docs_copy):
    with pytest.raises(SystemExit, match="lacks 1000, 1001"):
        importlib.import_module("results").main([data_directory])


def test_published_peer_rows_are_found():
    registration = importlib.import_module("registration")
    for dataset_name in registration.VOXWARP_TOOLS:
        rows = registration.find_published_peer_rows(dataset_name)
        assert {peer: len(row) for peer, row in rows.items()} == dict.fromkeys(
            ["greedy", "ants"], len(registration.HEADER)
        )


def test_every_peer_command_names_a_peer_job():
    jobs, peers, workloads = map(importlib.import_module, ("jobs", "peers", "workloads"))
    commands = [command for job in jobs.list_jobs(workloads.FULL_SIZES, False) for command in job.peer_commands]
    assert commands
    for job_name, *arguments in map(str.split, commands):
        inspect.signature(getattr(peers, job_name)).bind(*arguments)
        assert job_name.split("_")[-1] in peers.TOOL_NAMES


def test_run_process_measures_the_output_and_the_peak_memory():
    measurement = importlib.import_module("processes").run_python("-S", "-c", "print(len(b'x' * 2**26))")
    assert measurement.output_lines == [str(2**26)]
    assert 2**-4 < measurement.peak_gib < 2**-3


def test_run_process_reports_a_failure_with_its_output():
    processes = importlib.import_module("processes")
    with pytest.raises(processes.CommandError, match="ZeroDivisionError"):
        processes.run_python("-S", "-c", "1 / 0")


def test_registration_script_scores_each_voxwarp_command(run_script):
    [rows] = run_script("registration")
    assert len(rows) == 11
    assert get_min_dice(rows) > 0.5


@pytest.mark.slow
def test_brain_script_scores_each_case_and_the_consistency(run_script, model_path):
    accuracy_rows, consistency_rows = run_script("brain", "--model", model_path)
    assert len(accuracy_rows) == 6
    assert get_min_dice(accuracy_rows) > 0.3
    assert [float(row["Distance, mm"]) > 0 for row in consistency_rows] == [True] * 2


@pytest.mark.slow
def test_any_scan_script_reports_each_case_and_verdict_category(run_script):
    case_rows, verdict_rows = run_script("any_scan")
    assert len(case_rows) == 10
    assert len(verdict_rows) == 7
    assert verdict_rows[0] == {"Cases": "valid pair", "ok": "1", "check": "0", "failed": "0"}


def test_anatomy_script_scores_labels_and_landmarks_and_counts_verdicts(run_script, monkeypatch):
    anatomy = importlib.import_module("anatomy")
    monkeypatch.setattr(anatomy, "NAME_PAIRS", {name: anatomy.NAME_PAIRS[name] for name in ("lung_ct_pair", "acdc")})
    monkeypatch.setattr(anatomy, "VERDICT_DATASETS", ["acdc"])
    (lung, heart), verdict_rows = run_script("anatomy")
    assert lung["Dice, or landmark error"].endswith(" mm")
    assert float(heart["Dice, or landmark error"]) > 0.5
    assert sum(int(row[verdict]) for row in verdict_rows for verdict in anatomy.VERDICTS) == 2


def test_motion_script_recovers_the_motion_that_it_simulates(run_script, tmp_path):
    write_dataset(tmp_path / "data/oasis3d", [make_head_phantom(make_grid((99, 120, 90), 1))])
    [[row]] = run_script("motion", directory=tmp_path / "data")
    assert float(row["Error, mm"]) < 0.5


@pytest.mark.slow
def test_segmentation_script_scores_the_labels_and_the_brain_mask(run_script, tmp_path):
    template = voxwarp.read_image("mni152")
    brain = resample(template, voxwarp.Affine(np.eye(4)), template.grid.with_spacing(2))
    labels = voxwarp.segment(brain).labels
    consecutive_labels = voxwarp.LabelMap(np.unique(labels.data, return_inverse=True)[1].astype("u1"), labels.grid)
    write_dataset(tmp_path / "data/oasis3d", [(brain, consecutive_labels)])
    voxwarp.write_image(labels, tmp_path / "data/synthseg/01.nii.gz")
    [rows] = run_script("segmentation", directory=tmp_path / "data")
    assert len(rows) == 2
    assert get_min_dice(rows) > 0.9


def test_results_script_measures_small_round_trip_errors(run_script):
    [rows] = run_script("results")
    assert len(rows) == 10
    assert all(float(row["voxwarp"].split()[1]) < 0.5 for row in rows[:4])


def test_series_chain_script_finds_one_interpolation_sharper(run_script):
    [rows] = run_script("series_chain")
    one_step, two_steps = (float(row["Mean gradient, %/mm"]) for row in rows[2:])
    assert one_step > two_steps


@pytest.mark.slow
def test_studies_script_reports_each_study(run_script):
    brain_rows, mni152_rows, slice_rows, template_rows = run_script("studies")
    results = {row["Case"]: row["Result"] for row in brain_rows}
    assert float(results["Largest difference in Dice from `register`"]) < 1e-3
    assert (len(brain_rows), len(mni152_rows), len(slice_rows), len(template_rows)) == (5, 2, 2, 3)


def test_training_script_scores_each_model(run_script):
    [rows] = run_script("training")
    assert [row["Steps"] for row in rows if row["Training"] != "no model"] == ["1", "1"]
    assert get_min_dice(rows) > 0.5


def test_layers_script_measures_each_case(run_script):
    [rows] = run_script("layers")
    assert len(rows) == 7
    assert all(row["voxwarp"] and not row["Official"] for row in rows)


@pytest.mark.slow
def test_everything_script_runs_each_job(run_script):
    job_rows, scaling_rows, startup_rows = run_script("everything")
    assert (len(job_rows), len(scaling_rows), len(startup_rows)) == (39, 5, 3)
    assert all(row["Command, s"] or row["Python, s"] for row in job_rows)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::voxwarp.InputWarning")  # One step does not beat registration without a model.
def test_paper_script_draws_the_figure_outside_the_docs(run_script, tmp_path):
    [rows] = run_script("paper", tmp_path / "work", "--jobs", 1, "--spacing-3d", 9)
    assert len(rows) == 7
    assert (tmp_path / "work/quick/paper.png").stat().st_size > 0


def test_gpu_script_scores_registration_on_the_cpu(data_directory, model_path, monkeypatch, capsys):
    gpu = importlib.import_module("gpu")
    model = voxwarp.load_model(model_path)
    monkeypatch.setattr(voxwarp, "load_model", lambda name: model)
    monkeypatch.setattr(gpu, "PAIRS", gpu.PAIRS[:1])
    arguments = ["--device", "cpu", "--repeats", "1", "--sections", "registration"]
    monkeypatch.setattr(sys, "argv", ["gpu.py", str(data_directory), *arguments])
    gpu.main()
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[-2:]]
    assert [row[1].strip() for row in rows] == ["No model", "Brain model"]
    assert all(float(row[4]) > 0.5 for row in rows)


def test_gpu_script_takes_a_training_step_on_the_cpu(data_directory):
    gpu = importlib.import_module("gpu")
    pair = gpu.Pair(data_directory / "oasis3d", gpu.PAIRS[0], "cpu")
    seconds, _ = gpu.measure_step(gpu.create_training_step, pair, pair.label_tensors, repeat_count=1)
    assert len(seconds) == 1


def test_official_network_has_the_parameters_of_voxelmorph():
    network = importlib.import_module("official").PaperNetwork()
    network.load_state_dict(nn.VoxelMorph().state_dict())
    assert network(*torch.rand(2, 1, 1, 16, 16, 16)).shape == (1, 3, 16, 16, 16)


def test_gpu_check_names_existing_tests(data_directory, tmp_path):
    _, arguments = importlib.import_module("check_gpu").build_steps(data_directory, tmp_path, "cpu")["tests"]
    paths = [REPOSITORY / argument for argument in arguments if argument.startswith("tests/")]
    assert paths
    assert all(path.exists() for path in paths)


def test_gpu_check_runs_a_step_on_the_cpu(data_directory, tmp_path, monkeypatch, capsys):
    arguments = [str(data_directory), "-o", str(tmp_path), "--device", "cpu", "--steps", "register"]
    monkeypatch.setattr(sys, "argv", ["check_gpu.py", *arguments, "--timeout-scale", "10"])
    with pytest.raises(SystemExit) as exit_info:
        importlib.import_module("check_gpu").main()
    assert not exit_info.value.code
    assert "register: passed" in capsys.readouterr().out
