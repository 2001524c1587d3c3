"""The names that the package exports."""

import subprocess
import sys

import pytest

import voxwarp


def test_every_exported_name_can_be_imported():
    assert {"register_tensors", "SimilarityMetric", "Regularizer", "nn"} <= set(voxwarp.__all__)
    assert [name for name in voxwarp.__all__ if not hasattr(voxwarp, name)] == []


@pytest.mark.parametrize("name", ["ArgumentError", "ResourceError", "ExecutionError"])
def test_input_error_is_the_base_class_of_every_error(name):
    assert issubclass(getattr(voxwarp, name), voxwarp.InputError)


def test_importing_the_package_loads_no_numpy():
    subprocess.run([sys.executable, "-c", "import sys, voxwarp; assert 'numpy' not in sys.modules"], check=True)
