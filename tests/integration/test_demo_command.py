"""The command `demo`."""

import subprocess
import sys

import pytest


@pytest.mark.slow
def test_demo_recovers_its_known_transform_without_pytorch(tmp_path):
    script = "import sys; sys.modules['torch'] = None; from voxwarp.cli import main; main()"
    output = subprocess.check_output([sys.executable, "-c", script, "demo", "-o", tmp_path], text=True)
    assert float(output.split("network")[1].split()[0]) < 2
    assert float(output.split("refined")[1].split()[0]) < 0.6
    assert (tmp_path / "before_and_after.png").stat().st_size > 50_000


def test_missing_template_names_the_extra_to_install(run_failing_command, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "nilearn", None)
    assert "'mni'" in run_failing_command("demo", "-o", tmp_path)
