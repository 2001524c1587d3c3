"""The libraries that a command imports, which determine its start-up time."""

import subprocess
import sys


def list_imported_modules(*arguments):
    """Run a command in a new interpreter, and return the names of the modules that it imported."""
    script = "import sys; from voxwarp.cli import run; assert run(sys.argv[1:]) == 0; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)], text=True)
    return set(output.splitlines()[-1].split())


def test_help_does_not_import_numpy():
    modules = list_imported_modules("--help")
    assert "typer" in modules
    assert "numpy" not in modules


def test_register_imports_no_optional_heavy_library(pair, tmp_path):
    modules = list_imported_modules("register", pair.fixed, pair.moving, "-o", tmp_path)
    assert "numpy" in modules
    assert not {"torch", "SimpleITK", "h5py", "nilearn", "pydicom", "tifffile", "imagecodecs"} & modules
