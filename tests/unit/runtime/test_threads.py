"""The thread pool, the thread limits and the core count."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from voxwarp.runtime import threads
from voxwarp.runtime.threads import limit_threads, map_in_threads


@pytest.mark.parametrize(("quota", "expected_core_count"), [("150000 100000", 2), ("max 100000", 64)])
def test_cgroup_quota_limits_the_core_count(tmp_path, monkeypatch, quota, expected_core_count):
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(threads, "_QUOTA_FILE", tmp_path / "cpu.max")
    monkeypatch.setattr(threads, "_read_cpu_quota", threads._read_cpu_quota.__wrapped__)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert threads.count_available_cores() == expected_core_count


@pytest.mark.parametrize("error_type", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("fails_in_caller", [False, True])
def test_thread_map_starts_no_task_after_an_error(error_type, fails_in_caller):
    caller = threading.current_thread()
    started = []
    both_started = threading.Barrier(2, timeout=30)

    def run_task(index):
        started.append(index)
        if index < 2:
            both_started.wait()
        if (threading.current_thread() is caller) == fails_in_caller:
            raise error_type
        time.sleep(0.02)

    with limit_threads(2), pytest.raises(error_type):
        map_in_threads(run_task, range(100))
    assert len(started) < 50


def test_overlapping_thread_limits_are_restored():
    def get_thread_counts():
        with ThreadPoolExecutor(1) as new_thread:
            torch_count = new_thread.submit(torch.get_num_threads).result()
        return torch_count, [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

    # The initial counts must exceed 1 on any machine. A thread that has ended no longer controls the BLAS limit.
    original_torch_count = torch.get_num_threads()
    original_limits = threadpool_info()
    with ThreadPoolExecutor(1) as setup_thread:
        setup_thread.submit(threadpool_limits, 2, "blas").result()
    torch.set_num_threads(2)
    try:
        expected = get_thread_counts()
        with ThreadPoolExecutor(1) as first_thread, ThreadPoolExecutor(1) as second_thread:
            blocks = {first_thread: limit_threads(1), second_thread: limit_threads(1)}
            for thread, block in blocks.items():
                thread.submit(block.__enter__).result()
            assert get_thread_counts() != expected
            for thread, block in blocks.items():
                thread.submit(block.__exit__, None, None, None).result()
        assert get_thread_counts() == expected
    finally:
        torch.set_num_threads(original_torch_count)
        with ThreadPoolExecutor(1) as setup_thread:
            setup_thread.submit(threadpool_limits, original_limits).result()
