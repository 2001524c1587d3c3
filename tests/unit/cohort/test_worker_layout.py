"""The number of local workers and threads."""

import os

import pytest

from voxwarp.cohort.layout import WorkerLayout

MIB = 2**20
GIB = 2**30


@pytest.mark.parametrize(
    ("memory_gib", "task_count", "worker_count", "expected"),
    [
        (64, 100, None, WorkerLayout(16, 1, 2)),
        (7, 100, None, WorkerLayout(4, 4, 2)),
        (1.2, 100, None, WorkerLayout(1, 16, 1)),
        (64, 2, None, WorkerLayout(2, 8, 2)),
        (4, 100, 3, WorkerLayout(3, 5, 1)),
    ],
)
def test_layout_divides_16_cores_within_the_memory(memory_gib, task_count, worker_count, expected):
    assert WorkerLayout.from_capacity(16, memory_gib * GIB, GIB, task_count, worker_count) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_layout_respects_cpu_affinity():
    allowed_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed_cores)])
    try:
        assert WorkerLayout.for_this_machine(1, 100, None, None) == WorkerLayout(1, 1, 2)
    finally:
        os.sched_setaffinity(0, allowed_cores)


@pytest.mark.parametrize(
    ("gpu_free_bytes", "expected"), [([64 * GIB] * 2, WorkerLayout(8, 8, 2)), ([MIB], WorkerLayout(1, 64, 2))]
)
def test_gpus_limit_the_worker_count(gpu_free_bytes, expected):
    assert WorkerLayout.for_this_machine(MIB, 100, None, 64, gpu_free_bytes) == expected
