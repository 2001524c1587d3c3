"""Check the whole GPU path unattended and offline: tests, commands, training, the benchmark and a profile.

Each step runs in its own process with its own timeout, and a failure does not stop the later steps.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
GPU_TEST_FILES = ["tests/integration/test_gpu.py", "tests/integration/test_tensors.py"]


def build_steps(data_directory, scratch_directory, device):
    """Return each step's timeout in seconds and its arguments to Python, by name."""
    images, labels = (data_directory / "oasis3d" / kind for kind in ("images", "labels"))
    pair = ("0455.nii.gz", "0456.nii.gz")
    register = ["-m", "voxwarp", "register", *(images / name for name in pair), "--device", device]
    register += ["--labels", *(labels / name for name in pair)]
    train = ["-m", "voxwarp", "train", "--synthesize", data_directory / "synthseg", "--device", device]
    benchmark = [REPOSITORY / "benchmarks/gpu.py", data_directory, "--device", device, "--sections"]
    return {
        "tests": (180, ["-m", "pytest", "-n", "logical", "tests/unit/kernels", *GPU_TEST_FILES]),
        "register": (60, [*register, "--model", "none", "-o", scratch_directory / "classical"]),
        "register_model": (60, [*register, "--model", "brain", "-o", scratch_directory / "model"]),
        "train": (180, [*train, "--steps", 200, "-o", scratch_directory / "model.safetensors"]),
        "benchmark_registration": (120, [*benchmark, "registration", "fireants"]),
        "benchmark_training": (120, [*benchmark, "training"]),
        "profile": (60, [*benchmark, "profile"]),
    }


def run_step(arguments, timeout, log_path):
    """Run Python with `arguments`, and return `passed`, `failed` or `timed out`."""
    command = [sys.executable, "-u", *map(str, arguments)]
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, cwd=REPOSITORY, stdout=log, stderr=log, start_new_session=True) as process,
    ):
        try:
            return "failed" if process.wait(timeout) else "passed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:  # A surviving worker would keep GPU memory, and slow the later steps.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory that contains oasis3d/ and synthseg/")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the directory for each step's log")
    parser.add_argument("--device", default="cuda", help="cpu rehearses the steps")
    parser.add_argument("--steps", nargs="+", choices=build_steps(Path(), Path(), ""), help="by default all")
    parser.add_argument("--timeout-scale", type=float, default=1, help="multiplies every timeout")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    statuses = []
    with tempfile.TemporaryDirectory() as scratch_directory:
        steps = build_steps(options.data.resolve(), Path(scratch_directory), options.device)
        for name in options.steps or steps:
            timeout, arguments = steps[name]
            start = time.perf_counter()
            statuses.append(run_step(arguments, timeout * options.timeout_scale, options.output / f"{name}.log"))
            print(f"{name}: {statuses[-1]} after {time.perf_counter() - start:.0f} s", flush=True)
    sys.exit(any(status != "passed" for status in statuses))


if __name__ == "__main__":
    main()
