"""The package works outside the checkout, even where nothing may be written but the result."""

import ast
import itertools
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()


def run_pip(*arguments):
    subprocess.run(
        [sys.executable, "-m", "pip", *arguments, "--quiet", "--no-deps", "--no-build-isolation"], check=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_copy_registers_a_pair(pair, tmp_path, source):
    if source == "wheel":
        run_pip("wheel", ROOT, "--wheel-dir", tmp_path)
    elif not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    run_pip("install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"), "--target", tmp_path / "site")
    script = "import voxwarp.cli as cli; print(cli.__file__); cli.main()"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "NUMBA_CACHE_DIR": os.devnull}
    command = [sys.executable, "-c", script, "register", pair.fixed, pair.moving, "-o", "out", "--transform", "rigid"]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=True)
    assert run.stdout.startswith(str(tmp_path / "site"))
    assert (tmp_path / "out/report.html").stat().st_size > 10_000


def create_environment_with_make(directory):
    """Run the Makefile's rule for the virtual environment, with only `make`, `cat` and `directory` on PATH."""
    for program in ("make", "cat"):
        (directory / program).symlink_to(shutil.which(program))
    target = directory / f"venv/bin/python{PYTHON_VERSION}"
    command = ["make", "-s", "-C", ROOT, f"VENV={directory}/venv", target]
    return subprocess.run(command, env={"PATH": str(directory)}, capture_output=True, text=True)


def write_fake_python(path, version):
    """Write a program that reports `version`, and echoes any other arguments."""
    path.write_text(f'#!/bin/sh\ntest "$1" = --version && echo Python {version} || echo {path.name} "$@"\n')
    path.chmod(0o755)


@pytest.mark.parametrize("name", [f"python{PYTHON_VERSION}", "python"])
def test_make_selects_the_required_python(tmp_path, name):
    write_fake_python(tmp_path / "python3", "3.99.0")
    write_fake_python(tmp_path / name, f"{PYTHON_VERSION}.1")
    assert create_environment_with_make(tmp_path).stdout == f"{name} -m venv {tmp_path}/venv\n"


def test_make_says_how_to_get_a_missing_python(tmp_path):
    write_fake_python(tmp_path / "python3", "3.99.0")
    run = create_environment_with_make(tmp_path)
    assert run.returncode != 0
    assert run.stderr.startswith(f"Python {PYTHON_VERSION} was not found. Install it")


def test_make_keeps_an_environment_of_another_python(tmp_path):
    (tmp_path / "venv/bin").mkdir(parents=True)
    write_fake_python(tmp_path / "venv/bin/python", "3.11.0")
    assert "Remove it" in create_environment_with_make(tmp_path).stderr


@pytest.mark.parametrize(("target", "expected_extras"), [("demo", "mni"), ("brain", "mni,train")])
def test_make_installs_only_the_extras_of_its_target(tmp_path, target, expected_extras):
    command = ["make", "--dry-run", "-C", ROOT, f"VENV={tmp_path}/venv", target]
    assert re.findall(r"pip install .*\[(.*)\]", subprocess.check_output(command, text=True)) == [expected_extras]


def test_only_the_extra_train_requires_pytorch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    groups = {"base": project["dependencies"], **project["optional-dependencies"]}
    assert [name for name, requirements in groups.items() if "torch" in " ".join(requirements)] == ["train"]


def test_every_imported_package_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    requirements = itertools.chain(project["dependencies"], *project["optional-dependencies"].values())
    declared = {re.match(r"[\w-]+", requirement)[0].lower() for requirement in requirements}
    declared |= {"distributed", "triton"}  # Brought by dask[distributed], and by torch's CUDA build
    nodes = [node for path in (ROOT / "src").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    modules = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    modules |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    packages = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"voxwarp"}
    assert {
        {"PIL": "pillow", "lazy_loader": "lazy-loader"}.get(package, package.lower()) for package in packages
    } <= declared
