"""`register` gives the same result in any process or thread of the caller's program."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import voxwarp


def compute_displacements(pair):
    return voxwarp.register(pair.fixed, pair.moving, preset="fast").transform.vectors


@pytest.fixture(scope="module")
def expected(pair):
    """The result in this process. Computing it also fills the kernel cache and starts the thread pool."""
    return compute_displacements(pair)


def test_new_process_loads_cached_kernels_without_the_compiler(pair, expected, tmp_path):
    script = (
        "import sys, numpy, voxwarp\n"
        "numpy.save(sys.argv[3], voxwarp.register(*sys.argv[1:3], preset='fast').transform.vectors)\n"
        "assert 'numba.np.linalg' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, pair.fixed, pair.moving, tmp_path / "actual.npy"], check=True)
    assert_array_equal(np.load(tmp_path / "actual.npy"), expected)


def test_concurrent_threads_get_identical_results(pair, expected):
    with ThreadPoolExecutor(4) as executor:
        assert_array_equal(list(executor.map(compute_displacements, [pair] * 4)), [expected] * 4)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_dataloader_workers_get_identical_results(pair, expected):
    """The workers inherit the thread pool of the parent, but not its threads."""
    loader = torch.utils.data.DataLoader(
        [pair] * 2, None, collate_fn=compute_displacements, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    assert_array_equal(list(loader), [expected] * 2)


@pytest.mark.parametrize("context_manager", ["limit_threads(1)", "translate_gpu_memory_errors()"])
def test_context_manager_waits_for_a_concurrent_import_of_torch(context_manager, tmp_path):
    """This occurs on a worker whose other task is loading a model. A slow fake torch makes the overlap certain."""
    (tmp_path / "torch.py").write_text(
        "import time, __main__\n"
        "__main__.import_started.set()\n"
        "time.sleep(1)\n"
        "get_num_threads, set_num_threads, OutOfMemoryError = int, id, MemoryError"
    )
    script = (
        "import contextlib, threading\n"
        "from voxwarp.kernels.devices import translate_gpu_memory_errors\n"
        "from voxwarp.runtime.threads import limit_threads\n"
        "import_started = threading.Event()\n"
        "threading.Thread(target=__import__, args=['torch']).start()\n"
        "assert import_started.wait(60)\n"
        f"with contextlib.suppress(RuntimeError), {context_manager}: raise RuntimeError"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
